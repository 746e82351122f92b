import json
import math
import statistics

import numpy as np
import pytest
from support import PROMPTS, SMALL_RUN, low_tokens, make_model, read_rows, train, weights

import halfbyte as hb
from halfbyte._demo.model import write_description

LEARNING = {"steps": 12, "prompts": 4, "group": 16, "max_tokens": 4, "lr": 5e-3}


def gain(rows):
    return statistics.fmean(row["reward"] for row in rows[-3:]) - rows[0]["reward"]


def test_the_evaluation_at_the_start_can_be_left_out(tiny_model, tmp_path):
    evaluation = {"eval.source": ["Unseen"], "eval.every": 2, "eval.at_start": False}
    flags = {**SMALL_RUN, "steps": 3, "set": evaluation}
    summary = hb.train(model=tiny_model, data=PROMPTS, reward=low_tokens, out=tmp_path, **flags)
    assert [row["step"] for row in read_rows(tmp_path / "eval.jsonl")] == [2, 3]
    assert summary["eval_before"] is None
    assert f"{summary['eval_after']:.3f} at the end" in (tmp_path / "model/README.md").read_text()


def test_a_run_leaves_a_readable_folder_and_a_model_that_has_learned(tiny_model, tmp_path, device, request):
    evaluation = {"eval.source": [f"Unseen {n}" for n in range(8)], "eval.samples": 16, "eval.every": 5}
    flags = {**SMALL_RUN, **LEARNING, "device": device, "set": evaluation}
    summary = hb.train(model=tiny_model, data=PROMPTS, reward=low_tokens, out=tmp_path, **flags)

    assert json.loads((tmp_path / "summary.json").read_text()) == {"format_version": 1, **summary}
    assert summary["eval_after"] > summary["eval_before"] + 0.2
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 13))
    documented = (request.config.rootpath / "docs" / "metrics.md").read_text()
    names = [name.replace("low_tokens", "NAME") for name in [*rows[0], *summary]]
    assert [name for name in names if f"`{name}`" not in documented] == []

    evaluations = read_rows(tmp_path / "eval.jsonl")
    assert [row["step"] for row in evaluations] == [0, 5, 10, 12]
    completions = read_rows(tmp_path / "eval" / "step-000012.jsonl")
    assert np.mean([row["rewards"] for row in completions]) == pytest.approx(evaluations[-1]["avg@16"])
    assert [len(row["completions"]) for row in read_rows(tmp_path / "samples.jsonl")] == [16] * 12

    trained, saved, start = (
        hb.Policy.load(folder, device=device).generate(["Unseen"] * 64, max_tokens=4)
        for folder in (tmp_path / "model", tmp_path / "checkpoints" / "step-000012", tiny_model)
    )
    assert [c.logprobs.tobytes() for c in trained] == [c.logprobs.tobytes() for c in saved]
    after, before = (np.mean([low_tokens("", c.tokens) for c in out]) for out in (trained, start))
    assert after > before + 0.2


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm.preset": "dapo", "algorithm.length_penalty": 0},  # It would outweigh the reward.
        {"algorithm.preset": "dr-grpo", "optimizer.kind": "sgd", "optimizer.lr": 1},
        {"algorithm.preset": "gspo", "algorithm.updates_per_batch": 2, "rl.max_staleness": 1},
        {"algorithm.preset": "cispo", "algorithm.updates_per_batch": 2, "optimizer.decay": "cosine"},
        {"algorithm.importance": "mask", "algorithm.replay_routes": True, "rl.max_staleness": 1},
        {"recipe.preset": "nvfp4-baseline", "algorithm.kl_beta": 0.01, "engine.recompute": "on"},
    ],
    ids=str,
)
def test_every_algorithm_learns(tiny_model, tmp_path, device, settings):
    rows = train(tiny_model, tmp_path, device=device, set=settings, **LEARNING)
    assert gain(rows) > 0.15
    assert {row["logprob_diff_max"] for row in rows} - {None} == {0}


def test_a_length_penalty_teaches_brevity(tmp_path, device):
    model = make_model(tmp_path / "model", eos_token_id=list(range(240, 257)))
    rows = train(model, tmp_path / "run", device=device, set={"algorithm.preset": "dapo"}, **LEARNING)
    assert rows[-1]["truncated_fraction"] < rows[0]["truncated_fraction"] / 2


