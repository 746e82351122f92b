"""Rows as they were read, before any column has a meaning."""

from dataclasses import dataclass
from typing import Any

Record = tuple[str, Any]
"""Where a row comes from, for messages, and its value."""


@dataclass(frozen=True)
class Table:
    name: str
    records: list[Record]

    is_columnar: bool = False
    """Such a source pads every nested object with nulls, for the keys that only other rows have."""

    is_delimited: bool = False


def numbered(rows: list[Any], name: str) -> list[Record]:
    return [(f"{name} row {number}".lstrip(), row) for number, row in enumerate(rows, 1)]
