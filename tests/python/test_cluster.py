"""A cluster's arithmetic and bookkeeping, against the local loop's. test_ray.py adds Ray and a network."""

import dataclasses
import itertools
import json
import sys

import numpy as np
import pytest
import support
from commands import halfbyte
from in_process import stand_in_for_ray

import halfbyte as hb
from halfbyte._cluster.connection import _choose_resources
from halfbyte._cluster.engine import RemoteEngine, TrainerLost
from halfbyte._config import load_config

# Adam would magnify the rounding of gradients that are nearly zero.
SGD = {"optimizer.kind": "sgd", "optimizer.lr": 0.1}
EVERY_GROUP = {"rl.shuffle": False, "log.samples": 100}
MANY_PROMPTS = [{"prompt": f"Question {number}:"} for number in range(400)]
OF_THE_STEP = ("reward", "tokens", "tokens_checked", "logprob_diff_max", "entropy", "loss", "grad_norm")


@pytest.fixture
def transports(monkeypatch):
    return stand_in_for_ray(monkeypatch)


def train(model, out, samplers=2, trainers=1, **flags):
    return support.train(model, out, ray="local", samplers=samplers, trainers=trainers, **flags)


def last_checkpoint(out):
    return sorted((out / "checkpoints").iterdir())[-1]


def masters(folder):
    """All of them, as one vector. The folder is a model's or a checkpoint's."""
    tensors = support.open_engine(folder, training=True).masters()
    return np.concatenate([tensor.ravel() for tensor in tensors.values()])


def update_error(model, out, reference):
    """How far one run's weights are from another's, as a share of how far those have moved."""
    theirs = masters(last_checkpoint(reference))
    return np.linalg.norm(masters(last_checkpoint(out)) - theirs) / np.linalg.norm(theirs - masters(model))


def assert_every_prompt_once(out):
    progress = json.loads((last_checkpoint(out) / "manifest.json").read_text())["progress"]
    trained = [row["index"] for row in support.read_rows(out / "samples.jsonl")]
    assert sorted(trained + progress["unfinished"]) == list(range(progress["next_ticket"]))


@pytest.mark.parametrize("lean", ["off", "on"])
def test_a_lone_trainer_makes_the_local_update(tiny_model, tmp_path, transports, device, lean):
    """On a GPU its gradients, norm and weights all pass through NCCL."""
    run = {"steps": 1, "device": device, "set": SGD | {"optimizer.lean_gradients": lean}}
    (local,) = support.train(tiny_model, tmp_path / "local", **run)
    (row,) = train(tiny_model, tmp_path / "cluster", **run)
    assert row["grad_norm"] > 0
    assert [row[name] for name in OF_THE_STEP] == pytest.approx(
        [local[name] for name in OF_THE_STEP], rel=1e-5
    )
    assert update_error(tiny_model, tmp_path / "cluster", tmp_path / "local") < 1e-4


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("lr", [1e-3, 1e-6])
def test_samplers_get_the_trainers_very_weights(tiny_model, tmp_path, transports, device, recipe, lr):
    rows = train(tiny_model, tmp_path, device=device, recipe=recipe, lr=lr)
    assert all(row["logprob_diff_max"] == 0 and row["tokens_checked"] == row["tokens"] > 0 for row in rows)


def test_a_cluster_reports_every_metric_that_a_local_run_does(tiny_model, tmp_path, transports):
    run = {"steps": 1, "recipe": "fp32", "set": {"algorithm.kl_beta": 0.1}}
    (local,) = support.train(tiny_model, tmp_path / "local", **run)
    (row,) = train(tiny_model, tmp_path / "cluster", trainers=2, **run)
    assert [name for name in local if local[name] is not None and row[name] is None] == []
    assert row["expert_load"] >= 1 and row["updates_skipped"] == 0


def test_small_updates_send_few_bytes(tiny_model, tmp_path, transports):
    small, large = (train(tiny_model, tmp_path / str(lr), steps=2, lr=lr)[-1] for lr in (1e-6, 1e-1))
    assert small["weight_bytes"] < large["weight_bytes"] / 10


def test_a_synchronous_run_ends_with_the_local_bytes(tiny_model, tmp_path, transports):
    run = {"set": {"eval.source": support.PROMPTS[:5], "eval.every": 2, "algorithm.replay_routes": True}}
    support.train(tiny_model, tmp_path / "local", **run)
    train(tiny_model, tmp_path / "cluster", samplers=3, **run)
    state = "checkpoints/step-000004/"
    for name in (
        "model/model.safetensors",
        state + "state.safetensors",
        state + "manifest.json",
        "samples.jsonl",
        "eval/step-000002.jsonl",
    ):
        assert (tmp_path / "cluster" / name).read_bytes() == (tmp_path / "local" / name).read_bytes(), name


