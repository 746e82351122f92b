"""Gives a cluster the interface of a local engine, by polling its transport wherever a run would wait."""

import logging
import os
from pathlib import Path
from typing import Protocol, TypeAlias

from halfbyte import _core

_log = logging.getLogger("halfbyte")

# Replies and rewards cannot be waited for at once, so while both are due they take short turns.
_SHARED_WAIT_SECONDS = 0.005
_WAIT_SECONDS = 0.1


class TrainerLost(Exception):
    """A cluster has lost state that only a checkpoint can bring back."""


class Transport(Protocol):
    def poll(self, timeout: float) -> None:
        """Makes the cluster's calls and hands it the replies, waiting up to `timeout` for the first."""

    @property
    def awaits_replies(self) -> bool: ...

    def note_progress(self) -> None:
        """A step was completed."""


class RemoteEngine:
    def __init__(self, cluster: _core.Cluster, transport: Transport, samplers: int, trainers: int) -> None:
        """Waits for the trainers to load the model."""
        self.cluster, self.transport = cluster, transport
        self.wait_for_trainers()
        self.settings, self.plan = cluster.settings, cluster.plan
        self.parameters, self.state_bytes = cluster.parameters, cluster.state_bytes
        self.device = f"{cluster.device}, {samplers} sampling and {trainers} training"
        self.gpu_kernels = cluster.gpu_kernels
        for warning in cluster.warnings:
            _log.warning(warning)

    def start_loop(self, curriculum: _core.Curriculum) -> _core.Loop:
        return _Loop(self, curriculum)

    def start_evaluation(
        self, curriculum: _core.Curriculum, sampling: _core.Sampling, samples: int, seed: int
    ) -> _core.Evaluation:
        evaluation = _Evaluation(self.cluster, curriculum, sampling, samples, seed)
        evaluation.engine = self
        return evaluation

    def save_model(self, folder: Path) -> None:
        self.cluster.start_saving_model(folder)
        self.wait_for_trainers()

    def wait_for_trainers(self) -> None:
        while self.cluster.is_busy:
            self.transport.poll(_WAIT_SECONDS)

    def poll_after(self, events: _core.Events, awaits_caller: bool) -> _core.Events:
        """Leaves the events `idle` only if no worker's reply is due, so that the caller may sleep."""
        if events.update is not None:
            self.transport.note_progress()
        if not events.idle or events.done or (awaits_caller and not self.transport.awaits_replies):
            self.transport.poll(0)
        else:
            self.transport.poll(_SHARED_WAIT_SECONDS if awaits_caller else _WAIT_SECONDS)
            events.idle = False
        events.idle &= not self.transport.awaits_replies
        return events


AnyEngine: TypeAlias = _core.Engine | RemoteEngine


class _Evaluation(_core.Evaluation):
    engine: RemoteEngine

    def step(self) -> _core.Events:
        return self.engine.poll_after(super().step(), self.awaits_caller)


class _Loop(_core.Loop):
    def __init__(self, engine: RemoteEngine, curriculum: _core.Curriculum) -> None:
        super().__init__(engine.cluster, curriculum)
        self.engine = engine

    def step(self) -> _core.Events:
        return self.engine.poll_after(super().step(), self.awaits_caller)

    def is_saved(self, wait: bool) -> bool:
        while not (is_saved := super().is_saved(False)) and wait:
            self.engine.transport.poll(_WAIT_SECONDS)
        return is_saved

    def resume(self, folder: str | os.PathLike[str]) -> None:
        super().resume(folder)
        self.engine.wait_for_trainers()
        self.restart_clock()
