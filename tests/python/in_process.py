"""A cluster with no Ray: its workers are objects in this process, and answer in a random order."""

import itertools
import random
from collections import defaultdict, deque
from contextlib import contextmanager

from halfbyte import _core
from halfbyte._cluster.engine import RemoteEngine
from halfbyte._cluster.nccl import find_nccl
from halfbyte._cluster.session import RaySession, open_cluster
from halfbyte._training import driver


class Transport:
    """Calls `meddle(transport)` before each call that it makes."""

    def __init__(self, cluster, settings, meddle):
        self.cluster, self.meddle = cluster, meddle
        self.workers = {rank: _core.TrainerWorker(find_nccl()) for rank in range(settings.trainers)}
        self.samplers, self.blobs = [], {}
        self.calls = defaultdict(deque)
        self.stalled = set()
        self.steps = self.most_blobs = 0
        self._numbers, self.dice = itertools.count(), random.Random(0)
        for _ in range(settings.samplers):
            self.add_sampler()

    def add_sampler(self):
        worker = self.cluster.join_sampler()
        self.workers[worker] = _core.RolloutWorker(self.cluster.spec)
        self.samplers.append(worker)

    def lose_sampler(self, worker):
        self.cluster.lose_sampler(worker)
        self.samplers.remove(worker)
        self.calls.pop(worker, None)

    @property
    def awaits_replies(self):
        return any(self.calls.values())

    def note_progress(self):
        self.steps += 1

    def poll(self, timeout):
        for call in self.cluster.take_calls():
            self.calls[call.worker].append((call.body, [self.blobs[number] for number in call.blobs]))
        for number in self.cluster.take_released():
            del self.blobs[number]
        self.most_blobs = max(self.most_blobs, len(self.blobs))
        self.meddle(self)
        if called := [worker for worker, calls in self.calls.items() if calls and worker not in self.stalled]:
            worker = self.dice.choice(called)
            body, blobs = self.workers[worker].exchange(*self.calls[worker].popleft())
            numbered = {next(self._numbers): blob for blob in blobs}
            self.blobs |= numbered
            self.cluster.receive(worker, body, list(numbered))


def stand_in_for_ray(monkeypatch, meddle=lambda transport: None):
    """Returns the list of the transports that runs go on to make."""
    transports = []

    class Session(RaySession):
        @contextmanager
        def open_engine(self, config, files, longest_prompt):
            cluster = open_cluster(config, files, longest_prompt, threads=1)
            counts = self._config.cluster
            transports.append(Transport(cluster, counts, meddle))
            yield RemoteEngine(cluster, transports[-1], counts.samplers, counts.trainers)

    monkeypatch.setattr(driver, "RaySession", Session)
    return transports