@pytest.mark.parametrize(
    ("trainers", "settings", "tolerance"),
    [
        (2, {"recipe.preset": "fp32", "algorithm.preset": "dapo", "algorithm.refill": False}, 1e-4),
        (
            3,
            {
                "recipe.preset": "fp32",
                "algorithm.preset": "gspo",
                "algorithm.updates_per_batch": 2,
                "algorithm.kl_beta": 0.1,
            },
            1e-4,
        ),
        (9, {"recipe.preset": "fp32"}, 1e-4),  # More trainers than rollouts.
        (2, {}, 2e-2),  # A prompt that two trainers share has its BF16 gradient rounded twice.
        (3, {"optimizer.lean_gradients": "on", "optimizer.lean_masters": "on"}, 2e-2),
    ],
)
def test_several_trainers_make_one_trainers_update(
    tiny_model, tmp_path, transports, trainers, settings, tolerance
):
    run = {"steps": 1, "max_tokens": 200, "set": SGD | settings}
    (local,) = support.train(tiny_model, tmp_path / "local", **run)
    (row,) = train(tiny_model, tmp_path / "cluster", trainers=trainers, **run)
    assert row["length_mean"] < row["length_max"], (
        "equal lengths would hide a normalization that is not global"
    )
    expected = pytest.approx([local[name] for name in OF_THE_STEP], rel=tolerance, abs=1e-6)
    assert [row[name] for name in OF_THE_STEP] == expected
    assert update_error(tiny_model, tmp_path / "cluster", tmp_path / "local") < tolerance


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-baseline"])
def test_several_trainers_keep_the_promise_and_save_their_masters(tiny_model, tmp_path, transports, recipe):
    rows = train(tiny_model, tmp_path, trainers=3, recipe=recipe, set={"optimizer.lean_masters": "on"})
    assert all(row["logprob_diff_max"] == 0 and row["tokens_checked"] == row["tokens"] > 0 for row in rows)
    saved, exact = masters(tmp_path / "model"), masters(last_checkpoint(tmp_path))
    np.testing.assert_allclose(saved, exact, rtol=2**-8)
    sizes = [path.stat().st_size for path in last_checkpoint(tmp_path).glob("state*.safetensors")]
    assert len(sizes) == 3 and max(sizes) < 1.3 * min(sizes)


def test_a_checkpoint_resumes_with_any_number_of_trainers(tiny_model, tmp_path, transports):
    run = {"recipe": "fp32", "lr": 1e-4, "set": {"optimizer.epsilon": 1e-4}}
    unbroken = support.train(tiny_model, tmp_path / "local", **run)
    out = tmp_path / "moved"
    support.train(tiny_model, out, steps=1, **run)
    train(tiny_model, out, trainers=3, steps=2, resume=True, **run)
    train(tiny_model, out, trainers=2, steps=3, resume=True, **run)
    rows = support.train(tiny_model, out, ray="", resume=True, **run)
    assert len(transports) == 2
    assert [row["reward"] for row in rows] == [row["reward"] for row in unbroken]
    assert update_error(tiny_model, out, tmp_path / "local") < 1e-3


def test_a_damaged_part_of_a_checkpoint_is_named(tiny_model, tmp_path, transports):
    train(tiny_model, tmp_path, trainers=2, steps=1)
    part = last_checkpoint(tmp_path) / "state-1.safetensors"
    part.write_bytes(part.read_bytes()[:-4] + b"oops")
    with pytest.raises(hb.InputError, match=r"state-1\.safetensors is damaged"):
        train(tiny_model, tmp_path, trainers=3, resume=True)


def losing_samplers():
    """Once a step, one that has rollouts to draw, and so two calls. Now and then, any other."""
    steps_hit = set()

    def meddle(transport):
        busy = [worker for worker in transport.samplers if len(transport.calls[worker]) == 2]
        if busy and transport.steps not in steps_hit:
            steps_hit.add(transport.steps)
        elif transport.dice.random() > 0.05:
            return
        transport.lose_sampler((busy or transport.samplers)[0])
        transport.add_sampler()

    return meddle


def test_lost_samplers_change_nothing(tiny_model, tmp_path, monkeypatch):
    stand_in_for_ray(monkeypatch, losing_samplers())
    support.train(tiny_model, tmp_path / "local", steps=8)
    rows = train(tiny_model, tmp_path / "cluster", steps=8)
    assert sum(row["turns_reissued"] for row in rows) > 0
    assert support.weights(tmp_path / "cluster") == support.weights(tmp_path / "local")


