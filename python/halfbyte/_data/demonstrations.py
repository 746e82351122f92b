"""Turns whole conversations, and prompts with their completions, into what SFT trains on."""

import datetime
import math
import numbers
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from halfbyte._data.columns import is_blank
from halfbyte._data.dataset import Dataset
from halfbyte._data.notes import counted
from halfbyte._data.row import Row
from halfbyte._data.settings import DataSettings
from halfbyte._data.shapes import as_prompt
from halfbyte._data.tokenized import TokenIds, TokenizedDataset, template_args_of
from halfbyte._errors import InputError
from halfbyte._text import PromptTooLong, Tokenizer
from halfbyte._text.prompts import Message, checked_messages, is_token_ids
from halfbyte._text.turns import Demonstration, demonstrations, encode_rest, is_begun


@dataclass(frozen=True, kw_only=True)
class Demonstrations(TokenizedDataset):
    """`token_ids` has what comes before each row's first token in the loss."""

    sequences: "list[list[tuple[array[int], list[tuple[int, int]]]]]"
    """Of each row: one, unless its template rewrites earlier turns."""

    too_long: int = 0
    """The rows that were left out for that."""

    def of_row(self, index: int) -> list[Demonstration]:
        return [(tokens.tolist(), ranges) for tokens, ranges in self.sequences[index]]


def loss_tokens(sequences: Sequence[Demonstration]) -> int:
    return sum(end - first for _, ranges in sequences for first, end in ranges)


def tokenize_demonstrations(
    dataset: Dataset, tokenizer: Tokenizer | None, settings: DataSettings, limit: int, context: int
) -> Demonstrations:
    """Rows of more than `limit` tokens, or more than the model's `context`, are left out and never cut."""
    longest = min(limit, context)
    cause = "--max-tokens" if limit < context else "the model's context"
    if tokenizer is not None:
        tokenizer = tokenizer if settings.use_chat_template else tokenizer.without_chat_template()
        tokenizer = tokenizer.limited_to(longest)
    prompts = TokenIds()
    data = Demonstrations([], prompts, [], sequences=[])
    too_long: list[tuple[float, str]] = []
    long_prompts, unanswered = [], []
    for row in dataset.rows:
        try:
            sequences = _sequences(row, tokenizer, settings)
        except PromptTooLong:
            too_long.append((math.inf, row.origin))
            continue
        except InputError as error:
            raise InputError(f"{row.origin}: {error}") from None
        if not sequences:
            unanswered.append(row.origin)
        elif (length := max(len(tokens) for tokens, _ in sequences)) > longest:
            too_long.append((length, row.origin))
        elif 0 < settings.max_prompt_tokens < sequences[0][1][0][0]:
            long_prompts.append(row.origin)
        else:
            data.rows.append(row)
            prompts.append(sequences[0][0][: sequences[0][1][0][0]])
            data.sequences.append([(array("I", tokens), ranges) for tokens, ranges in sequences])

    if too_long:
        most, origin = max(too_long, key=lambda entry: entry[0])
        size = f"{most:,}" if math.isfinite(most) else "too many to count"
        data.notes.append(
            f"{counted(len(too_long), 'row')} too long, and left out: over {longest:,} tokens, by {cause} "
            f"(longest: {origin} has {size})"
        )
    for origins, why in (
        (long_prompts, "with a prompt over data.max_prompt_tokens"),
        (unanswered, "with no completion or assistant's turn"),
    ):
        if origins:
            data.notes.append(f"{counted(len(origins), 'row')} {why} left out (first: {origins[0]})")
    if not data.rows:
        mend = '; give "messages", or a "completion" column, or set data.label_column' if unanswered else ""
        raise InputError(f"no row is left to learn from: {'; '.join(data.notes)}{mend}")
    if split := sum(len(sequences) > 1 for sequences in data.sequences):
        data.notes.append(
            f"{counted(split, 'chat')} trained as several sequences, since later prompts show earlier "
            "turns otherwise than the model would have written them"
        )
    return replace(data, too_long=len(too_long) + len(long_prompts))


def _sequences(row: Row, tokenizer: Tokenizer | None, settings: DataSettings) -> list[Demonstration]:
    completion = _completion(row.label)
    has_ids = isinstance(completion, list) and is_token_ids(completion)
    if is_token_ids(row.prompt) or has_ids:
        if completion is None:
            return []
        if not is_token_ids(row.prompt) or not has_ids:
            raise InputError("give both the prompt and the completion as token ids, or neither")
        tokens = [*cast(list[int], row.prompt), *completion]
        if max(tokens) >= 2**31:
            raise InputError(f"it has the token id {max(tokens)}, which no model has")
        return [(tokens, [(len(row.prompt), len(tokens))])]
    if tokenizer is None:
        raise InputError(
            "it is text, but the model has no tokenizer; add tokenizer.json to its folder, or give token ids"
        )
    system, arguments = settings.system_prompt, template_args_of(row, settings)
    if isinstance(completion, str) and is_begun(begun := _chat(row.prompt, None)):
        context = tokenizer.encode_prompt(begun, system=system, template_args=arguments)
        tokens = context + encode_rest(tokenizer, completion)
        return [(tokens, [(len(context), len(tokens))])]
    return demonstrations(tokenizer, _chat(row.prompt, completion), system, arguments)


def _completion(label: Any) -> Any:
    """Text, messages, token ids or None."""
    if is_blank(label) or label == []:
        return None
    if isinstance(label, numbers.Number | datetime.date | datetime.time):
        return str(label)
    try:
        if isinstance(label, Mapping) and "role" not in label:
            raise InputError("it is an object with no role; write it as text or as a list of messages")
        return as_prompt([label] if isinstance(label, Mapping) else label)
    except PromptTooLong:
        raise
    except InputError as error:
        raise InputError(f"its completion cannot be read: {error}") from None


def _chat(prompt: Any, completion: str | list[Message] | None) -> list[Message]:
    """With a completion, that alone is in the loss, as in TRL."""
    chat: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if completion is None:
        return chat
    if isinstance(completion, str):
        completion = checked_messages([{"role": "assistant", "content": completion}])
    elif [(m["role"], m["content"]) for m in completion[: len(chat)]] == [
        (m["role"], m["content"]) for m in chat
    ]:
        completion = completion[len(chat) :]  # Some datasets repeat the prompt.
    return [*({**m, "weight": 0} if m["role"] == "assistant" else m for m in chat), *completion]
