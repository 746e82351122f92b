"""`halfbyte train`: the model samples, and rewards or an environment judge."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._training.evaluation import estimates_in, evaluate
from halfbyte._training.exchange import Exchange, Group, curriculum_of
from halfbyte._training.inputs import Inputs, check_prompts, open_judge
from halfbyte._training.method import Figures, Method
from halfbyte._training.summary import metrics_row, progress_line


class Reinforcement(Method):
    def __init__(self, config: Config, inputs: Inputs, stack: ExitStack) -> None:
        if config.model.teacher:
            raise InputError("model.teacher is set, but only `halfbyte distill` has a teacher")
        self._config, self._group_size = config, config.native["rl"]["group"]
        self._judge = judge = stack.enter_context(open_judge(config, inputs.files))
        self._data = judge.prepare(inputs.data, self._group_size)
        self._held_out = inputs.held_out and judge.prepare(inputs.held_out, config.eval.samples)
        for prompts in filter(None, (self._data, self._held_out)):
            check_prompts(prompts, inputs.files)
        self.prompts = self._data.token_ids
        self.longest_prompt = max(map(len, self.prompts))

    def start(self, engine: AnyEngine) -> _core.Loop:
        self._engine, self._loop = engine, engine.start_loop(curriculum_of(self._data))
        return self._loop

    @cached_property
    def _exchange(self) -> Exchange:
        """Made at the first step, since the loop may resume before that."""
        return Exchange(self._loop, self._data, self._judge, self._group_size, self._loop.steps_taken)

    def step(self) -> _core.Events:
        return self._exchange.step()

    def take_step(self, update: Mapping[str, float], trained: list[int]) -> tuple[Figures, Sequence[Group]]:
        groups, figures = self._exchange.take_trained(trained)
        return metrics_row({**update, **figures}), groups

    def progress_line(self, row: Mapping[str, Any]) -> str:
        return progress_line(row)

    def evaluate(self, step: int, saved: Path, should_stop: Callable[[], bool]) -> Figures | None:
        assert self._held_out
        return evaluate(self._engine, self._held_out, self._judge, self._config, saved, should_stop, step)

    def evaluation_line(self, result: Mapping[str, Any]) -> str:
        return ", ".join(map(" ".join, estimates_in(result).items()))
