"""How a worker group answers its samplers' troubles, with Ray mocked: each reply is a value or an error."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import halfbyte as hb
from halfbyte._config.sections import ClusterSettings

worker_group = pytest.importorskip("halfbyte._cluster.worker_group", exc_type=ImportError)


class Refused(worker_group.RayTaskError):
    def __init__(self):
        self.cause = hb.InputError("no room for the weights")


class Stage:
    """Samplers open with the given replies, in turn, and never answer a call."""

    def __init__(self, monkeypatch, openings):
        self.now, self.openings, self.launched = 0.0, iter(openings), 0
        ray = Mock(get=self._get, wait=self._wait)
        ray.remote.return_value.options.return_value.remote = self._launch
        monkeypatch.setattr(worker_group, "ray", ray)
        monkeypatch.setattr(worker_group, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.cluster = Mock(take_calls=list, take_released=list, join_sampler=itertools.count().__next__)
        settings = ClusterSettings("auto", samplers=2, timeout=60, max_restarts=1)
        self.workers = worker_group.RayWorkerGroup(self.cluster, settings, {"CPU": 1})
        for _ in range(2):
            self.workers._launch(worker_group.actors.RolloutWorker, b"")

    def _launch(self):
        self.launched += 1
        return Mock(**{"open.remote.return_value": next(self.openings), "exchange.remote.return_value": None})

    def _wait(self, replies, **options):
        return [reply for reply in replies if reply is not None], []

    def _get(self, reply):
        if isinstance(reply, Exception):
            raise reply
        return reply


def test_a_run_outlives_a_sampler_that_cannot_open(monkeypatch, caplog):
    stage = Stage(monkeypatch, ["a", Refused(), "b"])
    stage.workers.poll(0)
    assert "no room for the weights" in caplog.text and stage.launched == 2
    stage.workers.note_progress()
    assert stage.launched == 3


def test_a_run_whose_samplers_all_cannot_open_says_why(monkeypatch):
    stage = Stage(monkeypatch, [Refused() for _ in range(9)])
    with pytest.raises(hb.InputError, match="no room for the weights"):
        for _ in range(9):
            stage.workers.poll(0)


def test_a_driver_that_was_away_blames_no_worker(monkeypatch):
    stage = Stage(monkeypatch, "abc")
    stage.workers.poll(0)
    stage.cluster.take_calls = Mock(
        side_effect=itertools.chain([[Mock(worker=0, blobs=[])]], itertools.repeat([]))
    )
    for pause in [0, 1000, *[1] * 50]:
        stage.now += pause
        stage.workers.poll(0)
    stage.cluster.lose_sampler.assert_not_called()
    for _ in range(20):
        stage.now += 1
        stage.workers.poll(0)
    stage.cluster.lose_sampler.assert_called_once_with(0)


def test_samplers_start_with_the_trainers_choice_of_kernels(monkeypatch):
    stage = Stage(monkeypatch, "abcde")
    workers, cluster, launched = stage.workers, stage.cluster, []
    cluster.awaits_kernels, cluster.spec = True, "auto"

    def settle():
        cluster.awaits_kernels, cluster.spec = False, "fp4"
        return []

    cluster.take_calls = settle
    launch = workers._launch
    workers._launch = lambda kind, argument, **more: (
        launched.append(argument) or launch(kind, argument, **more)
    )
    with workers:
        workers.start("setup")
    assert launched == ["setup", "fp4", "fp4"]
