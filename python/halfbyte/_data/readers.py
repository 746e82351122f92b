"""Reads one data file into records."""

import json
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from halfbyte._data.delimited import read_delimited
from halfbyte._data.formats import format_of
from halfbyte._data.settings import DataSettings
from halfbyte._data.splits import split_called
from halfbyte._data.table import Record, Table, numbered
from halfbyte._errors import InputError
from halfbyte._text import open_text

MAX_JSON_DEPTH = 64

# A file by such a name is read when it is named, but a folder is not searched for one.
_OTHER_ENDINGS = {".feather": ".arrow", ".pq": ".parquet", ".parq": ".parquet", ".parquet.gzip": ".parquet"}
_UNREAD_ENDINGS = (".xls", ".xlsx", ".ods", ".zip", ".tar", ".tgz", ".pkl", ".pickle", ".pt", ".npy", ".npz")

# Joining files leaves byte-order marks between rows, and DOS tools end a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")


def read_table(path: Path, name: str, settings: DataSettings) -> Table:
    """The rows of the file at `path`, which messages call `name`."""
    ending = format_of(name) or next((f for e, f in _OTHER_ENDINGS.items() if name.lower().endswith(e)), None)
    if ending in (".parquet", ".arrow"):
        from halfbyte._data.arrow import read_columnar

        return Table(name, numbered(read_columnar(path, name, ending), name), is_columnar=True)
    if path.suffix.lower() in _UNREAD_ENDINGS:
        raise InputError(f"{name}: cannot read {path.suffix} files; save it as Parquet, JSON Lines or CSV")
    with open_text(path) as text:
        head = [text.readline()]
        while head[-1] and _BETWEEN_VALUES.fullmatch(head[-1]):
            head.append(text.readline())
        start = head[-1][:4096].lstrip("\ufeff \t")
        if start.startswith("version https://git-lfs"):
            raise InputError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`")
        if ending in (".csv", ".tsv") or (ending is None and not start.startswith(("{", "["))):
            return Table(name, read_delimited([*head, *text], name, settings), is_delimited=True)
        values = list(_json_lines(head, text, name))
    rows = _rows_of_document(values[0][1], name, settings, ending) if len(values) == 1 else None
    return Table(name, values if rows is None else numbered(rows, name))


def _json_lines(head: list[str], rest: TextIO, name: str) -> Iterator[Record]:
    """Holds one line at a time, until a value goes on past the end of its line."""
    for number, line in enumerate(chain(head, rest), 1):
        try:
            yield from list(_json_values(line, name, number))
        except InputError:
            yield from _json_values(line + rest.read(), name, number)


def _json_values(text: str, name: str, first_line: int) -> Iterator[Record]:
    """Each top-level value, so JSON Lines, one document and pretty-printed rows all read alike."""
    start, end, line = 0, 0, first_line
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        origin = f"{name} line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
            too_deep = _deeper_than(value, MAX_JSON_DEPTH)
        except RecursionError:
            too_deep = True
        except json.JSONDecodeError as error:
            raise InputError(f"{origin}: not valid JSON; {_mend(error, first_line)}") from None
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"{origin}: {error}") from None
        if too_deep:
            raise InputError(f"{origin}: JSON is nested more than {MAX_JSON_DEPTH} levels deep; flatten it")
        yield origin, value


def _mend(error: json.JSONDecodeError, first_line: int) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 30]
    place = f"line {first_line + error.lineno - 1}, column {error.colno}"
    if not rest:
        return "the file ends in the middle of it, so copy or write it again"
    if (before.endswith(",") and rest[0] in "]}") or "trailing comma" in error.msg:
        return f"remove the trailing comma near {place}"
    return f"mend or remove {rest.splitlines()[0]!r} at {place} ({error.msg.removesuffix(' at')})"


def _exact_number(text: str) -> float | Decimal:
    """A float, unless that would lose a digit."""
    number, exact = float(text), Decimal(text)
    return number if Decimal(repr(number)) == exact else exact


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {sys.intern(key): value for key, value in pairs}  # All rows share one copy of each key.
    if len(result) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and value != result[key]:
                raise ValueError(f'the key "{key}" appears twice with different values; keep one')
    return result


_DECODER = json.JSONDecoder(parse_float=_exact_number, object_pairs_hook=_unique_keys, strict=False)


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(child, levels - 1) for child in children)


def _rows_of_document(
    document: Any, name: str, settings: DataSettings, ending: str | None
) -> list[Any] | None:
    """The rows of a file that holds a single JSON value, or None if that value is itself one row."""
    if isinstance(document, list):
        return None if _is_chat(document) or (document and isinstance(document[0], int)) else document
    if not isinstance(document, dict) or not document or ending in (".jsonl", ".ndjson"):
        return None

    # {"train": ..., "test": ...}
    splits = [key for key, value in document.items() if split_called(key) and isinstance(value, list | dict)]
    own = [key for key in splits if split_called(key) == split_called(settings.split)]
    if len(splits) > 1 and len(own) == 1:
        return _rows_of_document(document[own[0]], name, settings, ending)

    # As pandas saves with orient="split".
    names, rows = document.get("columns"), document.get("data")
    if (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(row, list) and len(row) == len(names) for row in rows)
    ):
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]

    # {"data": [rows]}
    lists = {k: v for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    lists = {key: rows for key, rows in lists.items() if not _is_chat(rows)}
    if settings.split in lists:
        return lists[settings.split]
    if len(lists) == 1 and len(splits) < 2:
        return lists.popitem()[1]
    if lists:
        raise InputError(f"{name} holds several lists of rows; set data.split to one of {list(lists)}")

    # By column, as pandas saves by default: {"prompt": {"0": ..., "1": ...}}, or {"prompt": [...]}
    columns = list(document.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if all(index.isdecimal() for index in columns[0]):
            return [{key: column[index] for key, column in document.items()} for index in columns[0]]
        return columns  # Rows keyed by their ids.
    if all(isinstance(c, list) and len(c) == len(columns[0]) and not _is_chat(c) for c in columns):
        return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    return None


def _is_chat(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict) and {"role", "content"} <= values[0].keys()
