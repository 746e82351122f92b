"""What differs among the ways of training. The driver does the rest, the same for all of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._training.exchange import Group
from halfbyte._training.inputs import Inputs, load_inputs

Figures = dict[str, Any]


class Method(ABC):
    """One attempt at a run. It is made before the weights load, and refuses what it can by then."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings that go beneath the user's."""

    adapter_lr: ClassVar[float | None] = None
    """The learning rate of an adapter, where the engine's default does not suit."""

    longest_prompt: int

    prompts: Sequence[Sequence[int]]
    """Of the training data, to calibrate on."""

    notes: Mapping[str, Any] = {}
    """For the summary."""

    @abstractmethod
    def __init__(self, config: Config, inputs: Inputs, stack: ExitStack) -> None: ...

    @classmethod
    def warnings(cls, config: Config) -> list[str]:
        return config.settings.training_warnings()

    @classmethod
    def load_inputs(cls, config: Config) -> Inputs:
        return load_inputs(config)

    @classmethod
    def steps_in(cls, epochs: float, rows: int, prompts: int) -> int:
        return math.ceil(round(epochs * rows / prompts, 9))

    def engine_config(self, config: Config) -> Config:
        """What the memory is planned for."""
        return config

    @abstractmethod
    def start(self, engine: AnyEngine) -> _core.Loop: ...

    @abstractmethod
    def step(self) -> _core.Events:
        """Steps the loop, and answers it."""

    @abstractmethod
    def take_step(self, update: Mapping[str, float], trained: list[int]) -> tuple[Figures, Sequence[Group]]:
        """A completed step's row of metrics, and the rollouts that it sampled."""

    def record(self, group: Group) -> Figures:
        """For samples.jsonl."""
        return group.record()

    @abstractmethod
    def progress_line(self, row: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def evaluate(self, step: int, saved: Path, should_stop: Callable[[], bool]) -> Figures | None:
        """Writes each held-out row's result to `saved`. Returns None if it was stopped."""

    @abstractmethod
    def evaluation_line(self, result: Mapping[str, Any]) -> str: ...
