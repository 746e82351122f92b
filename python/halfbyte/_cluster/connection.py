"""Joins a Ray cluster, or starts a private one, and decides what each worker takes of it."""

import contextlib
import importlib.util
import logging
import math
import os
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from halfbyte._cluster.nccl import nccl_variables
from halfbyte._config import Config
from halfbyte._errors import InputError

_log = logging.getLogger("halfbyte")

_LOCAL = "local"
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class WorkerResources:
    """What one worker runs on."""

    device: str
    threads: int
    reserved: dict[str, float]
    """What Ray sets aside for it."""

    memory: dict[str, float]
    """A cap for its memory plan, as a setting of the engine."""

    variables: dict[str, str] = field(default_factory=dict)
    store_bytes: float = math.inf
    """Of the smallest of the machines' object stores."""

    def check_store(self, weight_bytes: int) -> None:
        if weight_bytes > self.store_bytes:
            _log.warning(
                f"the weights take {weight_bytes / 1e9:.3g} GB, and Ray's object store holds "
                f"{self.store_bytes / 1e9:.3g} GB, so they will reach the samplers by way of the disk under "
                "Ray's temporary folder, which is slow and needs that much room. Ray keeps the store within "
                "/dev/shm: enlarge that (docker run --shm-size), or give `ray start` --object-store-memory"
            )


@contextlib.contextmanager
def connect(config: Config) -> Iterator[WorkerResources]:
    """A program that has called `ray.init` itself keeps that connection."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray; install it with `pip install 'halfbyte[ray]'`")
    with contextlib.ExitStack() as stack:
        with _keeping_sigterm(), contextlib.ExitStack() as starting:
            if config.cluster.address == _LOCAL:
                home = stack.enter_context(tempfile.TemporaryDirectory(prefix="halfbyte-ray-"))
                starting.enter_context(_private(Path(home)))
            import ray

            if not ray.is_initialized():
                stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its warnings.
                stack.callback(ray.shutdown)
                _init(config)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield replace(
            _choose_resources(config, nodes),
            variables=nccl_variables(config.cluster.address == _LOCAL),
            store_bytes=min(node.get("object_store_memory", math.inf) for node in nodes),
        )


def _init(config: Config) -> None:
    import ray

    cluster = config.cluster
    # NCCL prints on the workers' own output.
    quiet = {"logging_level": logging.ERROR, "log_to_driver": "NCCL_DEBUG" in os.environ}
    if cluster.address == _LOCAL:
        ray.init(_LOCAL, num_cpus=cluster.samplers + cluster.trainers, include_dashboard=False, **quiet)
        return
    try:
        host, _, port = cluster.address.rpartition(":")
        if port.isdigit():  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(cluster.address, **quiet)
    except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cannot join Ray at {cluster.address}: {error}\nRun this on one of the cluster's machines, "
            "with the address that `ray start --head` printed"
        ) from None


@contextlib.contextmanager
def _private(home: Path) -> Iterator[None]:
    """What a cluster of our own starts under, so that it neither listens nor speaks beyond this machine."""
    # Even with its statistics off, Ray asks cloud metadata services where it is, unless this file is there.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    changes = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to the loopback address.
    }
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a handler of its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _choose_resources(config: Config, nodes: Sequence[Mapping[str, float]]) -> WorkerResources:
    samplers, trainers = config.cluster.samplers, config.cluster.trainers
    device, threads = config.native["engine"]["device"], config.native["engine"]["threads"]
    is_local = config.cluster.address == _LOCAL
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if device == "cuda" or (device == "auto" and gpus and config.native["recipe"]["format"] != "fp32"):
        if is_local and gpus < samplers + trainers:
            raise InputError(
                f"--ray local needs a GPU for each sampler and trainer, {samplers + trainers} in all, and "
                f"this machine has {gpus}; ask for fewer, use --device cpu, or leave out --ray"
            )
        return WorkerResources("cuda", threads, {"GPU": 1}, _share_memory(config, nodes, "GPU", 1))
    if is_local:  # At staleness 0, samplers and trainers take turns on the same cores.
        at_once = samplers + trainers if config.native["rl"]["max_staleness"] else max(samplers, trainers)
        threads = threads or max(1, len(os.sched_getaffinity(0)) // at_once)
        return WorkerResources("cpu", threads, {"CPU": 1}, _share_memory(config, nodes, "CPU", 1))
    cores = [int(node.get("CPU", 0)) for node in nodes]
    fitting = (
        each for each in range(1, max(cores) + 1) if sum(n // each for n in cores) >= samplers + trainers
    )
    threads = threads or max(fitting, default=1)
    return WorkerResources("cpu", threads, {"CPU": threads}, _share_memory(config, nodes, "CPU", threads))


def _share_memory(
    config: Config, nodes: Sequence[Mapping[str, float]], resource: str, each: int
) -> dict[str, float]:
    """Workers on one machine plan at the same time, so each would otherwise count on all that is free."""
    key = "host_memory_gib" if resource == "GPU" else "device_memory_gib"
    workers = config.cluster.samplers + config.cluster.trainers
    shares = [
        node["memory"] / 2**30 / most
        for node in nodes
        if "memory" in node and (most := min(workers, node.get(resource, 0) // each)) > 1
    ]
    return {key: min(shares)} if shares and not config.native["engine"][key] else {}
