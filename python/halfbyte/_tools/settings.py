"""The [tools] section of a run. docs/settings.md describes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

Code = str | Callable[..., Any]
"""A function or a class, or "file.py:name"."""


@dataclass(frozen=True)
class ToolSettings:
    functions: Code | Sequence[Code] = ()
    environment_factory: Code | Mapping[str, Any] = ""
    max_turns: Annotated[int, Meta(ge=0, le=2**30)] = 0
    max_reply_tokens: Annotated[int, Meta(ge=0, le=2**30)] = 0
    timeout: Annotated[float, Meta(ge=0.001, le=86400)] = 300.0
    threads: Annotated[int, Meta(ge=0, le=4096)] = 1

    @property
    def listed_functions(self) -> list[Code]:
        is_one = isinstance(self.functions, str) or not isinstance(self.functions, Sequence)
        return [self.functions] if is_one else list(self.functions)  # type: ignore[list-item, arg-type]

    @property
    def are_used(self) -> bool:
        return bool(self.functions or self.environment_factory)
