"""Compares two LaTeX expressions with math-verify, in processes of its own.

SymPy can take for ever over an answer like 9^{9^{9^9}}. math-verify's own time limit is a signal handler,
which works only on the main thread and waits for the arithmetic in progress.
"""

import atexit
import logging
import os
import queue
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from halfbyte._errors import InputError
from halfbyte._rewards.process import ProcessLost, ServiceProcess

# The limit is on processor time, so that a verdict does not depend on how busy the machine is.
_CPU_SECONDS = 2.0
WALL_SECONDS = 60.0

_UNIT_AS_TEXT = re.compile(
    r"(?<=\S)\s*\\(?:text[a-z]*|math(?:rm|it|bf)|mbox) ?\{[^{}]*\}(?:\^\{?\d\}?)?"
    r"(?:[ /]*\\(?:text[a-z]*|mathrm) ?\{[^{}]*\}(?:\^\{?\d\}?)?)*$"
)
_LAST_WORD = re.compile(r"(?<![\\a-zA-Z])(?:[a-zA-Z]{3,}|[cdmk]m|[km]g|ft|lb|hr|yr|sq)$")
_LEADING_ZEROS = re.compile(r"(?<![1-9])\.(0{3,})[1-9]")
_DECIMAL = re.compile(r"-?\d*\.\d+")

_MOST_PROCESSES = 4


def symbolically_equal(answer: str, truth: str) -> bool:
    """False also when the comparison takes too long."""
    with _borrowed_process() as process:
        process.start()
        process.send((answer, truth))
        with suppress(ProcessLost):
            return bool(process.receive(WALL_SECONDS))
        return False


def warm_up() -> None:
    """SymPy takes seconds to load, for which the step that first needs it would wait."""
    with _borrowed_process() as process:
        process.launch()


@contextmanager
def _borrowed_process() -> Iterator[ServiceProcess]:
    idle = _idle_processes(os.getpid())
    process = idle.get()
    try:
        yield process
    finally:
        idle.put(process)


@cache
def _idle_processes(owner: int) -> queue.LifoQueue[ServiceProcess]:
    """A second one starts only when two threads compare at once. A forked caller has its own, by its id."""
    idle: queue.LifoQueue[ServiceProcess] = queue.LifoQueue()
    for process in (ServiceProcess(_Comparer) for _ in range(_MOST_PROCESSES)):
        atexit.register(lambda own: os.getpid() == owner and own.stop(), process)
        idle.put(process)
    return idle


class _Comparer:
    def __init__(self) -> None:
        try:
            import math_verify
        except ImportError:
            raise InputError("the math reward needs a package: pip install math-verify") from None
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limit is off.
        self._library = math_verify
        self._equal(r"\frac{x}{\sqrt{2}}", "(1, 2]")  # The first comparison loads the parser.

    def describe(self) -> None:
        return None

    def answer(self, request: tuple[str, str]) -> Iterator[bool]:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # With no handler, its signal ends the process.
        equal = self._equal(*request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        yield equal

    def _equal(self, answer: str, truth: str) -> bool:
        expected, given = self._parse(truth), self._parse(answer)
        places = 6 + max(map(len, _LEADING_ZEROS.findall(f"{answer} {truth}")), default=0)
        if not self._library.verify(expected, given, float_rounding=places, timeout_seconds=None):
            return False
        try:
            return "%" in answer + truth or _are_same_number(expected[0], given[0], (truth, answer))
        except Exception:  # Not numbers. SymPy has no one error for that.
            return True

    def _parse(self, latex: str) -> Any:
        """The library's list of units has single letters, and would make 5h equal 5."""
        latex = _UNIT_AS_TEXT.sub("", latex)
        config = self._library.LatexExtractionConfig(boxed_match_priority=0)
        normalization = replace(config.normalization_config, units=bool(_LAST_WORD.search(latex)))
        as_latex = [replace(config, normalization_config=normalization)]
        return self._library.parse(
            f"\\boxed{{{latex}}}", as_latex, extraction_mode="first_match", parsing_timeout=None
        )


def _are_same_number(first: Any, second: Any, texts: tuple[str, str]) -> bool:
    """math-verify rounds to six places, which makes all small numbers equal, and many large ones."""
    import sympy

    if not (first.is_number and second.is_number and first.is_finite):
        return True
    decimals = [text if _DECIMAL.fullmatch(text) else "" for text in texts]
    values = [
        sympy.Rational(d) if d else value.doit() for d, value in zip(decimals, (first, second), strict=True)
    ]
    gap, size = abs(sympy.N(values[0] - values[1], 30)), max(abs(sympy.N(value, 30)) for value in values)
    if any(value.has(sympy.Float) for value in values):
        return bool(gap <= 1e-5 * size)
    if decimal := max(decimals, key=len):  # All its digits must be right, up to those of a double.
        last_place = sympy.Rational(1, 10 ** len(decimal.partition(".")[2]))
        is_double = len(decimal.replace(".", "").lstrip("-0")) >= 15 and gap < 1e-15 * size
        return bool(gap <= 1e-5 * size and (gap < 0.999 * last_place or is_double))
    if all(value.is_Rational for value in values):
        return bool(values[0] == values[1])
    return bool(gap <= 1e-90 * size or (0 in values and gap < 1e-90))
