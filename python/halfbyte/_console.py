"""What the user sees while work goes on. All of it goes to standard error."""

import errno
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, Self, TextIO, cast

if TYPE_CHECKING:
    import rich.progress

_log = logging.getLogger("halfbyte")

_SECONDS_BETWEEN_LINES = 5.0


# What a terminal would obey: control codes, and changes of writing direction. Surrogates cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' text for a terminal, with whatever is not text spelled out, as in "\\x1b"."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


_log.addFilter(_make_printable)


class _Unfailing:
    """Standard error, but writing to it never fails: a closed pipe or terminal must not stop a run's save.

    With no stream of its own it looks up sys.stderr each time, since a live display stands in for that.
    """

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream or sys.stderr, name)

    def write(self, text: str) -> int:
        with self._outliving_the_reader():
            (self._stream or sys.stderr).write(text)
        return len(text)

    def flush(self) -> None:
        with self._outliving_the_reader():
            (self._stream or sys.stderr).flush()

    @contextmanager
    def _outliving_the_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # For good, so other writers are spared it too.
                with suppress(OSError), open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())


_STDERR = cast(TextIO, _Unfailing())


def say(line: str) -> None:
    print(printable(line), file=_STDERR, flush=True)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def diverted_output() -> Iterator[None]:
    """Sends what users' code and its child processes print to standard error, away from the result."""
    stdout, kept = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(_STDERR):
            yield
    finally:
        _Unfailing(stdout).flush()
        os.dup2(kept, 1)
        os.close(kept)


def _replace_closed_streams() -> None:
    """A daemon may be started without them. The next file to be opened would then get what is printed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            nowhere = open(os.devnull, "r+")  # noqa: SIM115
            os.set_inheritable(nowhere.fileno(), True)
            setattr(sys, name, nowhere)


@contextmanager
def printed_logs() -> Iterator[None]:
    """Prints notes and warnings, unless the program has set up logging of its own."""
    _replace_closed_streams()
    if _log.hasHandlers():
        yield
        return
    handler, level = _Printer(), _log.level
    _log.addHandler(handler)
    _log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)


class Progress:
    """A live bar on a terminal. Elsewhere, a plain line every few seconds. Inner ones share the display."""

    _display: "rich.progress.Progress | None" = None

    def __init__(self, label: str, total: int, *, start: int = 0, shown: bool = True) -> None:
        self._label, self._total, self._start, self._shown = label, total, start, shown
        self._task: rich.progress.TaskID | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            Progress._display = display = Progress._display or _start_display()
            self._task = display.add_task(self._label, total=self._total, completed=self._start, figures="")
        return self

    def __exit__(self, *_: object) -> None:
        if Progress._display and self._task is not None:
            Progress._display.remove_task(self._task)
            if not Progress._display.tasks:
                Progress._display.stop()
                Progress._display = None

    def relabel(self, note: str) -> None:
        """Shows that work goes on between two updates. Only a terminal shows it."""
        if Progress._display and self._task is not None:
            Progress._display.update(self._task, description=f"{self._label} ({note})")

    def update(self, completed: int, figures: str = "", *, always: bool = False) -> None:
        if Progress._display and self._task is not None:
            Progress._display.update(self._task, completed=completed, figures=figures)
        is_due = self._task is None and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._shown and (always or is_due):
            self._last_line = time.monotonic()
            _log.info(f"{self._label} {completed}/{self._total}  {figures}".rstrip())


def _start_display() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console, RenderableType
    from rich.table import Column
    from rich.text import Text

    class Display(progress.Progress):
        def get_renderables(self) -> Iterable[RenderableType]:
            """The figures get lines of their own, so that they crowd out nothing in a narrow terminal."""
            for task in self.tasks:
                yield self.make_tasks_table([task])
                if task.fields["figures"]:
                    yield Text(printable(task.fields["figures"]))

    display = Display(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=Console(file=cast(TextIO, _Unfailing(sys.stderr))),
        expand=True,
        refresh_per_second=4,
        speed_estimate_period=3600,
        transient=True,
        redirect_stdout=False,
    )
    display.start()
    return display
