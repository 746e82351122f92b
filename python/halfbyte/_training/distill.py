"""`halfbyte distill`: the student samples, and its loss at each token is its KL to a teacher.

This is on-policy distillation (Agarwal et al., 2023), with the reverse KL over the whole vocabulary.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._data import TokenizedDataset
from halfbyte._errors import InputError
from halfbyte._hub import base_of, resolve_model, resolve_model_or_adapter
from halfbyte._model import ModelFiles
from halfbyte._rewards import Grade
from halfbyte._text import Tokenizer, read_json_object, text_config
from halfbyte._training.evaluation import sample_all
from halfbyte._training.exchange import Exchange, Group, curriculum_of
from halfbyte._training.inputs import Inputs, check_prompts
from halfbyte._training.method import Figures
from halfbyte._training.supervised import Supervised

_OF_SAMPLING = (
    "length_mean length_max truncated_fraction tokens_sampled seconds_sampling preemptions "
    "staleness_mean staleness_max tokens_checked logprob_diff_max"
)


def find_teacher(config: Config) -> tuple[Path, str]:
    """Its folder, and an adapter's that is merged into it, if any."""
    name = config.model.teacher
    revision = config.model.revision if name == config.model.path else ""
    if _core.is_adapter(folder := resolve_model_or_adapter(name, revision)):
        return resolve_model(base_of(folder)), str(folder)
    return resolve_model(name, revision=revision), ""


