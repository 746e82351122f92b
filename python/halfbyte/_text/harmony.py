"""Reads replies in OpenAI's Harmony format, which gpt-oss writes: a row of messages, each on a channel."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from halfbyte._text.tool_calls import ToolCall

MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
CALL_END = "<|call|>"
MESSAGE_END = "<|end|>"
TURN_ENDS = ("<|return|>", CALL_END)

_ANY_END = re.compile(r"<\|(?:end|call|return)\|>")
_STARTS_HEADER = re.compile(r"\s*(?:<\|(?:start|channel)\|>|to=)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class HarmonyReply(NamedTuple):
    reasoning: str
    """The analysis channel."""

    answer: str
    """The final channel."""

    content: str
    """All that is meant for the user: the answer, and any commentary before it."""

    calls: list[ToolCall]


def is_spoken_with(special_tokens: Iterable[str]) -> bool:
    return {"<|channel|>", "<|message|>"} <= {*special_tokens}


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """The template has its own name for the reasoning, and shows one text before a call: that if it can."""
    own = {key: value for key, value in message.items() if key != "tool_calls" or value}
    reasoning = own.get("reasoning_content") or own.get("reasoning")
    if "thinking" in own or not isinstance(reasoning, str):
        return own
    return own | {"thinking": reasoning} | ({"content": ""} if "tool_calls" in own else {})


def read_reply(text: str) -> HarmonyReply:
    """`text` has its marks, and may be unfinished. Text with no header is an answer."""
    reasoning, answer, content, calls = list[str](), list[str](), list[str](), list[ToolCall]()
    for message in _ANY_END.split(text.replace("<|start|>", f"{MESSAGE_END}<|start|>")):
        header, found, body = message.partition("<|message|>")
        if not found:
            header, body = "", "" if _STARTS_HEADER.match(message) or not message.strip() else message
        named = _CHANNEL.search(header)
        channel = named[1] if named else "final"
        if (recipient := _RECIPIENT.search(header)) and recipient[1] != "assistant":
            calls.append(_call(recipient[1], body))
        elif body and channel == "final":
            answer.append(body)
            content.append(body)
        elif body:
            (content if channel == "commentary" else reasoning).append(body)
    return HarmonyReply("\n".join(reasoning), "\n".join(answer), "\n".join(content), calls)


def read_unfinished(text: str) -> HarmonyReply:
    """No later text can take back its reasoning or its content."""
    return read_reply("" if "to=".startswith(text.lstrip()) else text)


def _call(recipient: str, body: str) -> ToolCall:
    name = recipient.removeprefix("functions.")
    try:
        arguments = json.loads(body or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        return ToolCall(name, error=f"Malformed tool call: {getattr(error, 'msg', error)}.")
    if not isinstance(arguments, dict):
        return ToolCall(name, error="Malformed tool call: its arguments must be an object.")
    return ToolCall(name, arguments)