class Counting:
    """Three turns, whose reward would show one that was played twice or not at all."""

    def reset(self, row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return [7, 8], (reply.tokens[0] < 128) * 2**self.turns, self.turns == 3


def test_episodes_outlive_their_samplers(tiny_model, tmp_path, monkeypatch):
    stand_in_for_ray(monkeypatch, losing_samplers())
    run = {"reward": None, "environment": Counting, "max_tokens": 600, "steps": 2}
    support.train(tiny_model, tmp_path / "local", **run)
    rows = train(tiny_model, tmp_path / "cluster", **run)
    assert sum(row["turns_reissued"] for row in rows) > 0 and rows[0]["turns_mean"] > 1
    assert support.weights(tmp_path / "cluster") == support.weights(tmp_path / "local")


@pytest.mark.parametrize(
    "settings", [{}, {"rl.sync_every": 2, "rl.kv_on_update": "recompute"}, {"algorithm.replay_weights": True}]
)
def test_an_asynchronous_run_keeps_its_bound_through_losses(tiny_model, tmp_path, monkeypatch, settings):
    stand_in_for_ray(monkeypatch, losing_samplers())
    rows = train(
        tiny_model,
        tmp_path,
        trainers=2,
        data=MANY_PROMPTS,
        steps=12,
        max_staleness=2,
        set=EVERY_GROUP | settings,
    )
    assert 0 < max(row["staleness_max"] for row in rows) <= 2
    assert sum(row["tokens_probed"] > 0 for row in rows) == 3
    assert any(row["logprob_diff_mean"] for row in rows) != ("algorithm.replay_weights" in settings)
    assert {row["logprob_diff_max"] for row in rows} - {None} == {0}
    assert_every_prompt_once(tmp_path)


def test_a_stalled_sampler_pins_few_blobs_and_catches_up(tiny_model, tmp_path, monkeypatch):
    def stall(transport):
        transport.stalled = {transport.samplers[0]} if 2 <= transport.steps < 16 else set()

    transports = stand_in_for_ray(monkeypatch, stall)
    settings = {"rl.at_bound": "drop", "rl.probe_every": 0, "engine.max_sequences": 4}
    rows = train(tiny_model, tmp_path, steps=20, max_staleness=2, set=settings)
    assert sum(row["groups_dropped"] for row in rows) > 0
    assert transports[0].most_blobs <= 6


def test_a_sampler_that_joins_gets_work(tiny_model, tmp_path, monkeypatch):
    def swap(transport):
        if transport.steps == 2 and len(transport.samplers) == 1:
            transport.add_sampler()
        if transport.steps == 4 and len(transport.samplers) == 2:
            transport.lose_sampler(transport.samplers[0])

    stand_in_for_ray(monkeypatch, swap)
    rows = train(tiny_model, tmp_path, samplers=1, steps=6)
    assert [row["samplers"] for row in rows] == [1, 1, 2, 2, 1, 1]
    assert all(row["logprob_diff_max"] == 0 for row in rows)


def test_a_lost_trainer_restarts_the_run_from_its_checkpoint(tiny_model, tmp_path, monkeypatch):
    def lose_trainer(transport):
        if transport.steps == 3 and len(transports) < 3:
            raise TrainerLost("trainer 0 is lost")

    transports = stand_in_for_ray(monkeypatch, lose_trainer)
    run = {"steps": 8, "save_every": 2, "data": MANY_PROMPTS}
    support.train(tiny_model, tmp_path / "local", **run)
    rows = train(
        tiny_model,
        tmp_path / "cluster",
        set=EVERY_GROUP | {"rl.shuffle": True, "cluster.max_restarts": 1},
        **run,
    )
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert json.loads((tmp_path / "cluster" / "summary.json").read_text())["restarts"] == 2
    assert support.weights(tmp_path / "cluster") == support.weights(tmp_path / "local")


def test_a_restart_keeps_the_rows_of_a_generator(tiny_model, tmp_path, monkeypatch, caplog):
    def lose_trainer(transport):
        if transport.steps == 2 and len(transports) == 1:
            raise TrainerLost("trainer 0 is lost")

    transports = stand_in_for_ray(monkeypatch, lose_trainer)
    assert len(train(tiny_model, tmp_path, data=iter(support.PROMPTS))) == 4
    assert "restarts from the beginning" in caplog.text


def test_a_checkpoint_counts_before_the_evaluation_after_it_ends(tiny_model, tmp_path, monkeypatch):
    seen = []

    def watch(transport):
        if not (tmp_path / "eval" / "step-000002.jsonl").exists():
            seen.extend(tmp_path.glob("checkpoints/*/manifest.json"))

    stand_in_for_ray(monkeypatch, watch)
    train(tiny_model, tmp_path, steps=2, save_every=2, set={"eval.source": MANY_PROMPTS})
    assert seen


def test_a_ready_batch_is_trained_though_no_sampler_is_left_to_probe(tiny_model, tmp_path, monkeypatch):
    def lose_all(transport):
        assert next(calls) < 5000, "the run waits for a sampler"
        if loops and loops[0].is_updating and transport.samplers:
            transport.lose_sampler(transport.samplers[0])

    calls, loops, start_loop = itertools.count(), [], RemoteEngine.start_loop
    monkeypatch.setattr(RemoteEngine, "start_loop", lambda *both: loops.append(start_loop(*both)) or loops[0])
    stand_in_for_ray(monkeypatch, lose_all)
    (row,) = train(tiny_model, tmp_path, samplers=1, steps=1, max_staleness=1)
    assert row["tokens"] > 0 == row["tokens_probed"]


def test_restarts_that_get_no_further_end_the_run(tiny_model, tmp_path, monkeypatch):
    def lose_trainer(transport):
        if transport.steps == 2:
            raise TrainerLost("trainer 0 is lost")

    transports = stand_in_for_ray(monkeypatch, lose_trainer)
    with pytest.raises(hb.InputError, match=r"trainer 0 is lost\n.*2 restarts \(cluster.max_restarts\)"):
        train(tiny_model, tmp_path, set={"cluster.max_restarts": 2})
    assert len(transports) == 3


def test_a_trainers_plan_has_its_share_of_the_state_and_no_cache(tiny_model):
    def lines(*flags):
        plan = json.loads(
            halfbyte("plan", f"--model={tiny_model}", "--device-memory=80", "--json", *flags).stdout
        )
        return lambda name: sum(line["bytes"] for line in plan["lines"] if line["name"].startswith(name))

    alone, shared = lines(), lines("--set=cluster.address=auto", "--set=cluster.trainers=4")
    assert shared("masters") == pytest.approx(alone("masters") / 4, rel=0.1)
    assert shared("gradients") == alone("gradients") and shared("KV cache") == 0 < alone("KV cache")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"samplers": 2}, "need a cluster; add --ray"),
        ({"ray": "local", "trainers": 0}, "cluster.trainers is 0"),
        ({"ray": "local", "trainers": 999}, "can use from 1 to"),
        ({"ray": "local", "set": {"recipe.trainer_format": "bf16"}}, "recipe.trainer_format cannot differ"),
        ({"ray": "ray://head:10001"}, "Ray Client"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(tiny_model, tmp_path, transports, flags, message):
    with pytest.raises(hb.InputError, match=message):
        support.train(tiny_model, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def resources(model, nodes, address="auto", part=slice(3), **settings):
    flags = {"model": model, "ray": address, "samplers": 2}
    return dataclasses.astuple(_choose_resources(load_config(None, flags, settings), nodes))[part]


def test_each_worker_takes_a_card_or_the_cores_that_let_all_fit(tiny_model):
    assert resources(tiny_model, [{"CPU": 8}, {"CPU": 8}, {}]) == ("cpu", 4, {"CPU": 4})
    assert resources(tiny_model, [{"CPU": 8}], engine={"threads": 3}) == ("cpu", 3, {"CPU": 3})
    assert resources(tiny_model, [{"CPU": 8}, {"GPU": 1}]) == ("cuda", 0, {"GPU": 1})
    assert resources(tiny_model, [{"CPU": 6, "GPU": 8}], recipe={"preset": "fp32"}) == ("cpu", 2, {"CPU": 2})
    with pytest.raises(hb.InputError, match="3 in all, and this machine has 1"):
        resources(tiny_model, [{"CPU": 3, "GPU": 1}], "local")


def test_workers_on_one_machine_share_its_memory(tiny_model):
    def cap(*nodes, **engine):
        return resources(
            tiny_model, [{"CPU": 6, "memory": 96 * 2**30} | node for node in nodes], part=3, engine=engine
        )

    assert cap({}) == {"device_memory_gib": 32}
    assert cap({"GPU": 2}, {"GPU": 8}) == {"host_memory_gib": 32}
    assert cap({"GPU": 2}, {"GPU": 1}) == {"host_memory_gib": 48}
    assert cap({"GPU": 1}, {"GPU": 1}) == cap({"GPU": 8}, host_memory_gib=50) == {}


def test_without_ray_the_extra_is_named(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert len(support.train(tiny_model, tmp_path / "local", steps=1)) == 1
    with pytest.raises(hb.InputError, match=r"halfbyte\[ray\]"):
        train(tiny_model, tmp_path / "cluster")
