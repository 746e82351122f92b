"""Adds up what the reward functions gave, names the parts, and stops a run whose reward only fails."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from halfbyte._errors import InputError
from halfbyte._rewards.builtin import BUILTINS
from halfbyte._rewards.calling import Failure, Outcome
from halfbyte._rewards.settings import RewardSettings, name_of

_log = logging.getLogger("halfbyte")

# Groups in a row with no reward at all that stop the run: from its start, and once some reward was given.
_PATIENCE_AT_START = 8
_PATIENCE_LATER = 64
# Time-outs that stop a run in which no call has ever returned.
_TIMEOUTS_AT_START = 16


@dataclass
class Grade:
    reward: float = 0.0
    """The weighted sum. NaN if a function failed or timed out."""

    scores: dict[str, float] = field(default_factory=dict)
    """Each function's own value, and the numbers that they logged or returned."""

    notes: dict[str, str] = field(default_factory=dict)
    """The text that they logged or returned."""


class Tally:
    def __init__(self, settings: RewardSettings, own_scores: Sequence[str]) -> None:
        self.graded = 0
        self.failures = 0
        self.timeouts = 0
        self.unanswered = 0
        """Completions in which a built-in reward found no answer. They score 0."""
        self.last_failure = ""
        self.names: list[str] = []
        """Of the functions. Namesakes are numbered."""
        for name in map(name_of, settings.functions):
            numbered = (
                name if n == 1 else f"{name}_{n}" for n in range(1, len(self.names) + len(own_scores) + 2)
            )
            self.names.append(next(n for n in numbered if n not in (*self.names, *own_scores)))

        self._weights = list(settings.weights) or [1.0] * len(self.names)
        self._is_builtin = [isinstance(f, str) and f in BUILTINS for f in settings.functions]
        self._may_be_empty = bool(own_scores)
        self._owners: dict[str, int | None] = dict.fromkeys([*self.names, *own_scores])
        self._failed_in_a_row = 0

    def report(self, function: int, failure: Failure, origin: str) -> None:
        """Shows the first failure in full."""
        name = self.names[function]
        if failure.timed_out:
            message = f"the reward {name} timed out on {origin}: {failure.message}; see reward.timeout"
        else:
            message = f"the reward {name} failed on {origin}:\n{failure.message}"
        if not self.last_failure:
            _log.warning("%s\nFurther failures are only counted.", message)
        self.last_failure = message

    def grade(self, outcomes: Sequence[Mapping[int, Outcome]], origin: str) -> list[Grade]:
        """A group's grades, from each completion's outcome by function."""
        grades = [self._combine(each, origin) for each in outcomes]
        self.graded += len(grades)
        has_failed = all(math.isnan(grade.reward) for grade in grades)
        self._failed_in_a_row = self._failed_in_a_row + 1 if has_failed else 0
        if self._has_succeeded:
            is_hopeless = self._failed_in_a_row >= _PATIENCE_LATER
        else:
            is_hopeless = self._failed_in_a_row >= _PATIENCE_AT_START or self.timeouts >= _TIMEOUTS_AT_START
        if is_hopeless:
            raise self._hopeless()
        return grades

    def close(self) -> None:
        if self.graded and not self._has_succeeded:  # The run was too short to exhaust our patience.
            raise self._hopeless()

    def _combine(self, outcomes: Mapping[int, Outcome], origin: str) -> Grade:
        """The weighted sum is over the functions that apply to the completion."""
        grade, applies, is_unanswered = Grade(), self._may_be_empty, False
        for index, outcome in sorted(outcomes.items()):
            if isinstance(outcome, Failure):
                self.timeouts += outcome.timed_out
                self.failures += not outcome.timed_out
                return Grade(math.nan)
            if outcome.value is not None or self._is_builtin[index]:
                applies, is_unanswered = True, is_unanswered or outcome.value is None
                grade.scores[self.names[index]] = outcome.value or 0.0
                grade.reward += self._weights[index] * (outcome.value or 0.0)
            for name, value in outcome.logged.items():
                if self._owners.setdefault(name, index) != index:
                    name = f"{self.names[index]}/{name}"
                if isinstance(value, str):
                    grade.notes[name] = value
                else:
                    grade.scores[name] = value
        if not applies:
            self.report(0, Failure("it returned None; return a number"), origin)
            self.failures += 1
            return Grade(math.nan)
        self.unanswered += is_unanswered
        return grade

    @property
    def _has_succeeded(self) -> bool:
        return self.graded > self.failures + self.timeouts

    def _hopeless(self) -> InputError:
        return InputError(f"stopping, because the reward keeps failing. Most recently, {self.last_failure}")
