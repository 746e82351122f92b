"""Turns records into rows with a prompt and a label."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from halfbyte._data import columns
from halfbyte._data.notes import blank_prompts, counted, doubtful_labels, listed, repeats
from halfbyte._data.row import Row
from halfbyte._data.settings import DataSettings
from halfbyte._data.shapes import Assembler, as_prompt, without_padding
from halfbyte._data.sources import tables
from halfbyte._data.splits import ALL, split_called
from halfbyte._data.table import Record, Table
from halfbyte._errors import InputError
from halfbyte._text.answers import boxed_answer, hash_answer
from halfbyte._text.prompts import Prompt, is_token_ids

# Those that hold a whole conversation, with its answer.
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "answer", "target")
_SPLIT_COLUMNS = ("split", "extra_info.split", "partition", "set")
_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    notes: list[str]
    """Lines to show at the start of a run."""


def load_dataset(
    settings: DataSettings, default_prompt: Prompt | None = None, *, with_completions: bool = False
) -> Dataset:
    """Reads every source in order. Repeated rows are reported, and kept.

    With `default_prompt`, a row need not have one. With `with_completions`, as for SFT, a label is a whole
    completion, and a conversation keeps its last reply.
    """
    rows: list[Row] = []
    remarks: list[str] = []
    taken: dict[str, list[tuple[str, int]]] = {}
    for table in tables(settings, remarks):
        if not table.records:
            raise InputError(f"{table.name} has no rows; give data with at least one prompt")
        read, description = _rows_of(
            _own_split(table, settings.split, remarks), settings, default_prompt, with_completions
        )
        rows += read
        taken.setdefault(description, []).append((table.name, len(read)))
    notes = []
    for description, sources in taken.items():
        others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        notes.append(f"{sources[0][0]}{others}: {counted(sum(n for _, n in sources), 'row')}; {description}")
    doubts = repeats(rows)[:1] if with_completions else repeats(rows) + doubtful_labels(rows)
    doubts += [] if default_prompt else blank_prompts(rows)
    return Dataset(rows, notes + remarks + doubts)


def _own_split(table: Table, wanted: str, remarks: list[str]) -> Table:
    """Leaves out the rows that a column assigns to another split, if any is this one's or has none."""
    values = [row if isinstance(row, Mapping) else {} for _, row in table.records]
    own = split_called(wanted)
    column = own and columns.find_column(values, "", _SPLIT_COLUMNS, "", table.name)
    if not column:
        return table
    marks = [str(columns.value_at(row, column)).strip() for row in values]
    splits = {mark: split_called(mark) for mark in set(marks)}
    if not (others := {mark for mark, split in splits.items() if split not in (None, own)}):
        return table
    mark = f'"{".".join(column)}" is {listed(sorted(others))}'
    if own not in splits.values() and not splits.keys() & {"", "None"}:
        remarks.append(f'{table.name}: none of its rows is "{wanted}", so those whose {mark} are read')
        return table
    kept = [record for record, mark in zip(table.records, marks, strict=True) if mark not in others]
    left_out = counted(len(marks) - len(kept), "row")
    remarks.append(f'{table.name}: {left_out} left out, whose {mark}; the split "{ALL}" keeps them')
    return replace(table, records=kept)


