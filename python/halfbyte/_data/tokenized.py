"""Turns a dataset's prompts into token ids, and leaves out those that are too long."""

import json
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, overload

from halfbyte._data.columns import is_blank
from halfbyte._data.dataset import Dataset
from halfbyte._data.notes import counted
from halfbyte._data.row import Row
from halfbyte._data.settings import DataSettings
from halfbyte._errors import InputError
from halfbyte._text import PromptTooLong, Tokenizer
from halfbyte._text.prompts import is_token_ids

_BATCH = 1024


class TokenIds(Sequence[list[int]]):
    """Lists of ids, kept in two or four bytes an id. As Python's integers they would take forty."""

    def __init__(self) -> None:
        self._arrays: list[array[int]] = []

    def append(self, ids: list[int]) -> None:
        self._arrays.append(array("H" if max(ids) < 2**16 else "I", ids))

    def __len__(self) -> int:
        return len(self._arrays)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [ids.tolist() for ids in self._arrays[index]]
        return self._arrays[index].tolist()


@dataclass(frozen=True)
class TokenizedDataset:
    rows: list[Row]
    token_ids: Sequence[list[int]]
    """The prompt of each row."""

    notes: list[str]
    """Lines to show after the dataset's own."""


def tokenize(dataset: Dataset, tokenizer: Tokenizer | None, settings: DataSettings) -> TokenizedDataset:
    """Prompts that already are token ids pass through, and need no tokenizer."""
    rows, notes, limit = dataset.rows, [], settings.max_prompt_tokens
    if tokenizer is not None:
        if not settings.use_chat_template:
            tokenizer = tokenizer.without_chat_template()
        if not tokenizer.has_chat_template and any(isinstance(row.prompt[0], Mapping) for row in rows):
            notes.append("with no chat template, the messages of each chat are joined as plain text")
        tokenizer = tokenizer.limited_to(limit) if limit else tokenizer

    kept, token_ids = [], TokenIds()
    left_out: list[tuple[float, str]] = []
    for start in range(0, len(rows), _BATCH):
        batch = rows[start : start + _BATCH]
        encoded = _encode_batch(batch, tokenizer, settings) if tokenizer else map(_given_ids, batch)
        for row, ids in zip(batch, encoded, strict=True):
            if ids is None or 0 < limit < len(ids):
                left_out.append((math.inf if ids is None else len(ids), row.origin))
            elif not ids:
                raise InputError(f"{row.origin}: the prompt gives no tokens; mend or remove it")
            elif max(ids) >= 2**31:
                raise InputError(f"{row.origin}: the prompt has the token id {max(ids)}, which no model has")
            else:
                kept.append(row)
                token_ids.append(ids)
    if not kept:
        raise InputError(
            f"every prompt is longer than {limit:,} tokens (the shortest has {_shown(min(left_out)[0])}); "
            "raise data.max_prompt_tokens"
        )
    if left_out:
        length, origin = max(left_out, key=lambda entry: entry[0])
        notes.append(
            f"{counted(len(left_out), 'prompt')} over {limit:,} tokens left out, by "
            f"data.max_prompt_tokens (longest: {origin} has {_shown(length)})"
        )
    return TokenizedDataset(kept, token_ids, notes)


def shared_prompts(training: TokenizedDataset, held_out: TokenizedDataset) -> list[str]:
    """They are compared as the model sees them, since one file may have as text what another has as chats."""
    trained_on = {hash(tuple(ids)) for ids in training.token_ids}
    pairs = zip(held_out.rows, held_out.token_ids, strict=True)
    if not (shared := [row for row, ids in pairs if hash(tuple(ids)) in trained_on]):
        return []
    return [
        f"{len(shared):,} of the {counted(len(held_out.rows), 'held-out prompt')} are in the training data "
        f"too, and are trained on (first: {shared[0].origin})"
    ]


def _shown(length: float) -> str:
    return f"{length:,}" if math.isfinite(length) else "too many to count"


def _given_ids(row: Row) -> list[int]:
    if not is_token_ids(row.prompt):
        raise InputError(
            f"{row.origin}: the prompt is text, but the model has no tokenizer; "
            "add tokenizer.json to its folder, or give prompts as lists of token ids"
        )
    return cast(list[int], row.prompt)


def _encode_batch(
    rows: Sequence[Row], tokenizer: Tokenizer, settings: DataSettings
) -> Sequence[list[int] | None]:
    """Encodes rows together when they share template arguments, and one by one to name a row that fails.

    None stands for a prompt far beyond `max_prompt_tokens`.
    """
    try:
        arguments = [template_args_of(row, settings) for row in rows]
        if len(set(map(repr, arguments))) == 1:  # Equal dicts may differ in order, which templates show.
            prompts = [row.prompt for row in rows]
            return tokenizer.encode_prompts(
                prompts, system=settings.system_prompt, template_args=arguments[0]
            )
    except InputError as error:
        if len(rows) == 1 and isinstance(error, PromptTooLong):
            if settings.max_prompt_tokens:
                return [None]
            raise InputError(
                f"{rows[0].origin}: {error}; set data.max_prompt_tokens to leave such prompts out"
            ) from None
        if len(rows) == 1:
            raise InputError(f"{rows[0].origin}: {error}") from None
    return [_encode_batch([row], tokenizer, settings)[0] for row in rows]


def template_args_of(row: Row, settings: DataSettings) -> dict[str, Any]:
    """The run's arguments, overridden by TRL's columns "chat_template_kwargs" and "tools"."""
    own = structured(row, "chat_template_kwargs", dict)
    arguments = {**settings.template_args, **{key: value for key, value in own.items() if value is not None}}
    if tools := structured(row, "tools", list):
        arguments["tools"] = _without_null_parameters(tools)
    return arguments


def _without_null_parameters(schema: Any, *, lists_parameters: bool = False) -> Any:
    """A parameter that is null is padding in any file, as in JSON Lines that were exported from Parquet."""
    if isinstance(schema, list):
        return [_without_null_parameters(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: _without_null_parameters(value, lists_parameters=key == "properties" and not lists_parameters)
        for key, value in schema.items()
        if value is not None or not lists_parameters
    }


def structured(row: Row, column: str, kind: type) -> Any:
    value = row.columns.get(column)
    value = kind() if is_blank(value) else value
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise InputError(f'the "{column}" column must hold a JSON {kind.__name__}; mend or rename it')
    return value
