"""Turns a chat into the sequences that teach its assistant's turns.

Each turn is taught after the very tokens that the model would be given for it. Turns share a sequence while
the template only appends. One that rewrites earlier turns, as Qwen3's drops their reasoning, starts another.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from halfbyte._errors import InputError
from halfbyte._text.prompts import Message
from halfbyte._text.tokenizer import Tokenizer

Demonstration = tuple[list[int], list[tuple[int, int]]]
"""Tokens, and the ranges of them that are in the loss."""

# Each leaves a turn out when it is 0 or false. They are OpenAI's, slime's, ms-swift's and Axolotl's.
_SWITCHES = ("weight", "step_loss_mask", "loss", "train", "training")
_OFF, _ON = ("0", "0.0", "false"), ("1", "1.0", "true")


def taught_turns(chat: Sequence[Message]) -> list[int]:
    return [
        place
        for place, message in enumerate(chat)
        if place > 0 and message["role"] == "assistant" and _is_switched_on(message)
        if message["content"].strip() or message.get("tool_calls")
    ]


def _is_switched_on(message: Message) -> bool:
    values = {key: str(message.get(key, 1)).strip().lower() for key in _SWITCHES}
    if values["weight"] not in (*_OFF, *_ON):
        raise InputError(f'a turn has the "weight" {message["weight"]!r:.40}; it must be 0 or 1')
    return not any(value in _OFF for value in values.values())


def demonstrations(
    tokenizer: Tokenizer, chat: Sequence[Message], system: str, template_args: Mapping[str, Any]
) -> list[Demonstration]:
    """Where the last turn ends beyond the tokenizer's limit, the earlier ones are not encoded."""
    places, limit = taught_turns(chat), tokenizer.max_prompt_tokens
    if not places:
        return []
    last = encode_reply(tokenizer, chat[: places.pop() + 1], system, template_args)
    if limit is not None and sum(map(len, last)) > limit:
        places = []
    earlier = (encode_reply(tokenizer, chat[: place + 1], system, template_args) for place in places)
    found: list[Demonstration] = []
    for context, reply in chain(earlier, [last]):
        tokens = context + reply
        is_appended = found and context[: len(found[-1][0])] == found[-1][0]
        ranges = found.pop()[1] if is_appended else []
        found.append((tokens, [*ranges, (len(context), len(tokens))]))
    return found


def encode_reply(
    tokenizer: Tokenizer, chat: Sequence[Message], system: str, template_args: Mapping[str, Any]
) -> tuple[list[int], list[int]]:
    """The prompt for the assistant's turn that ends `chat`, and that turn with its end token."""
    context, reply = _encode(tokenizer, *tokenizer.render_reply(chat, system, template_args))
    if not context:
        raise InputError("the prompt gives no tokens; mend or remove it")
    return context, _closed(tokenizer, reply, chat[-1]["content"])


def is_begun(chat: Sequence[Message]) -> bool:
    """Whether the model would go on with the last turn of this prompt, rather than open another."""
    return bool(chat[-1]["role"] == "assistant")


def encode_rest(tokenizer: Tokenizer, text: str) -> list[int]:
    """The rest of a turn that the prompt has begun, with one end token."""
    tokenizer.check_length(text)
    tokens = tokenizer.encode(text)
    is_closed = tokens and tokens[-1] in tokenizer.eos_token_ids
    return tokens if is_closed else [*tokens, *tokenizer.eos_token_ids[:1]]


def unlisted_end(tokenizer: Tokenizer, template_args: Mapping[str, Any]) -> int | None:
    """The token that the template ends a reply with, if it is no end token yet, as in a base model."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
    with suppress(InputError):  # A template may refuse a chat that is only there to probe it.
        end = encode_reply(tokenizer, chat, "", template_args)[1][-1]
        if end in tokenizer.special_tokens and end not in tokenizer.eos_token_ids:
            return end
    return None


def _encode(tokenizer: Tokenizer, context_text: str, reply_text: str) -> tuple[list[int], list[int]]:
    """Where a token would straddle the two, the reply is spelled as the model would have to go on."""
    context, whole = tokenizer.encode_rendered([context_text, context_text + reply_text])
    if whole[: len(context)] == context:
        return context, whole[len(context) :]
    apart = tokenizer.encode(reply_text)
    if tokenizer.decode(context + apart) == tokenizer.decode(whole):  # SentencePiece may add a space.
        return context, apart
    shared = len(os.path.commonprefix([context, whole]))  # noqa: RUF071
    return whole[:shared], whole[shared:]


def _closed(tokenizer: Tokenizer, reply: list[int], content: str) -> list[int]:
    """Up to the token that ends the turn. What a template puts after it, the model never draws."""
    ends = [place for place, token in enumerate(reply) if token in tokenizer.eos_token_ids]
    if len(ends) > 1 or not tokenizer.has_chat_template:  # The text may quote one, or end with one itself.
        quoted = sum(token in tokenizer.eos_token_ids for token in tokenizer.encode(content.rstrip())[:-1])
        ends = ends[quoted:]
    if ends:
        return reply[: ends[0] + 1]
    for place in reversed(range(len(reply))) if tokenizer.has_chat_template else ():
        if reply[place] in tokenizer.special_tokens:  # The template's own, which the configs do not list.
            return reply[: place + 1]
        if tokenizer.decode(reply[place : place + 1]).strip():
            break
    return [*reply, *tokenizer.eos_token_ids[:1]]
