"""Parts a chat's reply, as it comes, into content and tool calls."""

import json
import secrets
import string
from typing import Any

from halfbyte._text import harmony
from halfbyte._text.answers import split_reasoning
from halfbyte._text.tool_calls import CallSyntax, Schemas, ToolCall


class CallFinder:
    """Holds back text that may be a call. A reply with a malformed one is all content."""

    def __init__(
        self, syntax: CallSyntax, schemas: Schemas, open_reasoning: str, most_calls: int | None
    ) -> None:
        self._syntax, self._schemas, self._opened, self._most_calls = (
            syntax,
            schemas,
            open_reasoning,
            most_calls,
        )
        self._text = ""
        self._sent = 0

    def take(self, text: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content that has become certain and, at the end, the calls in OpenAI's form."""
        self._text += text
        _, rest = split_reasoning(self._opened + self._text)
        rest = rest if self._text.endswith(rest) else ""
        reasoning = self._text[: len(self._text) - len(rest)]
        content, calls = rest[: self._syntax.certain_text(rest)], list[ToolCall]()
        if is_last:
            content, calls = self._syntax.split(rest, self._schemas)
            is_sound = calls and not any(call.error for call in calls)
            content, calls = (content.rstrip(), calls) if is_sound else (rest, [])
        fresh = (reasoning + content)[self._sent :]
        self._sent += len(fresh)
        return fresh, [_in_openais_form(call) for call in calls[: self._most_calls]]


class HarmonyFinder:
    """The same for gpt-oss, whose reasoning is on a channel of its own."""

    def __init__(self, most_calls: int | None) -> None:
        self._most_calls = most_calls
        self._text = self._reasoning = ""
        self._sent = self._reasoning_sent = 0

    def take(self, text: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        self._text += text
        reply = harmony.read_reply(self._text) if is_last else harmony.read_unfinished(self._text)
        self._reasoning, fresh = reply.reasoning, reply.content[self._sent :]
        self._sent += len(fresh)
        calls = [_in_openais_form(call) for call in reply.calls if is_last and not call.error]
        return fresh, calls[: self._most_calls]

    def take_reasoning(self) -> str:
        """What `take` has found of it since the last call."""
        fresh = self._reasoning[self._reasoning_sent :]
        self._reasoning_sent += len(fresh)
        return fresh


def _in_openais_form(call: ToolCall) -> dict[str, Any]:
    # Mistral's template takes back only ids of nine letters or digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": arguments}}
