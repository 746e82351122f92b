"""Carries prompts, turns and rewards between one of the engine's loops and whatever judges its rollouts."""

import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from halfbyte import _core
from halfbyte._data import Row, TokenizedDataset
from halfbyte._rewards import Grade

_log = logging.getLogger("halfbyte")

_HIGH_FAILURE_SHARE = 0.1
# How long to wait for an answer when the engine has nothing else to do, before looking at signals again.
_IDLE_SECONDS = 0.05


@dataclass
class Sample:
    """One rollout, as people and rewards read it."""

    opening: str = ""
    """What an environment showed in place of the row's prompt, or added to it."""

    text: str = ""
    """Of all that follows the prompt."""

    tokens: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """1 for each token that the model drew, and 0 for one of a tool or an environment."""

    truncated: bool = False
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    grade: Grade | None = None

    def add(self, text: str, tokens: list[int], *, is_drawn: bool) -> None:
        self.text += text
        self.tokens += tokens
        self.loss_mask += [int(is_drawn)] * len(tokens)
        self.turns += is_drawn

    @property
    def length(self) -> int:
        return sum(self.loss_mask)

    @property
    def reward(self) -> float:
        return self.grade.reward if self.grade else math.nan

    def score(self, name: str) -> float:
        return self.grade.scores.get(name, math.nan) if self.grade else math.nan


@dataclass
class Group:
    """The rollouts of one prompt."""

    loop: _core.EpisodeLoop
    ticket: int
    index: int
    row: Row
    prompt: list[int]
    samples: list[Sample]
    steps_taken: int
    """When it began."""

    epoch: float

    def finish(self, sample: int, grade: Grade) -> None:
        self.samples[sample].grade = grade
        self.loop.finish(self.ticket, sample, grade.reward)

    def record(self) -> dict[str, Any]:
        samples = self.samples
        record = {
            "index": self.index,
            "origin": self.row.origin,
            "prompt": self.row.prompt,
            "ground_truth": self.row.label,
            "completions": [
                s.opening + s.text or [*itertools.compress(s.tokens, s.loss_mask)] for s in samples
            ],
            "rewards": [sample.reward for sample in samples],
            "lengths": [sample.length for sample in samples],
            "truncated": [sample.truncated for sample in samples],
        }
        for name in ("turns", "tool_calls", "tool_errors"):
            if any(sample.turns > 1 or sample.tool_calls for sample in samples):
                record[name] = [getattr(sample, name) for sample in samples]
        logged = [s.grade.scores | s.grade.notes if s.grade else {} for s in samples]
        for name in dict.fromkeys(itertools.chain(*logged)):
            record[f"reward/{name}"] = [values.get(name) for values in logged]
        return record


class Judge(Protocol):
    """Begins rollouts, and sees each through to `Group.finish`. No method but `poll` may block."""

    @property
    def reward_names(self) -> list[str]:
        """The rewards that add up to a rollout's."""

    def prepare(self, data: TokenizedDataset, group_size: int) -> TokenizedDataset:
        """Refuses, before any sampling, what it could not judge. Adds the tools to the prompts."""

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
        self,
        loop: _core.EpisodeLoop,
        data: TokenizedDataset,
        judge: Judge,
        group_size: int,
        steps_taken: int = 0,
    ) -> None:
        self.groups: dict[int, Group] = {}
        """By ticket. Those that were trained stay until the caller takes them."""

        self._loop, self._data, self._judge, self._group_size = loop, data, judge, group_size
        self._steps_taken = steps_taken
        self._discarded_rewards: list[float] = []
        self._steps_with_many_failures = 0
        self._has_warned_of_masking = False

    def step(self) -> _core.Events:
        events = self._loop.step()
        if (update := events.update) is not None:
            self._steps_taken += 1
            if not update["tokens"] and not math.isnan(update["reward"]) and not self._has_warned_of_masking:
                self._has_warned_of_masking = True
                _log.warning(
                    f"step {self._steps_taken}: all responses were truncated, so algorithm.mask_truncated "
                    "left no token to learn from; raise --max-tokens"
                )
        for ticket in events.discarded:
            group = self.groups.pop(ticket)
            self._discarded_rewards += [sample.reward for sample in group.samples if sample.grade]
            self._judge.abandon(group)
        for wanted in events.wanted:
            self.groups[wanted.ticket] = Group(
                self._loop,
                wanted.ticket,
                wanted.prompt,
                self._data.rows[wanted.prompt],
                self._data.token_ids[wanted.prompt],
                [Sample() for _ in range(self._group_size)],
                self._steps_taken,
                epoch=wanted.ticket / len(self._data.rows),
            )
            self._judge.start(self.groups[wanted.ticket])
        for turn in events.turns:
            self._judge.take_turn(self.groups[turn.ticket], turn)
        if events.update is None:  # The caller must get to record an update, though the judge has failed.
            self._judge.poll(_IDLE_SECONDS if events.idle else 0.0)
        return events

    def take_trained(self, tickets: Iterable[int]) -> tuple[list[Group], dict[str, float]]:
        """A step's groups and their figures. Failures count in discarded groups too: they make one dead."""
        groups = [self.groups.pop(ticket) for ticket in tickets]
        samples = [sample for group in groups for sample in group.samples]
        rewards, self._discarded_rewards = [s.reward for s in samples] + self._discarded_rewards, []
        failed = sum(map(math.isnan, rewards))
        if failed >= _HIGH_FAILURE_SHARE * len(rewards):
            self._steps_with_many_failures += 1
            if self._steps_with_many_failures.bit_count() == 1:  # Ever more rarely.
                warn_of_failures(f"in step {self._steps_taken}", failed / len(rewards))
        figures = {"rewards_failed": float(failed), "rewards_failed_fraction": failed / len(rewards)}
        return groups, figures | mean_scores(samples) | self._judge.take_metrics()


def warn_of_failures(
    when: str, share: float, effect: str = "are left out of the reward and the loss"
) -> None:
    if share >= _HIGH_FAILURE_SHARE:
        _log.warning(f"{share:.0%} of the rewards failed {when}, and {effect}")


def mean_scores(samples: Iterable[Sample]) -> dict[str, float]:
    """Each over the rollouts that have it."""
    values = defaultdict(list)
    for sample in samples:
        for name, value in sample.grade.scores.items() if sample.grade else ():
            values[f"reward/{name}"].append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}
