"""Describes a function to the model, in the JSON schema that transformers makes of it."""

import collections.abc
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import docstring_parser

from halfbyte._errors import InputError
from halfbyte._rewards.settings import name_of
from halfbyte._rewards.signature import unwrapped

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", types.NoneType: "null"}
_TYPES |= {list: "array", tuple: "array", collections.abc.Sequence: "array"}
_TYPES |= {dict: "object", collections.abc.Mapping: "object"}
_CHOICES = re.compile(r"\s*\(choices:\s*(.*?)\)\s*$", re.IGNORECASE)
_SECTION = re.compile(
    r"^\s*(?:(?:Args|Arguments|Returns|Raises):\s*$|:param |Parameters\n\s*-)", re.MULTILINE
)


def tool_schema(function: Callable[..., Any]) -> Schema:
    """The type hints give the types, and the docstring the descriptions. Either may be missing."""
    name, inner = name_of(function), unwrapped(function)
    try:
        signature = inspect.signature(function)
        hints = typing.get_type_hints(inner if inspect.isroutine(inner) else inner.__call__)
        text = inspect.getdoc(inner) or ""
        docstring = docstring_parser.parse(text)
        described = {
            entry.arg_name: " ".join((entry.description or "").split()) for entry in docstring.params
        }
        bound = getattr(function, "keywords", {})  # What functools.partial has fixed is not the model's.
        named = [
            p
            for p in signature.parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound
        ]
        properties = {p.name: _parameter(hints.get(p.name, Any), described.get(p.name)) for p in named}
    except (TypeError, ValueError, NameError) as error:
        raise InputError(f"the tool {name} cannot be described to the model: {error}") from None
    parameters: Schema = {"type": "object", "properties": properties}
    if required := [p.name for p in named if p.default is p.empty]:
        parameters["required"] = required
    schema = {"name": name, "description": _SECTION.split(text)[0].strip(), "parameters": parameters}
    if "return" in hints and (returned := _returned(hints["return"], docstring.returns)) is not None:
        schema["return"] = returned
    return {"type": "function", "function": schema}


def _parameter(hint: Any, description: str | None) -> Schema:
    schema = _of_hint(hint)
    if description is None:
        return schema
    if choices := _CHOICES.search(description):
        schema["enum"] = json.loads(choices[1])
    return schema | {"description": _CHOICES.sub("", description)}


def _returned(hint: Any, returns: docstring_parser.DocstringReturns | None) -> Schema | None:
    try:
        schema = _of_hint(hint)
    except TypeError:  # Any result reaches the model as text.
        return None
    if returns and returns.description:
        schema["description"] = ": ".join(filter(None, (returns.type_name, returns.description)))
    return schema


def _of_hint(hint: Any) -> Schema:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _of_values(arguments)
    if isinstance(hint, enum.EnumType):
        return _of_values(member.value for member in hint.__members__.values())  # type: ignore[var-annotated]
    if origin in (typing.Union, types.UnionType):
        options = [_of_hint(option) for option in arguments if option is not types.NoneType]
        schema: Schema = options[0] if len(options) == 1 else {"anyOf": options}
        if len(options) > 1 and all(option.keys() == {"type"} for option in options):
            schema = {"type": _one_or_list(sorted(option["type"] for option in options))}
        return schema | ({"nullable": True} if types.NoneType in arguments else {})
    if origin not in _TYPES:
        raise TypeError(f"{hint!r} is no JSON type; use str, int, float, bool, list, dict or Literal")
    schema = {"type": _TYPES[origin]}
    if origin is tuple and arguments and ... not in arguments:
        schema["prefixItems"] = [_of_hint(argument) for argument in arguments]
    elif arguments and schema["type"] == "array":
        schema["items"] = _of_hint(arguments[0])
    elif arguments:
        schema["additionalProperties"] = _of_hint(arguments[1])
    return schema


def _of_values(values: Iterable[Any]) -> Schema:
    listed = list(values)
    return {"type": _one_or_list(_of_hint(type(value))["type"] for value in listed), "enum": listed}


def _one_or_list(names: Iterable[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct
