"""Judges rollouts with reward functions, which run while sampling goes on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._data import TokenizedDataset
from halfbyte._model import ModelFiles
from halfbyte._rewards import Batch, Completion, RewardPool, RunState
from halfbyte._text.replies import ReplyReader
from halfbyte._training.exchange import Group


class Grading:
    """Tells the reward functions of a group and of the run."""

    def __init__(self, pool: RewardPool, config: Config, files: ModelFiles) -> None:
        self.pool, self._tokenizer = pool, files.tokenizer
        self._state = RunState(
            steps=config.native["rl"]["steps"],
            max_tokens=config.native["sampling"]["max_tokens"],
            model=str(files.folder),
            system_prompt=config.data.system_prompt or "",
        )
        self._reported = self._counts()

    def submit(self, key: object, group: Group, completions: Sequence[Completion]) -> None:
        text = self._tokenizer.decode(group.prompt, skip_special=False) if self._tokenizer else ""
        state = replace(
            self._state, steps_taken=group.steps_taken, epoch=group.epoch, group_size=len(group.samples)
        )
        self.pool.submit(key, Batch(group.row, completions, group.prompt, text, group.ticket, state=state))

    def take_metrics(self) -> dict[str, float]:
        before, self._reported = self._reported, self._counts()
        graded, unanswered, timeouts = (now - then for now, then in zip(self._reported, before, strict=True))
        return {
            "unanswered_fraction": unanswered / graded if graded else math.nan,
            "rewards_timed_out": timeouts,
        }

    def _counts(self) -> tuple[int, int, int]:
        tally = self.pool.tally
        return tally.graded, tally.unanswered, tally.timeouts


class RewardJudge:
    """For rollouts of one turn."""

    def __init__(self, pool: RewardPool, config: Config, files: ModelFiles) -> None:
        self._pool = pool
        self._grading = Grading(pool, config, files)
        self._reader = ReplyReader(files.tokenizer)

    @property
    def reward_names(self) -> list[str]:
        return self._pool.tally.names

    def prepare(self, data: TokenizedDataset, group_size: int) -> TokenizedDataset:
        self._pool.check(data.rows)
        return data

    def start(self, group: Group) -> None:
        group.loop.begin_all(group.ticket, group.prompt)

    def take_turn(self, group: Group, turn: _core.Turn) -> None:
        sample, tokens = group.samples[turn.sample], turn.tokens
        sample.add(self._reader.decode(tokens), tokens, is_drawn=True)
        sample.truncated = turn.truncated
        if all(sample.turns for sample in group.samples):
            opened = self._reader.open_reasoning(group.prompt)
            completions = [
                Completion(self._reader.response(s.tokens, opened, s.text), s.tokens, s.truncated)
                for s in group.samples
            ]
            self._grading.submit(group, group, completions)

    def abandon(self, group: Group) -> None:
        """The loop ignores rewards that come too late."""

    def poll(self, timeout: float) -> None:
        for group, grades in self._pool.poll(timeout):
            for sample, grade in enumerate(grades):
                group.finish(sample, grade)

    def take_metrics(self) -> dict[str, float]:
        return self._grading.take_metrics()
