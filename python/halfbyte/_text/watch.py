"""Warns when a chat template would not show the model what a prompt's author meant."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from halfbyte._errors import InputError
from halfbyte._text.prompts import REASONING_KEYS, Message

if TYPE_CHECKING:
    from halfbyte._text.template import ChatTemplate

_log = logging.getLogger("halfbyte")

# How well-known templates open a turn. A prompt may have been formatted for another model.
_TURN_MARKERS = ("<|im_start|>", "<|start_header_id|>", "<|user|>", "<start_of_turn>", "[INST]")


class PromptWatch:
    """Says each kind of trouble once."""

    def __init__(self, template: ChatTemplate | None, special_tokens: Iterable[str]) -> None:
        self._template, self._special_tokens = template, special_tokens
        self._said: set[str] = set()

    def check(
        self, chat: Sequence[Message], arguments: Mapping[str, Any], text: str, *, is_templated: bool
    ) -> None:
        """`text` is what `chat` became."""
        given = [name for name in ("tools", "documents") if arguments.get(name)]
        if self._template is None or not is_templated:
            calls = ["tool calls"] if any(message.get("tool_calls") for message in chat) else []
            for lost in given + calls:
                self._warn(f"with no chat template, {lost} are left out of the prompt", chat[-1])
            return
        for message in chat:
            if message["role"] == "user" and self._formatting.search(message["content"]):
                self._warn(
                    "a prompt seems to be formatted already, and gets the chat template a second time; "
                    "if it is, set data.use_chat_template = false",
                    message,
                )
        with suppress(InputError):  # A template may refuse a chat that was changed to probe it.
            for name in given:
                if self._template.prompt(chat, {**arguments, name: None}) == text:
                    self._warn(f"the chat template leaves the {name} out of the prompt", chat[-1])
        if len(chat) > 1 or chat[0]["content"].strip() not in text:
            self._check_messages([], chat, arguments)

    def check_turn(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> None:
        """For the messages that follow a model's reply."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "?"}]
        self._check_messages(before, messages, arguments)

    def check_reply(
        self, chat: Sequence[Message], arguments: Mapping[str, Any], *, is_templated: bool
    ) -> None:
        """For the parts of the turn that ends `chat`, which is to be taught."""
        *history, last = chat
        parts = [key for key in REASONING_KEYS if isinstance(last.get(key), str) and last[key].strip()]
        parts += ["content"] if _calls(last) and last["content"].strip() else []
        marked = {**last, **{key: last[key] + _mark(place) for place, key in enumerate(parts)}}
        text = ""
        if parts and self._template is not None and is_templated:
            try:
                text = self._template.last_reply([*history, marked], arguments)[1]
            except InputError:
                return
        shown = [last[key] for place, key in enumerate(parts) if _mark(place) in text]
        for key in parts:
            if last[key] not in shown:  # Some files have the reasoning under two names.
                self._warn(f'the "{key}" of a reply is not taught, since no template shows it', last)
        if last.get("function_call"):
            self._warn('the "function_call" of a reply is not taught; write it as "tool_calls"', last)

    def _check_messages(
        self, before: Sequence[Message], chat: Sequence[Message], arguments: Mapping[str, Any]
    ) -> None:
        """Templates trim, escape and shorten what they show, so this looks for marks, not for the text."""
        assert self._template is not None
        try:
            text = self._template.prompt([*before, *map(_marked, chat, range(len(chat)))], arguments)
        except InputError:
            return
        for place, message in enumerate(chat):
            if message["content"].strip() and _mark(place) not in text:
                self._warn(f'the chat template leaves out the text of a "{message["role"]}" message', message)
            if any(_mark(place, n) not in text for n, call in enumerate(_calls(message), 1) if _name(call)):
                self._warn("the chat template leaves tool calls out of the prompt", message)

    @cached_property
    def _formatting(self) -> re.Pattern[str]:
        """Finds the special tokens that the template writes, or its opening of a reply at a text's end."""
        assert self._template is not None
        probe = ""
        with suppress(InputError):
            probe = self._template.prompt([{"role": "user", "content": _mark(0)}], {})
        markers = [
            *_TURN_MARKERS,
            *(token for token in self._special_tokens if token.strip() and token in probe),
        ]
        opening = probe.partition(_mark(0))[2].strip()
        endings = [re.escape(opening) + r"\s*\Z"] if len(opening) > 4 else []
        return re.compile("|".join([*map(re.escape, markers), *endings]))

    def _warn(self, trouble: str, example: Message) -> None:
        if trouble not in self._said:
            self._said.add(trouble)
            _log.warning(f"{trouble} (first at {example['content'][:60]!r})")


def _mark(message: int, call: int = 0) -> str:
    return f"Qz{message}x{call}zQ"


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def _name(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function.get("name") if isinstance(function, Mapping) else None


def _marked(message: Message, place: int) -> Message:
    marked = dict(message)
    if message["content"].strip():
        marked["content"] += _mark(place)
    if calls := _calls(message):
        marked["tool_calls"] = [_renamed(call, _mark(place, n)) for n, call in enumerate(calls, 1)]
    return marked


def _renamed(call: Any, name: str) -> Any:
    if not _name(call):
        return call
    return (
        {**call, "function": {**call["function"], "name": name}}
        if "function" in call
        else {**call, "name": name}
    )
