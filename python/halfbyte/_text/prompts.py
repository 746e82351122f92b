"""The three forms of a prompt: text, a chat, or token ids."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._errors import InputError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]

MAX_PROMPT_LENGTH = 2**24
# The names under which a message may hold its reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ROLES = ("system", "developer", "user", "assistant", "tool")


class PromptTooLong(InputError):
    """A prompt that is far beyond a limit, and was not tokenized."""


def checked_prompt(value: Any) -> str | list[Message] | list[int]:
    """`value` as plain text, a list of messages or a list of token ids."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is not None and not isinstance(value, str | list | tuple):
        raise InputError(
            f"a prompt is text, a list of messages or a list of token ids, not {reprlib.repr(value)}"
        )
    if not value:
        raise InputError("the prompt is empty; fill it in or remove it")
    if isinstance(value, str):
        return checked_text(value)
    if isinstance(value[0], Mapping | str):
        return checked_messages(value)
    try:
        ids = [operator.index(token) for token in value]
    except TypeError:
        raise InputError(f"token ids are whole numbers, unlike {reprlib.repr(value)}") from None
    if min(ids) < 0:
        raise InputError(f"the prompt holds the token id {min(ids)}; remove padding and masks from it")
    return ids


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Drops null fields, which Parquet adds to give all messages the same keys and templates would print."""
    result: list[Message] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(
                f'message {number} is {reprlib.repr(message)}; write it as {{"role": ..., "content": ...}}'
            )
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InputError(f'message {number} has the "content" {reprlib.repr(content)}; it must be text')
        fields = {key: field for key, field in message.items() if field is not None}
        role = checked_text(message["role"]).strip().lower()  # Templates compare it exactly.
        result.append(
            {**fields, "role": role if role in ROLES else message["role"], "content": checked_text(content)}
        )
    return result


def is_token_ids(prompt: Prompt) -> bool:
    """Whether a checked prompt needs no tokenizer."""
    return isinstance(prompt[0], int)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and isinstance(part.get("text"), str)
        and str(part.get("type") or "text").endswith("text")  # Also "input_text" and "output_text".
    )


def checked_text(text: str) -> str:
    if len(text) > MAX_PROMPT_LENGTH:
        raise PromptTooLong(f"the prompt has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the prompt holds half of a surrogate pair, {text[error.start]!a}; remove it"
        ) from None
    return text
