"""The worker's side of the pool: loads the reward functions, and answers calls."""

import asyncio
import inspect
import pickle
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from halfbyte._errors import InputError
from halfbyte._rewards.calling import Call, Outcome, RewardFunction, failure_of
from halfbyte._rewards.loading import users_traceback
from halfbyte._rewards.signature import Signature
from halfbyte._rewards.symbolic import warm_up
from halfbyte._user_code import new_event_loop, within


class Request(NamedTuple):
    number: int
    function: int
    size: int
    pickled_batch: bytes


class Grader:
    """Runs calls one after another, and sends each one's outcomes before it starts the next."""

    runs_builtins = True

    def __init__(self, pickled: bytes) -> None:
        try:
            rewards, extra, self._timeout = pickle.loads(pickled)
        except Exception as error:
            raise InputError(
                "the reward could not be loaded in a worker; give it as file.py:function\n"
                + users_traceback(error)
            ) from None
        self._functions = {index: RewardFunction(reward, extra) for index, reward in rewards.items()}
        if "math" in rewards.values() and self.runs_builtins:
            warm_up()

    def describe(self) -> dict[int, Signature]:
        return {index: function.signature for index, function in self._functions.items()}

    def answer(self, requests: list[Request]) -> Iterator[list[Outcome]]:
        return map(self._outcomes, requests)

    def _outcomes(self, request: Request) -> list[Outcome]:
        try:
            call = self._call(request)
            result = call.start()
            if inspect.isawaitable(result):  # From a plain function that wraps an async one.
                result = self._loop.run_until_complete(result)
            return call.finish(result)
        except (Exception, SystemExit) as error:
            return [failure_of(error)] * request.size

    def _call(self, request: Request) -> Call:
        return Call(self._functions[request.function], pickle.loads(request.pickled_batch))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the worker's life, since the clients that async rewards keep are bound to a loop."""
        return new_event_loop()


class AsyncGrader(Grader):
    """Runs calls side by side. Sends None when it can take another, and (number, outcomes) as each ends."""

    runs_builtins = False

    def serve(self, connection: Any) -> None:
        tasks = set()

        def take_request() -> None:
            task = self._loop.create_task(self._grade(connection.recv(), connection))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
            self._loop.call_soon(connection.send, None)  # After the call's first step, which may block.

        self._loop.add_reader(connection.fileno(), take_request)
        self._loop.run_forever()

    async def _grade(self, request: Request, connection: Any) -> None:
        outcomes: list[Outcome]
        try:
            call = self._call(request)
            outcomes = call.finish(await within(call.start(), self._timeout))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            outcomes = [failure_of(error)] * request.size
        connection.send((request.number, outcomes))