def _rows_of(
    table: Table, settings: DataSettings, default_prompt: Prompt | None, with_completions: bool
) -> tuple[list[Row], str]:
    """The rows of one table, and a description of the columns taken."""
    bare_column = settings.prompt_column or "prompt"
    records = [
        (at, value if isinstance(value, Mapping) else {bare_column: value}) for at, value in table.records
    ]
    values, first = [value for _, value in records], records[0][0]
    usual_prompts = (
        (*_CONVERSATION_COLUMNS, *columns.PROMPT_COLUMNS) if with_completions else columns.PROMPT_COLUMNS
    )
    usual_labels = (
        _COMPLETION_COLUMNS if with_completions else (*columns.LABEL_COLUMNS, *columns.QUIZ_COLUMNS)
    )
    prompt_column = columns.find_column(
        values, settings.prompt_column, usual_prompts, "data.prompt_column", first
    ) or ("prompt",)
    label_column = columns.find_column(
        values, settings.label_column, usual_labels, "data.label_column", first
    )
    rows = [
        _row(record, prompt_column, label_column, table.is_columnar, default_prompt) for record in records
    ]

    labels = f'labels from "{".".join(label_column)}"' if label_column else "no labels"
    has_replies = columns.fold(prompt_column[-1]) in _CONVERSATION_COLUMNS and any(map(_has_reply, rows))
    if with_completions:
        if table.is_columnar:
            rows = [replace(row, label=without_padding(row.label)) for row in rows]
        if has_replies and not settings.label_column:
            rows, label_column = [replace(row, label=None) for row in rows], None
        elif has_replies:  # The label takes the final reply's place.
            rows = [without_reply(row) if isinstance(row.label, str) else row for row in rows]
        labels = "completions from " + (
            f'"{".".join(label_column)}"' if label_column else "the assistant's turns"
        )
    elif label_column and columns.fold(label_column[-1]) in ("answer", "solution"):
        rows, labels = without_working(rows, labels)
    if has_replies and not with_completions:
        rows = [without_reply(row) for row in rows]
        labels = (
            f"{labels if label_column else 'labels from their final replies'}; those replies are not shown"
        )

    taken = {prompt_column[0], *(label_column or ())[:1], *_TEMPLATE_COLUMNS}
    others = [key for key in dict.fromkeys(key for value in values for key in value) if key not in taken]
    assembler = Assembler(prompt_column[-1], [] if settings.prompt_column else others)
    for index, row in enumerate(rows):
        try:
            rows[index] = assembler.whole(row)
        except InputError as error:
            raise InputError(f"{row.origin}: {error}") from None
    if label_column and (lettered := assembler.with_letters(rows)):
        rows, labels = lettered[0], f"{labels} (as the choices' letters, {lettered[1]} being the first)"
    if settings.prompt_suffix:
        rows = [with_suffix(row, settings.prompt_suffix) for row in rows]
    description = f"prompts from {listed(['.'.join(prompt_column), *assembler.used])}, {labels}"
    unused = [key for key in others if key not in assembler.used]
    return rows, description + (f"; not in the prompts: {listed(unused)}" if unused else "")


def _row(
    record: Record,
    prompt_column: columns.Column,
    label_column: columns.Column | None,
    is_padded: bool,
    default_prompt: Prompt | None,
) -> Row:
    origin, value = record
    prompt = columns.value_at(value, prompt_column)
    if default_prompt and columns.is_blank(prompt):
        prompt = default_prompt
    if prompt is None and prompt_column[0] not in value:
        raise columns.missing_column(origin, ".".join(prompt_column), value, "data.prompt_column")
    label = columns.value_at(value, label_column) if label_column else None
    if is_padded:
        prompt = without_padding(prompt)
        if arguments := {key: without_padding(value[key]) for key in _TEMPLATE_COLUMNS if key in value}:
            value = {**value, **arguments}
    try:
        return Row(as_prompt(prompt), _label(label), value, origin)
    except InputError as error:
        raise InputError(f'{origin}, column "{".".join(prompt_column)}": {error}') from None


def _label(value: Any) -> Any:
    if hasattr(value, "tolist"):
        # Widened directly, NumPy's float32 0.1 would read 0.10000000149.
        is_float = getattr(getattr(value, "dtype", None), "kind", "") == "f"
        value = (value.astype(str).astype(float) if is_float else value).tolist()
    return None if columns.is_blank(value) else value


def without_working(
    rows: list[Row], description: str, boxed: Callable[[str], str | None] = boxed_answer
) -> tuple[list[Row], str]:
    """Reduces labels to their final answers, if most are worked solutions like those of GSM8K or MATH."""
    for extract, place in ((hash_answer, 'after "####"'), (boxed, "the last \\boxed{}")):
        answers = [extract(row.label) if isinstance(row.label, str) else None for row in rows]
        if sum(answer is not None for answer in answers) > len(rows) / 2:
            rows = [replace(row, label=a or row.label) for row, a in zip(rows, answers, strict=True)]
            return rows, f"{description} ({place})"
    return rows, description


def _has_reply(row: Row) -> bool:
    last = row.prompt[-1]
    return len(row.prompt) > 1 and isinstance(last, Mapping) and last["role"] == "assistant"


def without_reply(row: Row) -> Row:
    """A whole conversation, as used for fine-tuning, ends with the answer, which the model must not see."""
    if not _has_reply(row):
        return row
    reply: Any = row.prompt[-1]
    return replace(row, prompt=row.prompt[:-1], label=reply["content"] if row.label is None else row.label)


def with_suffix(row: Row, suffix: str) -> Row:
    if isinstance(row.prompt, str):
        return replace(row, prompt=row.prompt + suffix)
    chat: list[Any] = [] if is_token_ids(row.prompt) else list(row.prompt)
    for index in reversed(range(len(chat))):
        if chat[index]["role"] == "user":
            chat[index] = {**chat[index], "content": chat[index]["content"] + suffix}
            return replace(row, prompt=chat)
    raise InputError(f"{row.origin}: the prompt has no user's text to append to; unset data.prompt_suffix")
