"""Runs many small jobs on one device.

A GPU gives processes turns, but overlaps the kernels of one process's threads; and threads take turns at
Python's lock. So the jobs run on several threads of each of a few processes.
"""

import logging
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.sharedctypes import Synchronized

Job = Callable[[], object]


def run_all(jobs: Sequence[Job], processes: int, threads: int, deadline: float) -> int:
    """Returns how many failed. Those that are running at `deadline`, by `time.monotonic`, are killed."""
    if not jobs or time.monotonic() >= deadline:
        return 0
    context = multiprocessing.get_context("spawn")
    taken, failed = context.Value("i", 0), context.Value("i", 0)
    workers = [context.Process(target=_work, args=(jobs, threads, taken, failed)) for _ in range(processes)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
        return failed.value + sum(bool(worker.exitcode) for worker in workers)
    finally:
        for worker in filter(lambda worker: worker.is_alive(), workers):
            worker.kill()
            worker.join()


def _work(jobs: Sequence[Job], threads: int, taken: Synchronized, failed: Synchronized) -> None:
    def take_jobs() -> None:
        while (number := _count(taken)) < len(jobs):
            try:
                jobs[number]()
            except Exception:
                _count(failed)
                print(f"{jobs[number]} failed:\n{traceback.format_exc()}", file=sys.stderr)

    logging.disable(logging.WARNING)
    pool = [threading.Thread(target=take_jobs, daemon=True) for _ in range(threads)]
    for thread in pool:
        thread.start()
    for thread in pool:
        thread.join()


def _count(counter: Synchronized) -> int:
    """Adds one, and returns what it was."""
    with counter.get_lock():
        counter.value += 1
        return counter.value - 1
