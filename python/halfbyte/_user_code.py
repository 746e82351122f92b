"""Runs users' code in the training process, under a time limit: environments, tools and their rewards.

A thread cannot be killed. One that is late is abandoned, and a new one takes over its work.
"""

import asyncio
import concurrent.futures.thread
import inspect
import queue
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol

# An event loop that is silent for this long after a call's deadline counts as blocked.
_GRACE_SECONDS = 1.0
# For asyncio.to_thread, whose default pool a few hung calls would fill.
_POOL_THREADS = 4096


class CallTimeout(TimeoutError):
    """A call missed its deadline."""


class Runner(Protocol):
    def run(self, function: Callable[[], Any], timeout: float) -> Any: ...


class CallThread:
    """Runs calls one after another. A call's time counts from when its turn comes."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any], threading.Event] | None]
        self._calls = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False
        self._start_thread()

    def run(self, function: Callable[[], Any], timeout: float) -> Any:
        future: Future[Any] = Future()
        has_started = threading.Event()
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._calls.put((function, future, has_started))
        has_started.wait()
        wait([future], timeout)
        with self._lock:
            if not future.done():
                self._start_thread()
                raise CallTimeout(f"no result within {timeout:g} s")
        return future.result()

    def close(self) -> None:
        """Calls that still wait for their turn are cancelled."""
        with self._lock:
            self._is_closed = True
            self._calls.put(None)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="user code", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while self._thread is threading.current_thread() and (call := self._calls.get()):
            function, future, has_started = call
            has_started.set()
            try:
                if self._is_closed:
                    raise CancelledError
                settle = partial(future.set_result, function())
            except BaseException as error:  # Even sys.exit() must reach the caller.
                settle = partial(future.set_exception, error)
            with self._lock:
                settle()


class HostThread:
    """The thread that drives the engine, as other threads reach it. A call there has no time limit."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closed: Future[Any] = Future()

    def post(self, work: Callable[[], None]) -> None:
        self._work.put(work)

    def run(self, function: Callable[[], Any], timeout: float) -> Any:
        if threading.current_thread() is self._thread:
            return function()
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(function())
            except (Exception, SystemExit) as error:
                future.set_exception(error)

        self.post(work)
        wait([future, self._closed], return_when=FIRST_COMPLETED)
        if not future.done():
            raise CancelledError
        return future.result()

    def do_posted_work(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the first."""
        while True:
            try:
                work = self._work.get(block=timeout > 0, timeout=timeout)
            except queue.Empty:
                return
            work()
            timeout = 0.0

    def close(self) -> None:
        self._closed.set_result(None)


class EventLoop:
    """The one loop that all async calls share, since the clients that they keep are bound to a loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocked: dict[asyncio.AbstractEventLoop, str] = {}
        self._start_loop()

    def call(self, runner: Runner, function: Callable[[], Any], timeout: float) -> Any:
        """The result of a function, which may be async."""
        return self.begin(runner, function, timeout)()

    def begin(self, runner: Runner, function: Callable[[], Any], timeout: float) -> Callable[[], Any]:
        """Calls a function, and leaves an async one running. Returns what waits for the result."""
        result = function() if inspect.iscoroutinefunction(function) else runner.run(function, timeout)
        if not inspect.isawaitable(result):
            return lambda: result
        loop, deadline = self._loop, time.monotonic() + timeout + _GRACE_SECONDS
        future = asyncio.run_coroutine_threadsafe(_settled(result, timeout), loop)

        def finish() -> Any:
            if not wait([future], max(0.0, deadline - time.monotonic())).done:
                future.cancel()
                raise CallTimeout(f"no result within {timeout:g} s{self._replace_if_blocked(loop)}")
            value, error = future.result()
            if error is not None:
                raise error
            return value

        return finish

    def close(self) -> None:
        for loop in (self._loop, *self._blocked):
            loop.call_soon_threadsafe(loop.stop)
        # At exit, Python waits for the threads of every ThreadPoolExecutor, and has no public way to excuse
        # one that hangs. Those that users' code started from our threads are daemons, as ours are.
        joined_at_exit: Any = concurrent.futures.thread._threads_queues
        for thread in [thread for thread in list(joined_at_exit) if thread.daemon]:
            joined_at_exit.pop(thread, None)

    def _start_loop(self) -> None:
        def serve(loop: asyncio.AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # Cancels what is left.
                runner.get_loop().run_forever()

        self._loop = new_event_loop()
        self._thread = threading.Thread(target=serve, args=(self._loop,), name="user async", daemon=True)
        self._thread.start()

    def _replace_if_blocked(self, loop: asyncio.AbstractEventLoop) -> str:
        """Says where the loop is stuck, if it is, and gives later calls a new one."""
        with self._lock:
            if loop not in self._blocked and not loop.is_closed():
                has_answered = threading.Event()
                loop.call_soon_threadsafe(has_answered.set)
                if not has_answered.wait(_GRACE_SECONDS):
                    frames = traceback.extract_stack(sys._current_frames().get(self._thread.ident or 0))
                    ours = [index for index, frame in enumerate(frames) if frame.filename == __file__]
                    self._blocked[loop] = (
                        ", because an async function blocks the event loop that all of them share:\n"
                        + "".join(traceback.format_list(frames[ours[-1] + 1 :][-4:] if ours else []))
                        + "Await what it waits for, or make it a plain function"
                    )
                    self._start_loop()
            return self._blocked.get(loop, "")


def new_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_POOL_THREADS))
    return loop


async def within(result: Awaitable[Any], timeout: float) -> Any:
    """Tells our deadline from a TimeoutError of the function's own."""
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await result
    except TimeoutError:
        if deadline.expired():
            raise CallTimeout(f"no result within {timeout:g} s") from None
        raise


async def _settled(result: Awaitable[Any], timeout: float) -> tuple[Any, BaseException | None]:
    """An error comes back as a value, since a SystemExit that left a task would end the loop."""
    try:
        return await within(result, timeout), None
    except (Exception, SystemExit) as error:
        return None, error
