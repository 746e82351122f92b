"""A child process that answers requests, and that can be killed at any moment and started again.

It is a fresh interpreter: forking is unsafe beside the engine's threads and CUDA, and `multiprocessing`
would run the user's script again. It leads a session of its own, so Ctrl-C does not reach it and killing
its process group also ends whatever it started.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from halfbyte._errors import InputError

_START_SECONDS = 600.0
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from halfbyte._rewards.process import serve; serve()"


class Service(Protocol):
    """What runs in the child. One that has `serve(connection)` reads and answers requests by itself."""

    def describe(self) -> Any:
        """Sent to the parent once, when the service is ready."""

    def answer(self, request: Any) -> Iterable[Any]:
        """The replies to one request. Each is sent as soon as it is known."""


class ProcessLost(Exception):
    """The child died, or was killed for missing a deadline."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Cancelled(Exception):
    """The child was killed by `cancel`, through no fault of its own."""


class ServiceProcess:
    """Runs `service(*arguments)` in a child. One thread uses it at a time; any thread may call `cancel`."""

    def __init__(self, service: Callable[..., Service], *arguments: Any) -> None:
        self._recipe = (service, arguments)
        self._child: subprocess.Popen[bytes] | None = None
        self._description: Any = None
        self._is_ready = self._cancelled = False
        self._send_timeout = 0.0
        self._lock = threading.Lock()

    def launch(self) -> None:
        """Starts the child unless it is running, and does not wait for it."""
        # An idle child speaks only by dying.
        if self._child is None or (self._is_ready and self.has_spoken(0)):
            self.stop()
            self._spawn()
            self._is_ready = False
            self.send(self._recipe)

    def start(self) -> Any:
        """Launches the child, and returns the service's description once it is ready."""
        if self._child is not None and not self._is_ready:
            with contextlib.suppress(ProcessLost):  # It was launched earlier, and may have died since.
                self._await_description()
        self.launch()
        if not self._is_ready:
            self._await_description()
        return self._description

    def send(self, request: Any, timeout: float = _START_SECONDS) -> None:
        """The `receive` that follows reports a child that is dead, or too busy to read."""
        with contextlib.suppress(OSError):
            if timeout != self._send_timeout:
                self._send_timeout = timeout
                with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as pipe:
                    pipe.setsockopt(
                        socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(timeout) + 1, 0)
                    )
            self._connection.send(request)

    def receive(self, timeout: float) -> Any:
        """The next reply. If none comes in time the child is killed."""
        try:
            if self.has_spoken(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self.stop()
            if self._cancelled:
                raise Cancelled from None
            cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
            raise ProcessLost(f"its process ended ({cause})") from None
        except BaseException:  # After Ctrl-C, a late reply would pass for the answer to the next request.
            self.stop()
            raise
        self.stop()
        raise ProcessLost(f"no result within {timeout:g} s", timed_out=True)

    def stop(self) -> int:
        """Kills the child and returns its exit status. It can be started again."""
        with self._lock:
            if self._child is None:
                return 0
            self._kill()
            status, self._child = self._child.wait(), None
            self._connection.close()
            self._lifeline.close()
            return status

    def cancel(self) -> None:
        """Kills the child for good, which wakes the thread that waits for it."""
        with self._lock:
            self._cancelled = True
            self._kill()

    def has_spoken(self, timeout: float) -> bool:
        """Connection.poll would build a selector for every reply."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def _await_description(self) -> None:
        problem, self._description = self.receive(_START_SECONDS)
        if problem:
            self.stop()
            raise InputError(problem)
        self._is_ready = True

    def _kill(self) -> None:
        if self._child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _spawn(self) -> None:
        with self._lock:
            if self._cancelled:
                raise Cancelled
            self._connection, theirs = Pipe()
            self._send_timeout = 0.0
            watched, self._lifeline = Pipe(duplex=False)
            with theirs, watched:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # A reward's prints must not mix with the figures on standard output.
                    pass_fds=(theirs.fileno(), watched.fileno()),
                    start_new_session=True,
                )
                _kill_group_on_close(watched.fileno(), self._child.pid)


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Has the kernel kill a process group when the pipe's other end closes, as it does when we die.

    A watchdog thread in the child could not do this while a reward holds the GIL, and PR_SET_PDEATHSIG
    follows the thread that started the child rather than the process.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def serve() -> None:
    """The child's main function."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, a handler is not inherited.
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]
    with contextlib.suppress(EOFError, ConnectionError):
        make_service, arguments = connection.recv()
        try:
            service = make_service(*arguments)
        except Exception as error:
            connection.send((str(error) if isinstance(error, InputError) else traceback.format_exc(), None))
            return
        connection.send((None, service.describe()))
        if hasattr(service, "serve"):
            service.serve(connection)
        while True:
            for reply in service.answer(connection.recv()):
                connection.send(reply)
