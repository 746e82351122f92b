"""Turns Parquet files, Arrow files and Arrow tables into rows of Python values."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from halfbyte._errors import InputError

_ROWS_AT_ONCE = 4096


def read_columnar(path: Path, name: str, ending: str) -> list[dict[str, Any]]:
    try:
        with open(path, "rb") as file:  # The library cannot open a path that is not UTF-8.
            head = file.peek(32)
            if head.startswith(b"version https://git-lfs"):
                raise InputError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`")
            if ending == ".parquet":
                return rows_of(pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE))
            if head.startswith(b"ARROW1"):
                return rows_of(pyarrow.ipc.open_file(file).read_all().to_batches(_ROWS_AT_ONCE))
            return rows_of(pyarrow.ipc.open_stream(file))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        kind = ending.removeprefix(".").title()
        raise InputError(f"{name} is not a readable {kind} file ({error}); copy or write it again") from None


def rows_of(batches: Iterable[Any]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for batch in batches:
        names = batch.schema.names
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two columns are called "{twice[0]}"')
        columns = [_values(column) for column in batch.columns]
        rows += (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    return rows


def _values(array: Any) -> list[Any]:
    """Like `to_pylist`, at any depth, but for the leaves that it would get wrong."""
    kind = array.type
    if types.is_struct(kind) and kind.num_fields:
        names = [sys.intern(field.name) for field in kind]
        fields = zip(*map(_values, array.flatten()), strict=True)
        return _with_nulls(array, (dict(zip(names, values, strict=True)) for values in fields))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _with_nulls(array, _lists(array))
    if types.is_float32(kind) or types.is_float16(kind):  # Widened directly, 0.1 would read 0.10000000149.
        return _with_nulls(array, (float(str(value)) for value in array.to_numpy(zero_copy_only=False)))
    if getattr(kind, "extension_name", "") == "arrow.json":  # How `datasets` stores values of mixed types.
        return [None if text is None else json.loads(text) for text in array.storage.to_pylist()]
    if types.is_temporal(kind):
        return [_time(value) for value in array]
    return list(array.to_pylist())


def _with_nulls(array: Any, values: Iterable[Any]) -> list[Any]:
    if not array.null_count:
        return list(values)
    return [
        value if is_valid else None
        for value, is_valid in zip(values, array.is_valid().to_pylist(), strict=True)
    ]


def _lists(array: Any) -> Iterator[list[Any]]:
    items, start = _values(array.flatten()), 0
    for length in (length or 0 for length in pyarrow.compute.list_value_length(array).to_pylist()):
        yield items[start : start + length]
        start += length


def _time(value: Any) -> Any:
    """A time that Python cannot hold, such as one past the year 9999, stays the number that was stored."""
    try:
        return value.as_py()
    except (OverflowError, ValueError):
        return value.value
