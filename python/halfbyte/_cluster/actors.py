"""What runs in Ray's worker processes: the engine's workers, with their blobs in the object store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import halfbyte
from halfbyte import _core
from halfbyte._cluster.nccl import find_nccl
from halfbyte._errors import InputError


@dataclass(frozen=True)
class TrainerSetup:
    shared_files: Sequence[str]
    """Each trainer must see them."""

    variables: Mapping[str, str]
    """For its environment, unless its machine sets them."""


class _Actor:
    _worker: _core.RolloutWorker | _core.TrainerWorker

    def exchange(self, body: bytes, *blobs: NDArray[np.uint8]) -> tuple[bytes, list[Any]]:
        """Ray first fetches the blobs from where they were put. The driver gets only references."""
        reply, outgoing = self._worker.exchange(body, blobs)
        return reply, [ray.put(blob) for blob in outgoing]


class RolloutWorker(_Actor):
    def open(self, release: str, spec: bytes) -> str:
        address = _check_release(release)
        self._worker = _core.RolloutWorker(spec)
        return address


class Trainer(_Actor):
    def open(self, release: str, setup: TrainerSetup) -> str:
        address = _check_release(release)
        for path in setup.shared_files:
            if not os.path.exists(path):
                raise InputError(
                    f"the trainer on {address} cannot see {os.path.dirname(path)}; the model and the run's "
                    "folder must be on a file system that the driver and the trainers mount at the same path"
                )
        for name, value in setup.variables.items():
            os.environ.setdefault(name, value)
        self._worker = _core.TrainerWorker(find_nccl())
        return address


def _check_release(release: str) -> str:
    """Returns where this process is."""
    address = f"{ray.util.get_node_ip_address()} (pid {os.getpid()})"
    if release != halfbyte.__version__:
        raise InputError(
            f"{address} has Halfbyte {halfbyte.__version__}, and the driver {release}; "
            "install the same on both"
        )
    return address
