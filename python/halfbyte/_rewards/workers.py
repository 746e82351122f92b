"""The three places where a reward function runs. A thread keeps each, and takes calls from a shared queue."""

import contextlib
import itertools
import queue
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from halfbyte._errors import InputError
from halfbyte._rewards.calling import Call, Failure, Outcome, RewardFunction, failure_of
from halfbyte._rewards.grader import Request
from halfbyte._rewards.process import Cancelled, ProcessLost, ServiceProcess
from halfbyte._user_code import EventLoop, Runner

# An async function is cancelled by its worker, which is killed only if that fails.
_ASYNC_GRACE_SECONDS = 2.0
_SECONDS_BETWEEN_LOOKS = 0.005
_QUICK_SECONDS = 0.005
_MOST_AT_ONCE = 8


class Task(NamedTuple):
    function: int
    size: int
    batch: Any
    """Pickled, for a process."""

    timeout: float
    deliver: Callable[[list[Outcome]], None]

    def fail(self, lost: ProcessLost) -> None:
        self.deliver([Failure(str(lost), lost.timed_out)] * self.size)


Tasks = queue.SimpleQueue[Task | None]


class Worker(Protocol):
    def work(self, tasks: Tasks) -> None:
        """Until it takes a None, or is cancelled."""

    def cancel(self) -> None: ...


class ProcessWorker:
    """One call at a time, so a lost process costs only the call that it was in."""

    def __init__(self, process: ServiceProcess) -> None:
        self._process = process

    def work(self, tasks: Tasks) -> None:
        try:
            with contextlib.suppress(InputError, ProcessLost):  # The first task meets it again.
                self._process.start()
            self._work(tasks)
        except Cancelled:
            pass
        except ProcessLost as lost:
            raise InputError(f"the reward could not be loaded again: {lost}") from None
        finally:
            self._process.stop()

    def cancel(self) -> None:
        self._process.cancel()

    def _work(self, tasks: Tasks) -> None:
        are_quick = False
        while task := tasks.get():
            taken = deque([task])
            # Quick calls go several at a time, which saves the round trips. Slow ones are shared out singly.
            with contextlib.suppress(queue.Empty):
                while are_quick and len(taken) < _MOST_AT_ONCE and (task := tasks.get_nowait()):
                    taken.append(task)
            deadline = time.monotonic() + _QUICK_SECONDS * len(taken)
            self._answer(taken)
            are_quick = time.monotonic() < deadline
            if task is None:
                return

    def _answer(self, taken: deque[Task]) -> None:
        while taken:
            self._process.start()
            self._process.send([Request(0, task.function, task.size, task.batch) for task in taken])
            try:
                while taken:
                    taken[0].deliver(self._process.receive(taken[0].timeout))
                    taken.popleft()
            except ProcessLost as lost:
                taken.popleft().fail(lost)


class AsyncWorker(ProcessWorker):
    """Up to `limit` calls at a time. It takes one only when its process has begun the last."""

    def __init__(self, process: ServiceProcess, limit: int) -> None:
        super().__init__(process)
        self._limit = limit
        self._numbers = itertools.count()
        self._running: dict[int, Task] = {}
        # The calls of a lost process are made again in ever smaller sets, until the one at fault is alone.
        self._suspects: deque[Task] = deque()
        self._room = limit
        self._is_ready = True
        self._last_heard = 0.0

    def _work(self, tasks: Tasks) -> None:
        while True:
            if not self._suspects and not self._running:
                self._room = self._limit
            if self._is_ready and len(self._running) < self._room:
                if self._suspects:
                    self._send(self._suspects.popleft())
                elif self._room == self._limit:
                    with contextlib.suppress(queue.Empty):
                        if (task := tasks.get(block=not self._running)) is None:
                            return
                        self._send(task)
            self._listen()

    def _send(self, task: Task) -> None:
        if not self._running:
            self._process.start()
        number = next(self._numbers)
        self._running[number] = task
        self._is_ready, self._last_heard = False, time.monotonic()
        self._process.send(Request(number, task.function, task.size, task.batch), task.timeout)

    def _listen(self) -> None:
        patience = _ASYNC_GRACE_SECONDS + max((task.timeout for task in self._running.values()), default=0)
        is_overdue = time.monotonic() - self._last_heard > patience
        if not self._process.has_spoken(_SECONDS_BETWEEN_LOOKS) and not is_overdue:
            return
        try:
            reply = self._process.receive(0)
        except ProcessLost as lost:
            self._lose(lost)
            return
        self._last_heard = time.monotonic()
        if reply is None:
            self._is_ready = True
        else:
            self._running.pop(reply[0]).deliver(reply[1])

    def _lose(self, lost: ProcessLost) -> None:
        suspects, self._running, self._is_ready = list(self._running.values()), {}, True
        if len(suspects) == 1:
            blocked = f"no result within {suspects[0].timeout:g} s, and it blocked the event loop"
            suspects[0].fail(ProcessLost(blocked, timed_out=True) if lost.timed_out else lost)
        elif suspects:
            self._suspects.extendleft(reversed(suspects))
            self._room = max(1, len(suspects) // 8)


class LocalWorker:
    """In the training process, for functions that read the environments which live there."""

    def __init__(self, functions: Mapping[int, RewardFunction], loop: EventLoop, runner: Runner) -> None:
        self._functions, self._loop, self._runner = functions, loop, runner
        self._is_cancelled = False

    def work(self, tasks: Tasks) -> None:
        while (task := tasks.get()) and not self._is_cancelled:
            call = Call(self._functions[task.function], task.batch)
            try:
                outcomes = call.finish(self._loop.call(self._runner, call.start, task.timeout))
            except BaseException as error:
                outcomes = [failure_of(error)] * task.size
            task.deliver(outcomes)

    def cancel(self) -> None:
        self._is_cancelled = True
