"""`halfbyte sft`: the loss is the negative log-prob of the assistant's turns in the data."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._config.config import is_given
from halfbyte._data import DataSettings, load_dataset
from halfbyte._data.demonstrations import Demonstrations, tokenize_demonstrations
from halfbyte._data.tokenized import shared_prompts
from halfbyte._model import ModelFiles
from halfbyte._text.turns import unlisted_end
from halfbyte._training.exchange import Group
from halfbyte._training.inputs import Inputs, check_held_out, check_token_id
from halfbyte._training.method import Figures
from halfbyte._training.supervised import Supervised

_log = logging.getLogger("halfbyte")


class Sft(Supervised):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Supervised.defaults,
        "run.epochs": 1,
        "sampling.max_tokens": 8192,
    }

    def __init__(self, config: Config, inputs: Inputs, stack: ExitStack) -> None:
        assert isinstance(inputs.data, Demonstrations) and isinstance(inputs.held_out, Demonstrations | None)
        self._config, self._data, self._held_out = config, inputs.data, inputs.held_out
        self._all = [self._data, *filter(None, [self._held_out])]
        vocabulary = _core.vocabulary(inputs.files.folder)
        for data in self._all:
            for row, sequences in zip(data.rows, data.sequences, strict=True):
                check_token_id(max(max(tokens) for tokens, _ in sequences), vocabulary, row.origin)
        self.prompts = inputs.data.token_ids
        self.longest_prompt = max(
            len(tokens) for data in self._all for row in data.sequences for tokens, _ in row
        )
        self.notes = {"rows_too_long": self._data.too_long}
        self._prompts: int = config.native["rl"]["prompts"]
        self._steps_in_epoch = math.ceil(len(self._data.rows) / self._prompts)
        self._read: dict[int, int] = {}
        """The tokens of each ticket that awaits its step."""

    @classmethod
    def load_inputs(cls, config: Config) -> Inputs:
        rl = config.native["rl"]
        unused = {"rl.group": rl["group"] != 1, "rl.max_staleness": rl["max_staleness"]}
        if config.native["algorithm"]["updates_per_batch"] != 1:  # Some might be left with no row.
            unused["algorithm.updates_per_batch (lower --prompts for more updates)"] = True
        cls.refuse_unused(config, {"model.teacher": config.model.teacher, **unused})
        check_held_out(config)
        files = ModelFiles.find(config)
        data = _load(config, config.data, files, 0)
        if not is_given(config.eval.source):
            _log.info("for a held-out loss, set eval.source")
            return Inputs(_with_taught_end(files, config.data), data, None)
        held_out = _load(config, config.eval_data(), files, config.eval.limit)
        for warning in shared_prompts(data, held_out):
            _log.warning(warning)
        return Inputs(_with_taught_end(files, config.data), data, held_out)

    @classmethod
    def steps_in(cls, epochs: float, rows: int, prompts: int) -> int:
        return super().steps_in(epochs, math.ceil(rows / prompts), 1)

    def engine_config(self, config: Config) -> Config:
        """Nothing is sampled, and the longest row counts as a prompt."""
        return config.with_native("sampling", max_tokens=1).with_native(
            "engine", kv_tokens=self.longest_prompt + 1
        )

    def start(self, engine: AnyEngine) -> _core.Loop:
        self._supervise(engine)
        # Empty places fill up the rows to whole steps, so that an epoch has each row exactly once.
        curriculum = _core.Curriculum(self._steps_in_epoch * self._prompts, self.longest_prompt)
        self._loop = _core.Loop(self._supervision, curriculum)
        return self._loop

    def step(self) -> _core.Events:
        events = self._loop.step()
        for wanted in events.wanted:
            sequences = self._data.of_row(wanted.prompt) if wanted.prompt < len(self._data.rows) else []
            self._loop.demonstrate(wanted.ticket, sequences)
            self._read[wanted.ticket] = sum(len(tokens) for tokens, _ in sequences)
        return events

    def take_step(self, update: Mapping[str, float], trained: list[int]) -> tuple[Figures, Sequence[Group]]:
        row, read = self._row(update), sum(map(self._read.pop, trained))
        epoch = row["step"] / self._steps_in_epoch
        return row | {"epoch": epoch, "tokens_read": read, "tokens_per_second": read / row["seconds"]}, []

    def progress_line(self, row: Mapping[str, Any]) -> str:
        return (
            f"loss {row['loss']:.3f}  grad {row['grad_norm']:.2f}  epoch {row['epoch']:.2f}  "
            f"{row['tokens_per_second']:,.0f} tok/s"
        )

    def evaluate(self, step: int, saved: Path, should_stop: Callable[[], bool]) -> Figures | None:
        data = self._held_out
        assert data
        rows = (({"index": at, "origin": row.origin}, data.of_row(at)) for at, row in enumerate(data.rows))
        return self._measure(rows, len(data.rows), saved, should_stop, time.monotonic())

    def evaluation_line(self, result: Mapping[str, Any]) -> str:
        return f"loss {result['loss']:.4f}, over {result['tokens']:,} tokens"


def _with_taught_end(files: ModelFiles, settings: DataSettings) -> ModelFiles:
    """A model that learns to end its turns with another token would never be stopped."""
    tokenizer = files.tokenizer if settings.use_chat_template else None
    if tokenizer is None or (end := unlisted_end(tokenizer, settings.template_args)) is None:
        return files
    _log.info(f"the template ends a reply with {tokenizer.special_tokens[end]}, so what is saved stops there")
    return replace(files, tokenizer=tokenizer.also_ending_at(end))


def _load(config: Config, settings: DataSettings, files: ModelFiles, limit: int) -> Demonstrations:
    dataset = load_dataset(settings, with_completions=True)
    for note in dataset.notes:
        _log.info(note)
    data = tokenize_demonstrations(
        replace(dataset, rows=dataset.rows[: limit or None]),
        files.tokenizer,
        settings,
        config.native["sampling"]["max_tokens"],
        _core.max_positions(files.folder),
    )
    for note in data.notes:
        _log.warning(note)
    return data
