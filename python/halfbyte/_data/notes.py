"""What a user should know about a dataset before training on it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._data.columns import is_blank
from halfbyte._data.row import Row
from halfbyte._text.answers import label_text

# How a spreadsheet saves a number of twelve digits or more.
_ROUNDED_NUMBER = re.compile(r"-?\d[.,]\d+E\+(?!0|10)\d\d")
# A decimal comma, and accountants' negative numbers: "1.234,5", "(12)" and "12-".
_LOCAL_NUMBER = re.compile(r"-?\d+(?:[.\s]\d{3})*,(?!\d{3}$)\d+|\([\d.]+\)|[\d,.]+-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[object], most: int = 12) -> str:
    """As in '"a", "b" and "c"'."""
    shown = [f'"{str(name)[:80]}"' for name in names[:most]]
    *first, last = shown if len(names) <= most else [*shown, f"{len(names) - most:,} more"]
    return f"{', '.join(first)} and {last}" if first else last


def repeats(rows: Sequence[Row]) -> list[str]:
    first_with: dict[bytes, Row] = {}
    repeated = []
    conflicts: dict[bytes, str] = {}
    for row in rows:
        key = _digest(row)
        first = first_with.setdefault(key, row)
        if first is not row:
            repeated.append((first, row))
            if first.label != row.label and label_text(first.label) != label_text(row.label):
                conflicts.setdefault(key, f"{_with_label(first)}, {_with_label(row)}")
    notes = []
    if repeated:
        first, row = repeated[0]
        notes.append(
            f"{counted(len(repeated), 'row')} with the prompt of an earlier row, all kept "
            f"(first: {row.origin} repeats {first.origin})"
        )
    if conflicts:
        example = next(iter(conflicts.values()))
        notes.append(f"{counted(len(conflicts), 'prompt')} with conflicting labels (first: {example})")
    return notes


def blank_prompts(rows: Sequence[Row]) -> list[str]:
    blank = [row for row in rows if _is_blank(row.prompt)]
    return [f"{counted(len(blank), 'row')} with a blank prompt (first: {blank[0].origin})"] if blank else []


def doubtful_labels(rows: Sequence[Row]) -> list[str]:
    notes = []
    unlabelled = [row for row in rows if row.label is None]
    if 0 < len(unlabelled) < len(rows):
        notes.append(f"{counted(len(unlabelled), 'row')} with no label (first: {unlabelled[0].origin})")
    if rounded := [row for row in rows if _looks_rounded(row.label)]:
        notes.append(
            f"{counted(len(rounded), 'label')} probably rounded before the data was saved "
            f"(first: {_with_label(rounded[0])}); store labels as text"
        )
    if local := [row for row in rows if isinstance(row.label, str) and _LOCAL_NUMBER.fullmatch(row.label)]:
        notes.append(
            f"{counted(len(local), 'label')} that the math reward will not read as one number "
            f"(first: {_with_label(local[0])}); if one is meant, write it like -1234.5"
        )
    return notes


def _digest(row: Row) -> bytes:
    """Stands for a prompt, of which a second copy would double the dataset's memory."""
    return hashlib.blake2b(repr(row.prompt).encode(), digest_size=16).digest()


def _is_blank(prompt: Any) -> bool:
    """A chat is, if none of its user's turns says anything."""
    if isinstance(prompt[0], Mapping):
        texts = [message["content"] for message in prompt if message["role"] == "user"]
        return bool(texts) and all(map(is_blank, texts))
    return is_blank(prompt)


def _looks_rounded(label: Any) -> bool:
    if isinstance(label, float):
        return abs(label) >= 2**53
    return isinstance(label, str) and _ROUNDED_NUMBER.fullmatch(label) is not None


def _with_label(row: Row) -> str:
    return f'{row.origin} has "{label_text(row.label)[:40]}"'
