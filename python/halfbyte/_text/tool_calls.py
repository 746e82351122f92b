"""Finds the tool calls in a model's reply, in the syntax of each family."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Schemas = Sequence[Mapping[str, Any]]

_JSON = json.JSONDecoder(strict=False)  # Models put line breaks inside strings.
_BETWEEN_CALLS = re.compile(r"[\s;,]*(?=[\[{])")
_MISTRAL_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_XML_END = re.compile(r"\s*</function>")


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    """Why the call could not be read, if it could not."""


@dataclass(frozen=True)
class CallSyntax:
    sign: str
    """What shows, in a chat that the template rendered, that the model uses this syntax."""

    openers: tuple[str, ...]
    closer: str
    read: Callable[[str, int, Schemas], tuple[list[ToolCall], int]]
    """The calls that start at a place in the text, and where they end. Raises ValueError for bad ones."""

    may_be_bare: bool = False
    """Whether a reply may be a call with no opener."""

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The text around the calls, and the calls."""
        content, calls, place = "", list[ToolCall](), 0
        if self._starts_bare(text):
            try:
                calls, place = self.read(text, 0, schemas)
            except (ValueError, RecursionError) as error:
                return "", [_malformed(error)]
        opener = re.compile("|".join(map(re.escape, self.openers)))
        while found := opener.search(text, place):
            content += text[place : found.start()]
            try:
                more, place = self.read(text, found.end(), schemas)
                if self.closer and (closed := re.compile(rf"\s*{self.closer}").match(text, place)):
                    place = closed.end()
            except (ValueError, RecursionError) as error:
                more = [_malformed(error)]
                end = re.compile(rf"{self.closer or '(?!)'}|(?={opener.pattern})|\Z").search(
                    text, found.end()
                )
                place = end.end() if end else len(text)
            calls += more
        return content + text[place:], calls

    def certain_text(self, text: str) -> int:
        """How much of an unfinished reply is sure to be no part of a call."""
        if self.may_be_bare and text.lstrip()[:1] in ("", "[", "{"):
            return 0
        starts = [place for opener in self.openers if (place := text.find(opener)) >= 0]
        starts += [len(text) - n for o in self.openers for n in range(1, len(o)) if text.endswith(o[:n])]
        return len(text[: min(starts, default=len(text))].rstrip())

    def _starts_bare(self, text: str) -> bool:
        """Other JSON is an answer."""
        has_keys = '"name"' in text and ('"parameters"' in text or '"arguments"' in text)
        return self.may_be_bare and has_keys and text.lstrip().startswith(("[", "{"))


def _malformed(error: Exception) -> ToolCall:
    return ToolCall(error=f"Malformed tool call: {getattr(error, 'msg', error)}.")


def _read_json(text: str, place: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    """Objects with a name and arguments, alone, in a row or in a list."""
    calls: list[ToolCall] = []
    while between := _BETWEEN_CALLS.match(text, place):
        try:
            value, place = _JSON.raw_decode(text, between.end())
        except ValueError:
            if calls and text[between.end()] == "[":  # Text that follows the calls, such as another opener.
                break
            raise
        calls += map(_call_of, value if isinstance(value, list) else [value])
    if not calls:
        raise ValueError('expected JSON with a "name" and "arguments"')
    return calls, place


def _call_of(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return _malformed(ValueError('it has no "name"'))
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict | None):
        return _malformed(ValueError("its arguments must be an object"))
    return ToolCall(value["name"], arguments or {})


def _read_mistral(text: str, place: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    """A JSON list or, in later models, name[ARGS]{...}."""
    name = _MISTRAL_NAME.match(text, place)
    if name is None:
        return _read_json(text, place, schemas)
    arguments, place = _JSON.raw_decode(text, name.end())
    return [_call_of({"name": name[1], "arguments": arguments})], place


def _read_xml(text: str, place: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    """<function=name><parameter=key>value</parameter></function>. Only the schema tells 7 from "7"."""
    calls = []
    while function := _XML_FUNCTION.match(text, place):
        types, arguments, place = _parameter_types(function[1], schemas), {}, function.end()
        while parameter := _XML_PARAMETER.match(text, place):
            arguments[parameter[1]] = _typed(parameter[2], types.get(parameter[1]))
            place = parameter.end()
        if not (end := _XML_END.match(text, place)):
            raise ValueError("expected <parameter=NAME>...</parameter> or </function>")
        calls.append(ToolCall(function[1], arguments))
        place = end.end()
    if not calls:
        raise ValueError("expected <function=NAME>")
    return calls, place


def _parameter_types(name: str, schemas: Schemas) -> dict[str, Any]:
    for schema in schemas:
        if (function := schema.get("function", schema)).get("name") == name:
            properties = (function.get("parameters") or {}).get("properties") or {}
            return {key: value.get("type") for key, value in properties.items() if isinstance(value, Mapping)}
    return {}


def _typed(value: str, kind: Any) -> Any:
    if kind == "string" or kind in (["string", "null"], ["null", "string"]):
        return value
    try:  # The templates print Python's True and None.
        return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    except ValueError:
        return value


# The first whose sign shows is the model's.
SYNTAXES = (
    CallSyntax("<function=", ("<tool_call>",), "</tool_call>", _read_xml),  # Qwen3-Coder, Qwen3.5
    CallSyntax(
        "<|tool_call|>", ("<|tool_call|>", "<tool_call>"), "</tool_call>", _read_json, True
    ),  # Granite 3
    CallSyntax("<tool_call>", ("<tool_call>",), "</tool_call>", _read_json),  # Qwen2.5, Qwen3, Granite 4
    CallSyntax("[TOOL_CALLS]", ("[TOOL_CALLS]",), "", _read_mistral),  # Mistral, Mixtral
    CallSyntax("<|start_header_id|>ipython", ("<|python_tag|>",), "", _read_json, True),  # Llama 3.1 to 3.3
)
MARKERS = ("[ARGS]", "[CALL_ID]", *(m for s in SYNTAXES for m in (*s.openers, s.closer) if m))
"""All that a tokenizer may hold as special tokens, which decoding would drop."""
