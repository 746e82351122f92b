"""Has msgspec check a section's values against the hints of its dataclass."""

import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Annotated, Any, TypeVar

import msgspec

from halfbyte._errors import InputError

Section = TypeVar("Section")

_KINDS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KINDS |= {
    Mapping: "a table",
    Sequence: "a list",
    Sequence[float]: "a list of numbers",
    Callable: "a function",
}


def build_section(name: str, kind: type[Section], values: Mapping[str, Any]) -> Section:
    hints = typing.get_type_hints(kind, include_extras=True)
    # A sweep's numbers may be NumPy's.
    values = {key: v.item() if getattr(v, "ndim", None) == 0 else v for key, v in values.items()}
    for key, value in values.items():
        if not _fits(value, hints[key]):
            raise InputError(f"{name}.{key} is {reprlib.repr(value)}; it must be {_describe(hints[key])}")
    return kind(**values)


def takes_only_text(kind: type, key: str) -> bool:
    return typing.get_type_hints(kind).get(key) in (str, str | None)


def _fits(value: Any, hint: Any) -> bool:
    """msgspec takes no union with a path or a function in it, so unions and lists are taken apart first."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, one) for one in arguments)
    if hint == Sequence[Any]:  # Rows may come in any collection, such as a Hugging Face dataset.
        return isinstance(value, Iterable | Sized)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(item, *arguments) for item in value)
    try:
        msgspec.convert(float(value) if isinstance(value, float) else value, hint)  # NumPy's is a subclass.
    except msgspec.ValidationError:
        return False
    return True


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(filter(None, map(_describe, arguments))))
    if origin is Annotated:
        return f"{_describe(arguments[0])} from {arguments[1].ge} to {arguments[1].le}"
    return _KINDS.get(hint) or _KINDS.get(origin, "")
