"""Decides which columns hold the prompt and the label."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from halfbyte._errors import InputError

# In order of preference.
PROMPT_COLUMNS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "query",
    "instruction",
    "input",
    "input_ids",
    "conversations",
    "conversation",
)
LABEL_COLUMNS = (
    "reward_model.ground_truth",
    "ground_truth",
    "label",
    "final_answer",
    "expected_answer",
    "answer",
    "target",
    "solution",
)
QUIZ_COLUMNS = ("answers.text", "answers", "answerkey", "answer_key", "correct_answer")
"""Labels as SQuAD, ARC and their kin name them. A reward's parameter is not known by these names."""

Column = tuple[str, ...]
"""The keys that lead to a value in a row."""


@lru_cache(maxsize=1024)
def fold(name: object) -> str:
    """A column's name without the differences of case and spacing that people introduce."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def find_column(
    rows: Sequence[Mapping[str, Any]], chosen: str, usual: Iterable[str], setting: str, origin: str
) -> Column | None:
    """The column called `chosen` if that is set, or else the first `usual` one that is not all blank."""
    # One row of each shape is enough to look at.
    shapes = {(*row, *map(type, row.values())): row for row in rows}.values()
    blank = None
    for name in [chosen] if chosen else usual:
        if column := next(filter(None, (_locate(row, name, origin) for row in shapes)), None):
            if not all(is_blank(value_at(row, column)) for row in rows):
                return column
            blank = blank or column
    if chosen and not blank:
        raise missing_column(origin, chosen, rows[0], setting)
    return blank


def missing_column(origin: str, name: str, row: Mapping[str, Any], setting: str) -> InputError:
    found = ", ".join(f'"{str(key)[:40]}"' for key in list(row)[:20]) or "none"
    return InputError(f'{origin}: no "{name}" column (found {found}); set {setting}')


def value_at(row: Any, column: Column) -> Any:
    """The value in a column, or None if the row lacks it."""
    for name in column:
        if not isinstance(row, Mapping):
            return None
        row = row[name] if name in row else next((row[key] for key in row if fold(key) == fold(name)), None)
    return row


def _locate(row: Any, name: str, origin: str) -> Column | None:
    if not isinstance(row, Mapping):
        return None
    keys = [name] if name in row else [key for key in row if fold(key) == fold(name)]
    if len(keys) > 1:
        raise InputError(f'{origin}: the columns "{keys[0]}" and "{keys[1]}" are too alike; rename one')
    if keys:
        return (keys[0],)
    head, dot, rest = name.partition(".")
    outer = _locate(row, head, origin) if dot else None
    inner = _locate(row[outer[0]], rest, origin) if outer else None
    return outer + inner if outer and inner else None
