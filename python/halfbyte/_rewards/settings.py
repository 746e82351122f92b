"""The [reward] section of a run."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfbyte._errors import InputError
from halfbyte._rewards.signature import unwrapped

Reward = str | Callable[..., Any]


@dataclass(frozen=True)
class RewardSettings:
    """Which functions grade a completion, and how they are run."""

    function: Reward | Sequence[Reward] = "math"
    """A built-in name, "file.py:function", "package.module:function" or a callable; or a list of those."""

    weights: Sequence[float] = ()
    """One for each function. The reward is the weighted sum; by default every weight is 1."""

    args: Mapping[str, Any] = field(default_factory=dict)
    """Further keyword arguments, given to each function that takes them."""

    timeout: float = 30.0
    """Seconds that one call may take."""

    workers: int = 0
    """Worker processes. 0 means half of the cores, and at most 8."""

    concurrency: int = 256
    """The most calls of async functions that run at once, over all workers."""

    def __post_init__(self) -> None:
        count = len(self.functions)
        for function in self.functions:
            if not isinstance(function, str) and not callable(function):
                raise InputError(f"reward.function holds {function!r}; give a name or a function")
        if len(self.weights) not in (0, count) or not all(map(math.isfinite, self.weights)):
            raise InputError(
                f"reward.weights is {list(self.weights)}; give one finite number for each function ({count})"
            )
        if not 0 < self.timeout <= 86400:
            raise InputError(f"reward.timeout is {self.timeout}; give seconds above 0, and at most 86400")
        if not 0 <= self.workers <= 1024:
            raise InputError(f"reward.workers is {self.workers}; give 1 to 1024, or 0 to choose by the cores")
        if not 1 <= self.concurrency <= 65536:
            raise InputError(f"reward.concurrency is {self.concurrency}; give 1 to 65536")

    @property
    def functions(self) -> list[Reward]:
        if isinstance(self.function, Sequence) and not isinstance(self.function, str):
            return list(self.function)
        return [self.function]

    @property
    def worker_count(self) -> int:
        return self.workers or min(8, max(1, len(os.sched_getaffinity(0)) // 2))


def name_of(reward: Reward) -> str:
    """What follows "reward/" in the metrics."""
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    function = unwrapped(reward)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
