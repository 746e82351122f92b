"""Loads a run's tools and environments, and runs the calls of each rollout."""

import copy
import inspect
import itertools
import logging
import math
import reprlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from halfbyte._data import Row
from halfbyte._data.columns import fold, value_at
from halfbyte._errors import InputError
from halfbyte._rewards.loading import load_named, users_traceback
from halfbyte._rewards.settings import name_of
from halfbyte._text.tool_calls import ToolCall
from halfbyte._tools.schemas import Schema, tool_schema
from halfbyte._tools.settings import Code, ToolSettings
from halfbyte._user_code import CallThread, CallTimeout, EventLoop, HostThread, Runner

_log = logging.getLogger("halfbyte")

_SECONDS_IN_LINE_TO_MENTION = 10.0


class ToolReply(NamedTuple):
    text: str
    is_error: bool


@dataclass
class _Kind:
    """One environment factory, or none, with the tools that its rollouts have."""

    make: Callable[[], Any] | None
    methods: list[str]
    schemas: list[Schema]
    reward_name: str
    """Empty unless it has `get_reward`."""


class Toolbox:
    """As in TRL, an environment is made once and reset often, and plain functions run one at a time.

    Each instance keeps to one thread, which is all that a connection such as SQLite's allows.
    """

    def __init__(
        self, settings: ToolSettings, arguments: Mapping[str, Any], host: HostThread, loop: EventLoop
    ) -> None:
        self.settings, self.loop = settings, loop
        self._threads = [CallThread() for _ in range(settings.threads)]
        self.runners: Sequence[Runner] = self._threads or [host]
        self._next_runner: Iterator[Runner] = itertools.cycle(self.runners)
        self._idle: dict[str | None, list[tuple[Any, Runner]]] = defaultdict(list)
        self._lock = threading.Lock()
        self._said: set[str] = set()
        self._kinds: dict[str | None, _Kind] = {}
        factories: Any = settings.environment_factory
        try:
            self.functions = [_loaded(function, "tool") for function in settings.listed_functions]
            for name, factory in factories.items() if isinstance(factories, Mapping) else [(None, factories)]:
                self._kinds[name] = self._probe(name, factory, arguments)
        except BaseException:
            self.close()
            raise

    @property
    def all_schemas(self) -> list[Schema]:
        """No rollout sees more than these."""
        return list(
            {s["function"]["name"]: s for kind in self._kinds.values() for s in kind.schemas}.values()
        )

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(kind.reward_name for kind in self._kinds.values() if kind.reward_name))

    def kind_of(self, row: Row) -> str | None:
        if None in self._kinds:
            return None
        name = value_at(row.columns, ("environment",))
        known = [kind for kind in self._kinds if kind == name] or [
            k for k in self._kinds if fold(k) == fold(name)
        ]
        if len(known) != 1:
            raise InputError(
                f'{row.origin} has the "environment" {name!r}; with several factories, each row must name '
                f"one of {list(self._kinds)}"
            )
        return known[0]

    def open(self, row: Row) -> "Session":
        name = self.kind_of(row)
        kind = self._kinds[name]
        with self._lock:
            instance, runner = self._idle[name].pop() if self._idle[name] else (None, next(self._next_runner))
        if instance is None and kind.make:
            instance = self.loop.call(runner, kind.make, self.settings.timeout)
        return Session(self, name, kind, instance, runner)

    def put_back(self, name: str | None, instance: Any, runner: Runner) -> None:
        with self._lock:
            self._idle[name].append((instance, runner))

    def say_once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic not in self._said:
                self._said.add(topic)
                _log.warning(message)

    def close(self) -> None:
        for thread in self._threads:
            thread.close()

    def _probe(self, name: str | None, factory: Code, arguments: Mapping[str, Any]) -> _Kind:
        if not factory and name is None:
            return _Kind(None, [], _schemas(self.functions), "")
        make, runner = partial(_loaded(factory, "environment"), **arguments), next(self._next_runner)
        try:
            instance = self.loop.call(runner, make, self.settings.timeout)
        except (Exception, SystemExit) as error:
            raise InputError(f"the environment cannot be made:\n{users_traceback(error)}") from None
        # From the class, since looking at the instance would evaluate its properties.
        members = [member for member, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        if "reset" not in members:
            raise InputError(f"the environment {type(instance).__name__} needs a method reset(self, **row)")
        methods = [m for m in members if m not in ("reset", "get_reward") and not m.startswith("_")]
        schemas = _schemas([*self.functions, *(getattr(instance, method) for method in methods)])
        self.put_back(name, instance, runner)
        return _Kind(make, methods, schemas, type(instance).__name__ if "get_reward" in members else "")


class Session:
    """One rollout's tools."""

    def __init__(
        self, toolbox: Toolbox, name: str | None, kind: _Kind, environment: Any, runner: Runner
    ) -> None:
        self.environment, self.schemas = environment, kind.schemas
        self._toolbox, self._name, self._kind, self._runner = toolbox, name, kind, runner
        tools = [*toolbox.functions, *(getattr(environment, method) for method in kind.methods)]
        self._tools = {name_of(tool): tool for tool in tools}
        self._is_reusable = environment is not None

    def reset(self, row: Row) -> str:
        """What the environment adds to the prompt."""
        if self.environment is None:
            return ""
        columns = {
            key: v for key, v in row.columns.items() if fold(key) != "environment" or self._name is None
        }
        observation = self._call(partial(self.environment.reset, **copy.deepcopy(columns)))
        if not isinstance(text := _text_of_parts(observation or ""), str):
            raise InputError(f"reset returned {reprlib.repr(observation)}; return text or None")
        return text

    def answer(self, calls: Sequence[ToolCall]) -> list[ToolReply]:
        """Plain functions run in order, and async ones side by side."""
        started = [self._attempt(call, partial(self._begin, call)) for call in calls]
        results = [
            s if isinstance(s, ToolReply) else self._attempt(c, s)
            for c, s in zip(calls, started, strict=True)
        ]
        return [r if isinstance(r, ToolReply) else ToolReply(str(_text_of_parts(r)), False) for r in results]

    def own_scores(self) -> dict[str, float]:
        reward = self._call(self.environment.get_reward) if self._kind.reward_name else None
        if reward is None:
            return {}
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise InputError(f"get_reward returned {reprlib.repr(reward)}; return a finite number")
        return {self._kind.reward_name: float(reward)}

    def close(self) -> None:
        """An environment that a late call may still be in is not used again."""
        if self._is_reusable:
            self._is_reusable = False
            self._toolbox.put_back(self._name, self.environment, self._runner)

    def _call(self, function: Callable[[], Any]) -> Any:
        try:
            return self._toolbox.loop.call(self._runner, function, self._toolbox.settings.timeout)
        except BaseException:
            self._is_reusable = False
            raise

    def _begin(self, call: ToolCall) -> Callable[[], Any] | ToolReply:
        if call.error:
            return _error(call.error)
        if call.name not in self._tools:
            return _error(f"Tool {call.name} not found.")
        # The arguments also stand in the chat that rewards read.
        function = partial(self._tools[call.name], **copy.deepcopy(call.arguments))
        toolbox, asked = self._toolbox, time.monotonic()

        def in_its_turn() -> Any:
            if time.monotonic() - asked > _SECONDS_IN_LINE_TO_MENTION:
                advice = "tool calls wait in line; make them async, or raise tools.threads if that is safe"
                toolbox.say_once("line", advice)
            return function()

        is_async = inspect.iscoroutinefunction(function)
        return toolbox.loop.begin(
            self._runner, function if is_async else in_its_turn, toolbox.settings.timeout
        )

    def _attempt(self, call: ToolCall, action: Callable[[], Any]) -> Any:
        """What goes wrong in a tool is the model's to read."""
        try:
            return action()
        except CancelledError:
            raise
        except (Exception, SystemExit) as error:
            cause = users_traceback(error)
            if isinstance(error, CallTimeout):
                self._is_reusable, cause = False, f"{error}; see tools.timeout"
            elif "main thread" in str(error) or "same thread" in str(error):
                cause += "\nSet tools.threads = 0 to run tools on the thread that trains."
            self._toolbox.say_once(
                f"tool {call.name}",
                f"the tool {call.name} failed, as the model is told:\n{cause}\nLater errors are counted.",
            )
            return _error(
                str(error).partition(", because")[0] if isinstance(error, CallTimeout) else str(error)
            )


def _error(message: str) -> ToolReply:
    """In TRL's words."""
    return ToolReply(str({"error": message}), True)


def _text_of_parts(value: Any) -> Any:
    """Joins a list such as [{"type": "text", "text": "..."}]."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(p, Mapping) and p.get("type") == "text" for p in value)
    ):
        return "".join(str(part.get("text", "")) for part in value)
    return value


def _loaded(code: Any, kind: str) -> Callable[..., Any]:
    if not isinstance(code, str) and not callable(code):
        raise InputError(f"the {kind} {reprlib.repr(code)} is no function; give one, or file.py:NAME")
    return load_named(code, kind) if isinstance(code, str) else code


def _schemas(tools: Sequence[Callable[..., Any]]) -> list[Schema]:
    names = [name_of(tool) for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tools are called {repeated[0]}; rename one")
    return [tool_schema(tool) for tool in tools]
