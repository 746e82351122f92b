"""A GPU's peak memory, as its driver reports it."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUERY = ("nvidia-smi", "--query-gpu=index,memory.used", "--format=csv,noheader,nounits")


@contextmanager
def watched_gpu_memory() -> Iterator[Callable[[], float | None]]:
    """Yields a function for the most bytes that any GPU has gained since, or None where nothing tells.

    Enter it before CUDA starts, so that the context counts. It looks every 20 ms.
    """
    if not shutil.which(_QUERY[0]):
        yield lambda: None
        return
    before = _most_used(subprocess.run(_QUERY, capture_output=True, text=True, check=False).stdout)
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        subprocess.Popen([*_QUERY, "-lms", "20"], stdout=log) as poll,
    ):

        def peak() -> float | None:
            with open(log.name) as lines:
                used = _most_used(lines.read())
            return max((2.0**20 * (used[gpu] - before[gpu]) for gpu in used.keys() & before), default=None)

        try:
            yield peak
        finally:
            poll.terminate()


def _most_used(lines: str) -> dict[str, int]:
    """MiB, by GPU. One that shares the host's memory reports "[N/A]"."""
    most: dict[str, int] = {}
    for gpu, _, used in (line.partition(", ") for line in lines.splitlines()):
        if used.isdigit():
            most[gpu] = max(most.get(gpu, 0), int(used))
    return most
