"""Answers signals while the main thread is inside the engine, where Python's own handlers have to wait."""

import logging
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_log = logging.getLogger("halfbyte")

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Job managers warn of a time limit by these. A program that handles one has another use for it.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_QUIET_SECONDS = 0.3
_GRACE_SECONDS = 1.0


class _Watcher(threading.Thread):
    """Reads the numbers that the interpreter writes to a pipe as soon as a signal arrives."""

    current: "_Watcher | None" = None

    def __init__(self, pipe: int, may_exit: bool) -> None:
        super().__init__(name="halfbyte-interrupts", daemon=True)
        self._pipe, self._may_exit = pipe, may_exit
        self.ended = threading.Event()
        self.saving_on: frozenset[int] = frozenset()

    def run(self) -> None:
        has_spoken, interrupts = False, 0
        while number := os.read(self._pipe, 1)[0]:  # Until the 0 that ends the watch.
            if number not in self.saving_on and signal.getsignal(number) is not signal.default_int_handler:
                continue  # The program has a handler of its own, as the server does.
            interrupts += number == signal.SIGINT
            if interrupts > 1 and self._may_exit and not self.ended.wait(_GRACE_SECONDS):
                _exit_at_once()
            if has_spoken:
                continue
            if number in self.saving_on:
                has_spoken = True
                _log.warning(
                    f"{signal.Signals(number).name}: stopping as soon as the last step is saved"
                    + ("; a second Ctrl-C quits without that" if interrupts else "")
                )
            elif number == signal.SIGINT and not select.select([self._pipe], [], [], _QUIET_SECONDS)[0]:
                has_spoken = True
                way_out = "; a second Ctrl-C quits at once" if self._may_exit else ""
                _log.warning(f"SIGINT: stopping as soon as the work in hand is done{way_out}")


@contextmanager
def watched_interrupts(*, may_exit: bool) -> Iterator[None]:
    """Says that a signal was heard. With `may_exit`, a second Ctrl-C ends the process, however busy."""
    if _Watcher.current or threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if previous != -1:  # An event loop needs it more.
        signal.set_wakeup_fd(previous)
    watcher = _Watcher.current = _Watcher(reader, may_exit)
    watcher.start()
    try:
        yield
    finally:
        if previous == -1:
            signal.set_wakeup_fd(-1)
        _Watcher.current = None
        watcher.ended.set()
        os.write(writer, b"\0")
        watcher.join()
        os.close(writer)
        os.close(reader)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which is removed also where a signal ends the process without unwinding it."""

    def end(number: int, _frame: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    can_handle = threading.current_thread() is threading.main_thread()
    fatal = [each for each in (*STOPS, *WARNINGS) if can_handle and signal.getsignal(each) == signal.SIG_DFL]
    with tempfile.TemporaryDirectory(prefix="halfbyte-") as folder:
        try:
            for each in fatal:
                signal.signal(each, end)
            yield Path(folder)
        finally:
            for each in fatal:
                signal.signal(each, signal.SIG_DFL)


def announce_saving_on(signals: frozenset[int]) -> None:
    """Tells which signals now make the run save, so that they are answered accordingly."""
    if _Watcher.current:
        _Watcher.current.saving_on = signals


def _exit_at_once() -> None:
    try:
        if sys.stderr.isatty():
            os.write(2, b"\x1b[?25h\n")  # The progress bar hides the cursor.
    finally:
        os._exit(128 + signal.SIGINT)


def _leave_to_parent() -> None:
    """A forked child gets the terminal's Ctrl-C too, which must not count as a second one."""
    if _Watcher.current:
        _Watcher.current = None
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_to_parent)
