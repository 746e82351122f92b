"""Puts off the signals that ask a run to stop until it has saved."""

import signal
import threading
from typing import Any, Self

from halfbyte._interrupts import STOPS, WARNINGS, announce_saving_on


class StopSignals:
    """A signal only sets `received`. A second Ctrl-C acts as usual; job managers often repeat SIGTERM."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*STOPS, *WARNINGS):
                handler = signal.getsignal(number)
                if handler == signal.SIG_DFL or (number in STOPS and callable(handler)):
                    self._previous[number] = signal.signal(number, self._receive)
            announce_saving_on(frozenset(self._previous))
        return self

    def __exit__(self, *_: object) -> None:
        announce_saving_on(frozenset())
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_on(self) -> None:
        """After the `with` block: does what the signal would have done."""
        if self.received:
            signal.raise_signal(self.received)

    def _receive(self, number: int, _frame: object) -> None:
        self.received = self.received or signal.Signals(number)
        if number == signal.SIGINT:
            signal.signal(number, self._previous[signal.SIGINT])
