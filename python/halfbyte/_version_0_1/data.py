"""The rows that version 0.1 made of a source."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from halfbyte._data import DataSettings, Row, columns
from halfbyte._data.dataset import with_suffix, without_reply, without_working
from halfbyte._data.readers import read_table
from halfbyte._data.shapes import as_prompt
from halfbyte._data.sources import tables
from halfbyte._data.table import Table, numbered
from halfbyte._text.answers import last_box
from halfbyte._text.prompts import checked_prompt

_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_PROMPTS = ("prompt", "messages", "question", "problem", "query", "instruction", "input", "input_ids")
_LABELS = (
    *("reward_model.ground_truth", "ground_truth", "label", "final_answer"),
    *("expected_answer", "answer", "target", "solution"),
)


def read_rows(settings: DataSettings) -> list[Row]:
    return [row for table in tables(settings, [], _choose, _read) for row in _rows_of(table, settings)]


def _format_of(name: str) -> str | None:
    return next((ending for ending in _FORMATS if name.lower().removesuffix(".gz").endswith(ending)), None)


def _choose(
    name: str, files: Iterable[str], read: Callable[[str], str], settings: DataSettings
) -> tuple[list[str], list[str]]:
    """Those whose paths have the split's name as a word, or else all; of copies, the first format's."""
    paths = [PurePosixPath(file) for file in sorted(files) if _format_of(file) and "/." not in f"/{file}"]
    paths = [path for path in paths if path.name not in _METADATA and path.is_relative_to(settings.subset)]
    word = re.compile(rf"(?<![a-z]){re.escape(settings.split)}(?![a-z])", re.IGNORECASE)
    paths = [path for path in paths if word.search(str(path))] or paths
    formats = {path: _format_of(path.name) for path in paths}
    best = min(formats.values(), key=_FORMATS.index, default=None)
    preferred = {path.name.partition(".")[0] for path in paths if formats[path] == best}
    return [str(p) for p in paths if formats[p] == best or p.name.partition(".")[0] not in preferred], []


def _read(path: Path, name: str, settings: DataSettings) -> Table:
    table = read_table(path, name, settings)
    if table.is_delimited:
        for _, row in table.records:
            row.update({key: cell.strip(" \t\xa0\ufeff") for key, cell in row.items()})
    elif _format_of(name) == ".parquet":
        import pyarrow.parquet

        stored = pyarrow.parquet.ParquetFile(path).read()
        narrow = [field.name for field in stored.schema if field.type == pyarrow.float32()]
        pairs = zip(stored.to_pylist(), table.records, strict=True)
        table = Table(
            name, numbered([row | {key: now[key] for key in narrow} for row, (_, now) in pairs], name)
        )
    return table


def _rows_of(table: Table, settings: DataSettings) -> Iterator[Row]:
    bare = settings.prompt_column or "prompt"
    values = [value if isinstance(value, Mapping) else {bare: value} for _, value in table.records]
    prompts = _column(values, [settings.prompt_column] if settings.prompt_column else _PROMPTS) or (bare,)
    labels = _column(values, [settings.label_column] if settings.label_column else _LABELS)
    rows = [
        Row(_prompt(columns.value_at(value, prompts)), _label(value, labels), value, origin)
        for (origin, _), value in zip(table.records, values, strict=True)
    ]
    if labels and columns.fold(labels[-1]) in ("answer", "solution"):
        rows, _ = without_working(rows, "", last_box)
    for row in map(without_reply, rows) if columns.fold(prompts[-1]) == "messages" else rows:
        is_alpacas = not settings.prompt_column and columns.fold(prompts[-1]) == "instruction"
        if is_alpacas and (text := columns.value_at(row.columns, ("input",))):
            row = with_suffix(row, f"\n\n{text}")
        yield with_suffix(row, settings.prompt_suffix) if settings.prompt_suffix else row


def _column(values: list[Mapping[str, Any]], names: Iterable[str]) -> columns.Column | None:
    """The first that is there, be it blank."""
    return next(filter(None, (columns.find_column(values, "", [name], "", "") for name in names)), None)


def _prompt(value: Any) -> Any:
    is_chat = isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", value)
    return as_prompt(value) if is_chat else checked_prompt(value)


def _label(row: Mapping[str, Any], column: columns.Column | None) -> Any:
    value = columns.value_at(row, column) if column else None
    value = getattr(value, "tolist", lambda: value)()
    return None if columns.is_blank(value) else value
