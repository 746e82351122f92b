"""Reads a model's tokens as a reply: its reasoning, its text and its tool calls."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from halfbyte._errors import InputError
from halfbyte._text import harmony
from halfbyte._text.answers import REASONING_MARKS, Response, split_reasoning
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.tool_calls import MARKERS, SYNTAXES, CallSyntax, Schemas, ToolCall

_LONGEST_OPENING = 2048
_PROBE_NAME = "probe_tool"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "?",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "?"}}},
    },
}
_PROBE_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "id": "123456789", "function": {"name": _PROBE_NAME, "arguments": {"x": 1}}}
        ],
    },
    {"role": "tool", "name": _PROBE_NAME, "tool_call_id": "123456789", "content": "?"},
]


class ParsedReply(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class ReplyReader:
    """Models mark reasoning and calls with special tokens or with text. Here both are text."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._special = tokenizer.special_tokens if tokenizer else {}
        self.is_harmony = harmony.is_spoken_with(self._special.values())
        marks = {*harmony.MARKS} if self.is_harmony else {*itertools.chain(*REASONING_MARKS), *MARKERS}
        self.special_marks = frozenset(token for token, text in self._special.items() if text in marks)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text with its marks, and without other special tokens."""
        return self._tokenizer.decode_keeping(tokens, self.special_marks) if self._tokenizer else ""

    def open_reasoning(self, context: Sequence[int]) -> str:
        """The mark with which the tokens before a reply have opened its reasoning, or ""."""
        if self.is_harmony:
            return ""
        tail = context[-_LONGEST_OPENING:]
        opening = [*itertools.takewhile(self._has_text, reversed(tail))][::-1]
        text, is_own_turn = self.decode(opening), len(opening) < len(tail) - 1  # A BOS starts no turn.
        for start, end in REASONING_MARKS:
            # With no turns to tell apart, a mark in the middle may only be mentioned.
            _, found, after = text.rpartition(start)
            if found and end not in after and (is_own_turn or not after.strip()):
                return start
        return ""

    def response(self, tokens: Sequence[int], opened: str, decoded: str = "") -> str:
        """The text for a reward. `opened` is what `open_reasoning` gave, and `decoded` what `decode` did."""
        text = decoded or self.decode(tokens)
        if self.is_harmony:
            reply = harmony.read_reply(text)
            return Response(
                reply.answer, f"<think>{reply.reasoning}</think>{reply.answer}" if reply.reasoning else ""
            )
        if not self.special_marks.isdisjoint(tokens):
            return Response(self._plain(tokens), opened + text)
        return Response(text, opened + text) if opened else text

    def parse(self, tokens: Sequence[int], opened: str, schemas: Schemas) -> ParsedReply:
        """A call within the reasoning is only a thought."""
        if self.is_harmony:
            reply = harmony.read_reply(self.decode(tokens))
            return ParsedReply(reply.reasoning, reply.content, reply.calls)
        reasoning, rest = split_reasoning(opened + self.decode(tokens))
        content, calls = self.syntax.split(rest, schemas)
        return ParsedReply(reasoning.strip(), content.strip() if calls or reasoning else content, calls)

    def check_calls(self) -> None:
        """Refuses a model whose tool calls cannot be read."""
        if not self.is_harmony:
            self.syntax  # noqa: B018

    @cached_property
    def syntax(self) -> CallSyntax:
        """How the model calls tools, as its chat template shows."""
        shown = ""
        for chat in (_PROBE_CHAT[:1], _PROBE_CHAT):
            with suppress(InputError):  # Some templates leave it to the model to write the calls.
                shown += (
                    self._tokenizer.render_chat(chat, {"tools": [_PROBE_TOOL]}) if self._tokenizer else ""
                )
            if _PROBE_NAME not in shown:
                raise InputError(
                    "the model has no chat template that shows it tools; choose a model that was trained "
                    "to call them, or save such a template in its folder as chat_template.jinja"
                )
        for syntax in SYNTAXES:
            if syntax.sign in shown:
                return syntax
        raise InputError(
            "the model's chat template writes tool calls in a syntax that Halfbyte does not read; it reads "
            "those of Qwen, Llama 3, Granite, Mistral and gpt-oss. An environment with `step` can read any "
            "other"
        )

    def _has_text(self, token: int) -> bool:
        return token in self.special_marks or token not in self._special

    def _plain(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""