def test_kl_is_measured_from_the_starting_model(tiny_model, tmp_path):
    rows = train(tiny_model, tmp_path, recipe="bf16", set={"algorithm.log_kl": True})
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]


def test_evaluations_threads_and_batch_sizes_do_not_change_a_synchronous_run(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "plain")
    busy = {"eval.source": PROMPTS, "eval.every": 1, "engine.threads": 3, "engine.max_sequences": 3}
    train(tiny_model, tmp_path / "busy", set=busy | {"reward.workers": 2})
    train(tiny_model, tmp_path / "reseeded", seed=1)
    assert weights(tmp_path / "plain") == weights(tmp_path / "busy") != weights(tmp_path / "reseeded")


def test_starts_from_a_config_alone(tmp_path):
    write_description(tmp_path / "empty")
    with pytest.raises(hb.InputError, match="safetensors"):
        train(tmp_path / "empty", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert len(train(tmp_path / "empty", tmp_path / "run", set={"model.random_weights": True})) == 4


def test_a_failed_reward_is_counted_and_never_reaches_the_weights(tiny_model, tmp_path):
    def flaky(response, completion_ids):
        return math.nan if completion_ids[0] % 2 else completion_ids[0] / 256

    rows = train(tiny_model, tmp_path, reward=flaky, group=8)
    assert all(0 < row["rewards_failed"] < 16 and row["grad_norm"] > 0 for row in rows)
    assert all(row["updates_skipped"] == 0 for row in rows)


def beyond_fp32(response, completion_ids):
    return 1e60 * completion_ids[0]


@pytest.mark.parametrize("lean", ["off", "on"])
def test_a_gradient_that_is_not_finite_is_skipped_and_counted(tiny_model, tmp_path, device, caplog, lean):
    settings = {"algorithm.divide_by_std": False, "optimizer.lean_gradients": lean}
    rows = train(tiny_model, tmp_path, reward=beyond_fp32, device=device, set=settings)
    assert [row["updates_skipped"] for row in rows] == [1] * 4
    assert "its update was skipped" in caplog.text
    assert weights(tmp_path) == (tiny_model / "model.safetensors").read_bytes()


def test_refilling_ends_with_a_message(tiny_model, tmp_path):
    with pytest.raises(hb.InputError, match=r"replaced \d+ groups whose rewards were all equal"):
        train(tiny_model, tmp_path, reward=lambda response: 0.35, set={"algorithm.preset": "dapo"})


def test_refilling_replaces_only_the_dead_groups(tiny_model, tmp_path):
    def dead_if_odd(response, ground_truth, completion_ids):
        return 0.0 if int(ground_truth) % 2 else sum(completion_ids)

    settings = {"algorithm.refill": True, "rl.shuffle": False, "log.samples": 2}
    rows = train(tiny_model, tmp_path, reward=dead_if_odd, set=settings)
    assert [row["index"] for row in read_rows(tmp_path / "samples.jsonl")] == list(range(0, 16, 2))
    assert sum(row["groups_refilled"] for row in rows) == 7


def test_warns_that_top_p_biases_the_gradient(tiny_model, tmp_path, caplog):
    (row,) = train(tiny_model, tmp_path, steps=1, set={"sampling.top_p": 0.8})
    assert "biases the gradient" in caplog.text
    assert row["importance_min"] == row["importance_max"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": ["short", "x" * 5000]}, "row 2: the prompt has 5,000 tokens"),
        ({"data": [[1, 2], [300]]}, "row 2: the prompt has the token id 300"),
        ({"data": ["no label"], "reward": "exact"}, "row 1 has no label"),
        ({"data": None}, "no data was given"),
        ({"set": {"eval.every": 2}}, "set eval.source"),
    ],
)
def test_bad_input_is_refused_before_the_folder_is_used(tiny_model, tmp_path, flags, message):
    with pytest.raises(hb.InputError, match=message):
        train(tiny_model, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_logs_to_tensorboard(tiny_model, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rows = train(tiny_model, tmp_path, set={"log.tensorboard": True, "eval.source": PROMPTS[:2]})
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("train/reward")]
    assert logged == [(row["step"], pytest.approx(row["reward"])) for row in rows]
    assert [event.step for event in events.Scalars("eval/avg@1")] == [0, 4]


def test_logs_to_wandb(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    rows = train(tiny_model, tmp_path / "run", set={"log.wandb_project": "test"})
    wandb.teardown()
    (log,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(repr(row["grad_norm"]).encode() in log.read_bytes() for row in rows)
