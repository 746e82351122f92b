"""Reads CSV and its kin as spreadsheets save them. Cells stay text, so no label passes through a float."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from halfbyte._data.columns import PROMPT_COLUMNS, fold
from halfbyte._data.settings import DataSettings
from halfbyte._data.table import Record
from halfbyte._errors import InputError
from halfbyte._text.prompts import MAX_PROMPT_LENGTH

_DELIMITERS = ",;\t|"
_PADDING = " \t\xa0\ufeff"
_MAX_TITLE_LINES = 30
# Like a prompt, these may be code.
_REPLY_COLUMNS = {"completion", "response", "output"}


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]
    """The lines that it was read from."""


def read_delimited(lines: list[str], name: str, settings: DataSettings) -> list[Record]:
    """Each row below the header, after the place that it comes from."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PROMPT_LENGTH))
    lines[0] = lines[0].lstrip("\ufeff")
    lines[-1] = lines[-1].rstrip("\x1a")
    wanted = {fold(settings.prompt_column)} if settings.prompt_column else set(PROMPT_COLUMNS)
    header = _find_header(lines, wanted)
    if header is None:
        return []
    names = header.names
    for column in filter(None, names):
        if names.count(column) > 1:
            raise InputError(f'{name} line {header.line}: two columns are called "{column}"; rename one')

    # Programs quote no cell for its spaces, and never pad the header.
    is_padded = any(cell != cell.strip(" ") for cell in lines[header.line - 1].split(header.delimiter))
    texts = set() if is_padded else wanted | _REPLY_COLUMNS
    indented = [index for index, column in enumerate(names) if fold(column) in texts]
    records: list[Record] = []
    for read in _rows(lines, header, name):
        line, cells = read.line, _trimmed(read, header.delimiter, indented)
        if header.delimiter == "\t" and len(read.source) > 1 and _are_rows(read.source, header):
            raise InputError(
                f"{name} line {line}: a double quote joins {len(read.source)} lines, each of which looks "
                "like a row; quote that cell and write its own quotes twice, or save it as JSON Lines"
            )
        if not any(cells) or cells[: len(names)] == names:
            continue  # An empty row, or the header again where two files were joined.
        if header.delimiter == "|" and line == header.line + 1 and not "".join(cells).strip("-:"):
            continue  # The rule under a Markdown table's header.
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise InputError(
                f"{name} line {line}: the header has {len(names)} cells and this line has {len(cells)}; "
                f"remove it if it is not a row, or double-quote the cells that hold {header.delimiter!r}"
            )
        row = {column: cell for column, cell in zip(names, cells, strict=False) if column}
        records.append((f"{name} line {line}", row))
    return records


def _find_header(lines: list[str], wanted: set[str]) -> _Header | None:
    """The first line that names a prompt column, under any delimiter, unless it is the title of a wider one.

    Failing that it is the first line with several cells, so that the refusal can list the columns.
    """
    candidates = []
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip(_PADDING) for cell in cells]
            while names and not names[-1]:
                names.pop()
            if names:
                candidates.append(_Header(number, delimiter, names))
    if named := [header for header in candidates if wanted.intersection(map(fold, header.names))]:
        header = named[0]
        for later in named[1:]:
            if sum(map(bool, later.names)) > sum(map(bool, header.names)) and not _is_body(
                later.line, header, lines
            ):
                header = later
        return header
    return max(candidates, key=lambda header: len(header.names) > 1, default=None)


def _is_body(line: int, header: _Header, lines: list[str]) -> bool:
    """Whether a line is a row under `header`, or lies within one of its quoted cells."""
    with suppress(InputError):
        for row in _rows(lines, header, ""):
            if line < row.line + len(row.source):
                return line >= row.line and (len(row.source) > 1 or len(row.cells) == len(header.names) > 1)
    return False


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Tab-separated files often have no quoting at all, so that a quote is just a character."""
    cells = [line.rstrip("\n").split(header.delimiter) for line in lines if line.strip()]
    return len(header.names) > 1 and all(len(row) >= len(header.names) and row[0] for row in cells)


def _rows(lines: list[str], header: _Header, name: str) -> Iterator[_Row]:
    body = islice(lines, header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    done = header.line
    try:
        for cells in reader:
            start, done = done, header.line + reader.line_num
            yield _Row(start + 1, cells, lines[start:done])
    except csv.Error as error:
        cause = f"{error}; a quoted cell must end with a double quote, and one inside it is written twice"
        if "field limit" in str(error):
            cause = f"a cell is too long; the limit is {MAX_PROMPT_LENGTH:,} characters"
        raise InputError(f"{name} line {done + 1}: {cause}") from None


def _trimmed(row: _Row, delimiter: str, indented: list[int]) -> list[str]:
    """Drops the spaces around cells, but not those within quotes, nor the indentation of some columns."""
    source = "".join(row.source)
    cells = [cell.strip(_PADDING) for cell in row.cells]
    for index, cell in enumerate(row.cells):
        if cells[index] and cells[index] != cell and '"{}"'.format(cell.replace('"', '""')) in source:
            cells[index] = cell
    if "  " in source and len(exact := next(csv.reader(row.source, delimiter=delimiter))) == len(cells):
        for index in indented:
            if (
                index < len(cells)
                and exact[index].startswith("  ")
                and exact[index].strip() == cells[index] != ""
            ):
                cells[index] = exact[index].rstrip(_PADDING)
    return cells
