"""What a run shows its callbacks after each step, and what they may ask of it."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte._errors import InputError
from halfbyte._training.exchange import Group
from halfbyte._training.folder import RunFolder


@dataclass(frozen=True)
class Rollout:
    group: int
    """Its prompt's place in the step."""

    row: Mapping[str, Any]
    """The data's columns."""

    prompt: Any
    prompt_tokens: list[int]
    text: str
    tokens: list[int]
    """All that follow the prompt."""

    loss_mask: list[int]
    """1 for each token that the model drew, and 0 for one of a tool or an environment."""

    reward: float
    """NaN if it failed."""

    truncated: bool


class Step:
    """One completed step. `save` and `stop` take effect once every callback has seen it."""

    def __init__(self, metrics: Mapping[str, Any], groups: Sequence[Group], folder: RunFolder) -> None:
        self.number: int = metrics["step"]
        self.metrics = dict(metrics)
        self.out: Path = folder.path
        self._groups, self._folder, self._own = groups, folder, frozenset(metrics)
        self._logged: dict[str, float] = {}
        self._saves = self._stops = False

    @cached_property
    def rollouts(self) -> list[Rollout]:
        """Those that the step trained on, group by group."""
        return [
            Rollout(
                place,
                _copied(group.row.columns),
                _copied(group.row.prompt),
                list(group.prompt),
                sample.text,
                list(sample.tokens),
                list(sample.loss_mask),
                sample.reward,
                sample.truncated,
            )
            for place, group in enumerate(self._groups)
            for sample in group.samples
        ]

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """The rows of eval.jsonl so far. This step's own comes after its callbacks."""
        return list(self._folder.evaluations.rows())

    def log(self, figures: Mapping[str, float] = {}, /, **more: float) -> None:
        """Adds figures to this step's row of metrics.jsonl, and to the trackers."""
        for name, given in {**figures, **more}.items():
            value = given.item() if getattr(given, "ndim", None) == 0 else given  # type: ignore[attr-defined]
            if not isinstance(name, str) or name in self._own or name == "format_version":
                raise InputError(f"a callback cannot log {name!r}: choose a name that the run does not use")
            if not isinstance(value, numbers.Real):
                raise InputError(f'a callback logged {value!r:.80} as "{name}"; it must be a number')
            self.metrics[name] = self._logged[name] = (
                int(value) if isinstance(value, numbers.Integral) else float(value)
            )

    def save(self) -> None:
        """Asks for a checkpoint of this step."""
        self._saves = True

    def stop(self) -> None:
        """Makes this step the run's last, with its evaluation, checkpoint and model."""
        self._stops = True


def _copied(value: Any) -> Any:
    """So that a callback which appends a reply to a chat does not change the data."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


Callback = Callable[[Step], object]


def checked_callbacks(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    listed: list[Any] = (
        list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
    )
    for callback in listed:
        try:
            inspect.signature(callback).bind(None)
        except TypeError:
            raise InputError(
                f"a callback is a function of one argument, the step; {callback!r:.80} is not"
            ) from None
        except ValueError:  # Some built-in functions do not tell.
            continue
        deferred = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
        if any(is_so(function) for is_so in deferred for function in (callback, type(callback).__call__)):
            raise InputError(f"{callback!r:.80} is async or a generator; a callback must be a plain function")
    return listed


def call_back(callbacks: Sequence[Callback], step: Step, row: dict[str, Any]) -> tuple[bool, bool]:
    """Adds what they log to `row`, though one raises. Returns whether to save, and whether to stop."""
    try:
        for callback in callbacks:
            callback(step)
    finally:
        row.update(step._logged)
    return step._saves, step._stops
