"""Grades groups of completions in the background."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from halfbyte._data import Row
from halfbyte._errors import InputError
from halfbyte._rewards.batch import Batch
from halfbyte._rewards.calling import Failure, Outcome, RewardFunction
from halfbyte._rewards.grader import AsyncGrader, Grader
from halfbyte._rewards.process import ProcessLost, ServiceProcess
from halfbyte._rewards.settings import RewardSettings
from halfbyte._rewards.signature import Convention, Signature
from halfbyte._rewards.symbolic import WALL_SECONDS
from halfbyte._rewards.tally import Grade, Tally
from halfbyte._rewards.workers import AsyncWorker, LocalWorker, ProcessWorker, Task, Tasks, Worker
from halfbyte._user_code import EventLoop, Runner


class Graded(NamedTuple):
    key: Any
    grades: list[Grade]


@dataclass
class _Job:
    key: Any
    origin: str
    outcomes: list[dict[int, Outcome]]
    """For each completion, by function."""

    calls_left: int = 0


class RewardPool:
    """Workers, each kept by a thread, so deadlines hold whatever the caller is busy with.

    Use it as a context manager, from one thread. With `beside_environments`, the functions that can ask for
    TRL's `environments` run in this process, on that loop and runner. `own_scores` names the rewards that
    the caller adds to ours.
    """

    def __init__(
        self,
        settings: RewardSettings,
        beside_environments: tuple[EventLoop, Runner] | None = None,
        own_scores: Sequence[str] = (),
    ) -> None:
        self.pending = 0
        """Groups submitted and not yet returned."""
        self.tally = Tally(settings, own_scores)

        self._settings, self._beside_environments = settings, beside_environments
        self._signatures: dict[int, Signature] = {}
        self._local: dict[int, RewardFunction] = {}
        self._queues: dict[int, Tasks] = {}
        self._workers: list[tuple[Worker, Tasks, threading.Thread]] = []
        self._done: queue.SimpleQueue[_Job | Exception] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        """Starts the workers. A reward that cannot be loaded is refused here."""
        try:
            self._start_local_workers()
            self._start_processes()
            slime = (Convention.SLIME, Convention.SLIME_GROUP)
            for key in self._settings.args:
                if not any(s.takes(key) or s.convention in slime for s in self._signatures.values()):
                    raise InputError(
                        f'no reward function takes the argument "{key}"; remove it from reward.args'
                    )
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for worker, tasks, _thread in self._workers:
            worker.cancel()
            tasks.put(None)
        for worker, _tasks, thread in self._workers:
            if isinstance(worker, ProcessWorker):
                thread.join()
        self._workers.clear()
        if error_type is None:
            self.tally.close()

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses, before a run starts, rows that lack a label or a column which a function needs."""
        compares = [f for f in self._settings.functions if f in ("math", "exact")]
        shapes: dict[frozenset[str], Row] = {}
        for row in rows:
            if compares and row.label is None:
                raise InputError(
                    f'{row.origin} has no label, which the "{compares[0]}" reward needs; '
                    "add one, or set data.label_column"
                )
            shapes.setdefault(frozenset(row.columns), row)
        for row in shapes.values():
            for index, signature in self._signatures.items():
                columns = [*row.columns, *(["environments"] if index in self._local else [])]
                if missing := signature.missing_columns(columns):
                    raise InputError(
                        f'the reward {signature.name} takes "{missing[0]}", but {row.origin} has only the '
                        f"columns {list(row.columns)}; rename the parameter or set it in reward.args"
                    )

    def submit(self, key: Any, batch: Batch) -> None:
        """Queues one prompt's completions. `key` comes back with their grades."""
        if not self._workers:
            raise RuntimeError("RewardPool.submit needs the pool to be open: use it in a `with` block")
        size = len(batch.completions)
        job = _Job(key, batch.row.origin, [{} for _ in range(size)])
        portable = [replace(completion, environment=None) for completion in batch.completions]
        pickled: dict[tuple[int, int], bytes] = {}
        tasks = []
        for index, signature in sorted(self._signatures.items()):
            count = size if signature.takes_group else 1
            for first in range(0, size, count):
                if index not in self._local and (first, count) not in pickled:
                    part = replace(batch, completions=portable[first : first + count], first=first)
                    pickled[first, count] = _pickled(part, job.origin, "keep plain values in the data")
                sent = batch if index in self._local else pickled[first, count]
                tasks.append(
                    Task(index, count, sent, self._timeout(index), partial(self._take, job, index, first))
                )
        job.calls_left = len(tasks)
        self.pending += 1
        for task in tasks:
            self._queues[task.function].put(task)

    def poll(self, timeout: float | None = 0.0) -> list[Graded]:
        """The groups finished so far, in any order.

        Waits up to `timeout` seconds for the first one (None: without limit), unless none is pending.
        Raises InputError once the reward has done nothing but fail.
        """
        results: list[Graded] = []
        with contextlib.suppress(queue.Empty):
            while self.pending:
                done = self._done.get(block=not results, timeout=timeout)
                if isinstance(done, Exception):
                    raise done
                self.pending -= 1
                results.append(Graded(done.key, self.tally.grade(done.outcomes, done.origin)))
        return results

    def _start_local_workers(self) -> None:
        if self._beside_environments is None:
            return
        loop, runner = self._beside_environments
        for index, reward in enumerate(self._settings.functions):
            function = RewardFunction(reward, self._settings.args)
            if function.signature.convention is Convention.TRL and function.signature.takes("environments"):
                self._local[index], self._signatures[index] = function, function.signature
        has_async = any(function.signature.is_async for function in self._local.values())
        count = min(self._settings.concurrency, 256) if has_async else 1
        self._start(list(self._local), count, lambda _: LocalWorker(self._local, loop, runner))

    def _start_processes(self) -> None:
        """Async functions have processes of their own, where no plain function holds up the event loop."""
        settings = self._settings
        rewards = {index: f for index, f in enumerate(settings.functions) if index not in self._local}
        if not rewards:
            return
        pickled = _pickled(
            (rewards, settings.args, settings.timeout), "the reward", "give it as file.py:function"
        )
        first = ServiceProcess(Grader, pickled)
        try:
            signatures = first.start()
        except ProcessLost as lost:
            raise InputError(f"the reward could not be loaded: {lost}") from None
        self._signatures |= signatures
        plain = [index for index, signature in signatures.items() if not signature.is_async]
        if not plain:
            first.stop()
        self._start(
            plain,
            settings.worker_count,
            lambda n: ProcessWorker(ServiceProcess(Grader, pickled) if n else first),
        )
        count = min(settings.worker_count, settings.concurrency)
        self._start(
            [index for index in signatures if index not in plain],
            count,
            lambda n: AsyncWorker(ServiceProcess(AsyncGrader, pickled), (settings.concurrency + n) // count),
        )

    def _start(self, functions: list[int], count: int, make_worker: Callable[[int], Worker]) -> None:
        tasks = Tasks()
        self._queues |= dict.fromkeys(functions, tasks)
        for worker in map(make_worker, range(count if functions else 0)):
            thread = threading.Thread(target=self._keep, args=(worker, tasks), name="reward", daemon=True)
            self._workers.append((worker, tasks, thread))
            thread.start()

    def _keep(self, worker: Worker, tasks: Tasks) -> None:
        try:
            worker.work(tasks)
        except Exception as error:
            self._done.put(error)

    def _take(self, job: _Job, function: int, first: int, outcomes: list[Outcome]) -> None:
        with self._lock:
            for index, outcome in enumerate(outcomes, first):
                job.outcomes[index][function] = outcome
                if isinstance(outcome, Failure):  # At once: the rest of the group may take many deadlines.
                    self.tally.report(function, outcome, job.origin)
            job.calls_left -= 1
            if not job.calls_left:
                self._done.put(job)

    def _timeout(self, function: int) -> float:
        # `math` has limits of its own, and may have to load SymPy.
        return self._settings.timeout + (WALL_SECONDS if self._settings.functions[function] == "math" else 0)


def _pickled(value: Any, what: str, mend: str) -> bytes:
    """Unlike pickle, cloudpickle carries closures, and what a script or a notebook defines."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InputError(f"{what} cannot be sent to a worker process ({error}); {mend}") from None
