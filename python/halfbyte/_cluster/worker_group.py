"""A cluster's workers as Ray actors: places them, makes their calls, and replaces lost samplers."""

import itertools
import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import halfbyte
from halfbyte import _core
from halfbyte._cluster import actors
from halfbyte._cluster.engine import TrainerLost
from halfbyte._config.sections import ClusterSettings
from halfbyte._errors import InputError

_log = logging.getLogger("halfbyte")

_WARN_AFTER_SECONDS = 20.0
_LONGEST_POLL_SECONDS = 1.0


@dataclass(eq=False)
class _Member:
    actor: Any
    is_trainer: bool
    worker: int | None = None
    """The cluster's number for it. A sampler gets one when it has opened."""

    address: str = ""
    """Empty until it has opened."""

    replies: deque[Any] = field(default_factory=deque)
    deadline: float = math.inf
    """For the first of `replies`. Waiting for room in the cluster, and opening, have none."""

    def __str__(self) -> str:
        role = "trainer" if self.is_trainer else "sampler"
        return f"{role} {self.worker} on {self.address}" if self.address else f"a new {role}"


class RayWorkerGroup:
    """Ray retries nothing here: the cluster knows what a lost worker had, and asks for it again."""

    def __init__(
        self, cluster: _core.Cluster, settings: ClusterSettings, resources: dict[str, float]
    ) -> None:
        self._cluster, self._settings, self._resources = cluster, settings, resources
        self._members: list[_Member] = []
        self._blobs: dict[int, Any] = {}
        self._blob_numbers = itertools.count()
        self._samplers_lost = 0
        self._samplers_refused = 0
        self._last_poll = time.monotonic()
        self._failure: Exception | None = None
        self._warning_due = math.inf

    def __enter__(self) -> Self:
        # Trainers are of no use one by one, and are faster close together.
        self._group = ray.util.placement_group([self._resources] * self._settings.trainers, strategy="PACK")
        return self

    def __exit__(self, *_: object) -> None:
        for member in self._members:
            ray.kill(member.actor)
        ray.util.remove_placement_group(self._group)

    def start(self, setup: actors.TrainerSetup) -> None:
        """Waits for the trainers. Each sampler joins when Ray finds room for it, be that hours later."""
        if not self._group.wait(_WARN_AFTER_SECONDS):
            _log.warning(f"waiting for room for {self._settings.trainers} trainers, {self._room()}")
            ray.get(self._group.ready())
        for rank in range(self._settings.trainers):
            strategy = PlacementGroupSchedulingStrategy(self._group, rank)
            self._launch(actors.Trainer, setup, scheduling_strategy=strategy).worker = rank
        while self._cluster.awaits_kernels:
            self._wait_for_trainers()
            self.poll(_LONGEST_POLL_SECONDS)
        for _ in range(self._settings.samplers):
            self._launch(actors.RolloutWorker, self._cluster.spec)
        self._wait_for_trainers()

    def _wait_for_trainers(self) -> None:
        while not all(member.address for member in self._members if member.is_trainer):
            self._take_replies(_LONGEST_POLL_SECONDS)

    @property
    def awaits_replies(self) -> bool:
        return any(member.replies and member.address for member in self._members)

    def note_progress(self) -> None:
        for _ in range(self._samplers_refused):
            self._launch(actors.RolloutWorker, self._cluster.spec)
        self._samplers_lost = self._samplers_refused = 0

    def poll(self, timeout: float) -> None:
        if self._failure:  # Whatever waits for the failed worker would wait for ever.
            raise self._failure
        try:
            self._make_calls()
            if self._take_replies(timeout):
                self._make_calls()
        except (InputError, TrainerLost) as failure:
            self._failure = failure
            raise

    def _launch(self, kind: type, argument: object, **options: Any) -> _Member:
        room = {"num_cpus": self._resources.get("CPU", 0), "num_gpus": self._resources.get("GPU", 0)}
        actor = ray.remote(kind).options(**room, **options, enable_task_events=False).remote()
        member = _Member(actor, kind is actors.Trainer)
        member.replies.append(member.actor.open.remote(halfbyte.__version__, argument))
        self._members.append(member)
        self._warning_due = time.monotonic() + _WARN_AFTER_SECONDS
        return member

    def _make_calls(self) -> None:
        for call in self._cluster.take_calls():
            member = next(member for member in self._members if member.worker == call.worker)
            if not member.replies:
                member.deadline = time.monotonic() + self._settings.timeout
            blobs = (self._blobs[number] for number in call.blobs)
            member.replies.append(member.actor.exchange.remote(call.body, *blobs))
        for number in self._cluster.take_released():
            del self._blobs[number]

    def _take_replies(self, timeout: float) -> bool:
        """Returns whether anything happened."""
        owed = {member.replies[0]: member for member in self._members if member.replies}
        now = time.monotonic()
        # The time that the driver was away, stopped or busy, counts against no worker.
        away, self._last_poll = now - self._last_poll - 2 * _LONGEST_POLL_SECONDS, now
        for member in self._members:
            member.deadline += max(away, 0)
        ready, _ = ray.wait(list(owed), timeout=timeout) if owed else ([], [])
        if ready and len(owed) > 1:
            ready, _ = ray.wait(list(owed), num_returns=len(owed), timeout=0)
        late = [member for reply, member in owed.items() if member.deadline < now and reply not in ready]
        for reply in ready:
            self._take_reply(owed[reply])
        for member in late:
            self._lose(member, f"it has not answered for {self._settings.timeout:g} s (cluster.timeout)")
        if now > self._warning_due:
            self._warning_due = math.inf
            if missing := sum(not member.address and not member.is_trainer for member in self._members):
                _log.warning(
                    f"{missing} of {self._settings.samplers} samplers have yet to join, {self._room()}"
                )
        return bool(ready or late)

    def _take_reply(self, member: _Member) -> None:
        try:
            reply = ray.get(member.replies.popleft())
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, InputError):
                self._take_refusal(member, str(cause))
            else:
                self._lose(member, str(cause).strip())
            return
        member.deadline = time.monotonic() + self._settings.timeout
        if member.worker is None:
            member.worker = self._cluster.join_sampler()
        if not member.address:
            member.address = reply
            _log.info(f"{member} has joined")
            return
        body, blobs = reply
        numbered = {next(self._blob_numbers): blob for blob in blobs}
        self._blobs |= numbered
        self._cluster.receive(member.worker, body, list(numbered))

    def _take_refusal(self, member: _Member, reason: str) -> None:
        """A run that has samplers outlives a new one that cannot open, as on a GPU that is not yet free."""
        if member.is_trainer or member.address:
            raise InputError(f"{member}: {reason}") from None
        if not any(other.address and not other.is_trainer for other in self._members):
            self._lose(member, reason)
            return
        ray.kill(member.actor)
        self._members.remove(member)
        self._samplers_refused += 1
        _log.warning(f"{member} cannot open: {reason}\nAnother is tried after the next step.")

    def _lose(self, member: _Member, reason: str) -> None:
        message = f"{member} is lost: {reason}"
        if member.is_trainer:
            raise TrainerLost(message)
        ray.kill(member.actor)
        self._members.remove(member)
        if member.worker is not None:
            self._cluster.lose_sampler(member.worker)
        self._samplers_lost += 1
        if self._samplers_lost > self._settings.max_restarts * self._settings.samplers:
            raise InputError(
                f"{message}\nSince the last step that makes {self._samplers_lost}, which is more than "
                "cluster.max_restarts allows; mend the cause, and go on with --resume"
            )
        _log.warning(f"{message.splitlines()[0]}\nIts prompts are issued again, and another is started.")
        self._launch(actors.RolloutWorker, self._cluster.spec)

    def _room(self) -> str:
        ((name, amount),) = self._resources.items()
        return f"at {amount:g} {name} each; the cluster has {ray.available_resources().get(name, 0):g} free"
