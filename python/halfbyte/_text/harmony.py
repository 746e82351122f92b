"""Reads replies in OpenAI's Harmony format, which gpt-oss writes: a row of messages, each on a channel."""

import json
import re
from typing import NamedTuple

from halfbyte._text.tool_calls import ToolCall

MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
CALL_END = "<|call|>"

_BETWEEN_MESSAGES = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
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


def read_reply(text: str) -> HarmonyReply:
    """`text` has its marks, and may be unfinished. Text with no header is an answer."""
    reasoning, answer, content, calls = list[str](), list[str](), list[str](), list[ToolCall]()
    for message in _BETWEEN_MESSAGES.split(text):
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


def certain_content(text: str) -> str:
    """The content of an unfinished reply that no later text can take back."""
    return "" if "to=".startswith(text.lstrip()) else read_reply(text).content


def _call(recipient: str, body: str) -> ToolCall:
    try:
        arguments = json.loads(body or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        return ToolCall(error=f"Malformed tool call: {getattr(error, 'msg', error)}.")
    if not isinstance(arguments, dict):
        return ToolCall(error="Malformed tool call: its arguments must be an object.")
    return ToolCall(recipient.removeprefix("functions."), arguments)