class Distillation(Supervised):
    def __init__(self, config: Config, inputs: Inputs, stack: ExitStack) -> None:
        self._config, (files, self._data, self._held_out) = config, inputs
        self._judge, self._student = _NoJudge(files), files.folder
        for prompts in filter(None, (self._data, self._held_out)):
            check_prompts(prompts, inputs.files)
        self.prompts = inputs.data.token_ids
        self.longest_prompt = max(map(len, self._data.token_ids))
        self._teacher, self._teachers_adapter = find_teacher(config)
        self._check_tokenizer(files)
        self._check_context(files)
        self._exchange: Exchange | None = None

    @classmethod
    def load_inputs(cls, config: Config) -> Inputs:
        cls.refuse_unused(config, {})
        if not config.model.teacher:
            raise InputError(
                "no teacher was given; pass --teacher with a larger model, or the student itself"
            )
        return super().load_inputs(config)

    def engine_config(self, config: Config) -> Config:
        """The plan gets what the teacher leaves."""
        capacity = _core.Capacity.free(config.settings)
        try:
            needed = _core.Supervision.teacher_bytes(
                self._teacher, config.settings, capacity, self.longest_prompt
            )
        except InputError as error:
            raise InputError(f"the teacher, {config.model.teacher}, runs unquantized, and {error}") from None
        free = capacity.device_bytes / 2**30
        left = min(config.native["engine"]["device_memory_gib"] or free, free) - needed / 2**30
        if left <= 0:
            raise InputError(
                f"the teacher takes {needed / 2**30:.1f} GiB, which leaves the student none; choose a "
                "smaller one, or raise engine.device_memory_gib"
            )
        config = config.with_native("engine", device_memory_gib=left)
        try:
            _core.plan(self._student, config.settings, True, capacity, self.longest_prompt)
        except InputError as error:
            raise InputError(f"beside the teacher's {needed / 2**30:.1f} GiB, {error}") from None
        return config

    def start(self, engine: AnyEngine) -> _core.Loop:
        self._engine = self._supervise(engine, self._teacher, self._teachers_adapter)
        self._loop = _core.Loop(self._supervision, curriculum_of(self._data))
        return self._loop

    def step(self) -> _core.Events:
        group_size = self._config.native["rl"]["group"]
        self._exchange = self._exchange or Exchange(self._loop, self._data, self._judge, group_size)
        return self._exchange.step()

    def take_step(self, update: Mapping[str, float], trained: list[int]) -> tuple[Figures, Sequence[Group]]:
        assert self._exchange
        return self._row(update, *_OF_SAMPLING.split()), self._exchange.take_trained(trained)[0]

    def record(self, group: Group) -> Figures:
        return {key: value for key, value in group.record().items() if key != "rewards"}

    def progress_line(self, row: Mapping[str, Any]) -> str:
        return (
            f"KL {row['loss']:.4f}  grad {row['grad_norm']:.2f}  length {row['length_mean']:.0f}  "
            f"{row['tokens_per_second']:,.0f} tok/s"
        )

    def evaluate(self, step: int, saved: Path, should_stop: Callable[[], bool]) -> Figures | None:
        assert self._held_out
        started = time.monotonic()
        groups = sample_all(self._engine, self._held_out, self._judge, self._config, should_stop, step)
        if groups is None:
            return None
        rows = (
            (
                self.record(group),
                [
                    (group.prompt + s.tokens, [(len(group.prompt), len(group.prompt) + len(s.tokens))])
                    for s in group.samples
                ],
            )
            for group in groups
        )
        return self._measure(rows, len(groups), saved, should_stop, started)

    def evaluation_line(self, result: Mapping[str, Any]) -> str:
        return f"KL to the teacher {result['loss']:.4f}, over {result['tokens']:,} tokens"

    def _check_tokenizer(self, student: ModelFiles) -> None:
        """The teacher may have further tokens, as a later model of a family often has."""
        model, teacher = self._config.model, Tokenizer.load(self._teacher)
        if student.tokenizer and teacher:
            ours, theirs = student.tokenizer.vocabulary(), teacher.vocabulary()
            token = min((t for t in ours if theirs.get(t) != ours[t]), key=ours.__getitem__, default=None)
            if token is None:
                return
            found = f"is {theirs[token]}" if token in theirs else "is missing"
            difference = f"the student's token {ours[token]}, {token!r}, {found} in the teacher's"
        elif student.tokenizer or teacher:
            difference = f"the {'student' if teacher else 'teacher'} has no tokenizer.json"
        else:
            sizes = [
                text_config(read_json_object(f / "config.json")).get("vocab_size")
                for f in (student.folder, self._teacher)
            ]
            if sizes[0] == sizes[1]:
                return
            difference = f"their vocabularies have {sizes[1]} and {sizes[0]} tokens"
        raise InputError(
            f"the teacher, {model.teacher}, has another tokenizer than the student, {model.path}: "
            f"{difference}. Choose one of the student's family, or have it write data for `halfbyte sft`"
        )

    def _check_context(self, student: ModelFiles) -> None:
        limits = self._config.native["sampling"]["max_tokens"], self._config.eval.max_tokens or 0
        prompts = [
            tokens for data in (self._data, self._held_out) if data for tokens in map(len, data.token_ids)
        ]
        longest = min(max(prompts) + max(limits), _core.max_positions(student.folder))
        if longest > (context := _core.max_positions(self._teacher)):
            raise InputError(
                f"a rollout may reach {longest:,} tokens, beyond the teacher's context of {context:,}; "
                "lower --max-tokens or data.max_prompt_tokens"
            )


class _NoJudge:
    """A rollout is done once it is sampled."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    @property
    def reward_names(self) -> list[str]:
        return []

    def prepare(self, data: TokenizedDataset, group_size: int) -> TokenizedDataset:
        return data

    def start(self, group: Group) -> None:
        group.loop.begin_all(group.ticket, group.prompt)

    def take_turn(self, group: Group, turn: _core.Turn) -> None:
        sample = group.samples[turn.sample]
        sample.add(self._files.decode_reply(turn.tokens), turn.tokens, is_drawn=True)
        sample.truncated = turn.truncated
        group.finish(turn.sample, Grade())

    def abandon(self, group: Group) -> None:
        pass

    def poll(self, timeout: float) -> None:
        pass

    def take_metrics(self) -> dict[str, float]:
        return {}
