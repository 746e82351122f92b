"""Carries prompts, turns and rewards between one of the engine's loops and whatever judges its rollouts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from halfbyte import _core
from halfbyte._data import Row, TokenizedDataset

# How long to wait for an answer when the engine has nothing else to do, before looking at signals again.
_IDLE_SECONDS = 0.05


@dataclass
class Sample:
    """One rollout, as people read it."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """Those that the model drew."""

    truncated: bool = False
    reward: float = math.nan


@dataclass
class Group:
    """The rollouts of one prompt."""

    loop: _core.EpisodeLoop
    ticket: int
    index: int
    row: Row
    prompt: list[int]
    samples: list[Sample]

    def finish(self, sample: int, reward: float) -> None:
        self.samples[sample].reward = reward
        self.loop.finish(self.ticket, sample, reward)

    def record(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "origin": self.row.origin,
            "prompt": self.row.prompt,
            "ground_truth": self.row.label,
            "completions": [sample.text or sample.tokens for sample in self.samples],
            "rewards": [sample.reward for sample in self.samples],
            "lengths": [len(sample.tokens) for sample in self.samples],
            "truncated": [sample.truncated for sample in self.samples],
        }


class Judge(Protocol):
    """Begins rollouts, and sees each through to `Group.finish`. No method but `poll` may block."""

    def check(self, rows: Iterable[Row], group_size: int) -> None:
        """Refuses, before any sampling, what it could not judge."""

    def start(self, group: Group) -> None: ...

    def take_turn(self, group: Group, turn: _core.Turn) -> None: ...

    def abandon(self, group: Group) -> None:
        """The loop has no more use for the group."""

    def poll(self, timeout: float) -> None:
        """Passes on the answers that are ready, after waiting up to `timeout` seconds for the first."""

    def take_metrics(self) -> dict[str, float]:
        """Its figures since the last call."""


def curriculum_of(data: TokenizedDataset) -> _core.Curriculum:
    return _core.Curriculum(len(data.rows), max(map(len, data.token_ids)))


class Exchange:
    def __init__(
        self, loop: _core.EpisodeLoop, data: TokenizedDataset, judge: Judge, group_size: int
    ) -> None:
        self.groups: dict[int, Group] = {}
        """By ticket. Those that were trained stay until the caller takes them."""

        self._loop, self._data, self._judge, self._group_size = loop, data, judge, group_size

    def step(self) -> _core.Events:
        events = self._loop.step()
        for ticket in events.discarded:
            self._judge.abandon(self.groups.pop(ticket))
        for wanted in events.wanted:
            row, prompt = self._data.rows[wanted.prompt], self._data.token_ids[wanted.prompt]
            samples = [Sample() for _ in range(self._group_size)]
            self.groups[wanted.ticket] = Group(self._loop, wanted.ticket, wanted.prompt, row, prompt, samples)
            self._judge.start(self.groups[wanted.ticket])
        for turn in events.turns:
            self._judge.take_turn(self.groups[turn.ticket], turn)
        if events.update is None:  # The caller must get to record an update, though the judge has failed.
            self._judge.poll(_IDLE_SECONDS if events.idle else 0.0)
        return events
