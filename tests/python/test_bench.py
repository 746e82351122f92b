"""The benchmarks run, check their answers and agree with themselves. No test here judges a time."""

import json

import numpy as np
import pytest
from commands import command
from support import open_engine

from halfbyte import _core


def assume_a_bandwidth():
    """Measuring it copies gigabytes, which one test is enough for."""
    _core.bench_copy = lambda engine: 1e10


@pytest.fixture
def bench(tiny_model, device):
    def run(*arguments, prepare=assume_a_bandwidth):
        flags = ["--model", tiny_model, "--device", device, "--json"]
        result = command(tiny_model, "bench", *arguments, *flags, prepare=prepare)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["rows"]

    return run


def test_experts_counts_the_experts_that_were_hit(bench):
    one, many = bench("experts", "--tokens=1", "--tokens=256", "--no-peers")
    assert one["experts_hit"] == 2 < many["experts_hit"]
    assert many["weight_bytes"] / one["weight_bytes"] == pytest.approx(many["experts_hit"] / 2)
    assert 0 < many["relative_error"] < 0.004


def test_rollout_checks_parity_under_each_recipe(bench):
    rows = bench("rollout", "--batch=3", "--context=32", "--steps=4", "--compare", prepare=None)
    assert [row["recipe"] for row in rows] == ["nvfp4", "bf16", "mxfp8", "without 4/6"]
    assert all(row["tokens_checked"] > 0 and abs(row["context"] - 32) <= 2 for row in rows)
    assert rows[0]["weight_bytes"] < rows[1]["weight_bytes"]


def test_rollout_takes_sequences_of_less_than_a_page(bench):
    assert bench("rollout", "--batch=16", "--context=48", "--steps=2")[0]["tokens_checked"] > 0


def test_routes_can_be_uniform_or_skewed(bench):
    uniform, skewed = (
        bench("train", "--length=400", f"--routes={routes}", "--no-peers")[0]["expert_load"]
        for routes in ("uniform", "skewed")
    )
    assert 1 <= uniform < 1.4 < skewed


def test_an_adapter_is_run_and_counted(bench):
    case = ["rollout", "--batch=1", "--context=32", "--steps=4"]
    (plain,), (adapted,) = bench(*case), bench(*case, "--lora=8")
    assert adapted["tokens_checked"] > 0 and adapted["weight_bytes"] > plain["weight_bytes"]
    (row,) = bench("train", "--sequences=2", "--length=48", "--lora=8")
    assert row["loss_after_update"] < row["loss"]


@pytest.mark.parametrize(("sequences", "length"), [(2, 48), (1, 64)])
def test_train_checks_its_gradient(bench, sequences, length):
    (row,) = bench("train", f"--sequences={sequences}", f"--length={length}", "--no-peers")
    assert row["tokens"] == sequences * length and row["loss_after_update"] < row["loss"]


def test_loop_keeps_its_bounds(bench):
    load = ["--prompts=2", "--group=4", "--median-length=8", "--max-tokens=32", "--steps=4", "--warm-up=1"]
    synchronous, asynchronous = bench("loop", *load)
    assert synchronous["staleness_max"] == 0 < asynchronous["staleness_max"] <= 8
    assert synchronous["logprob_diff_max"] == asynchronous["logprob_diff_max"] == 0


def test_loop_checks_a_trained_adapter_and_copies_only_after_its_peak(tiny_model, monkeypatch):
    from halfbyte._bench import BenchModel, loop

    steps, run_loop = [], _core.bench_loop
    monkeypatch.setattr(_core, "bench_loop", lambda *arguments: steps.extend(run_loop(*arguments)) or steps)
    monkeypatch.setattr(_core, "bench_copy", lambda engine: len(steps))
    model = BenchModel(str(tiny_model), None, "auto", "cpu", ["algorithm.kl_beta=0.01"], 8)
    result = loop.run(model, loop.Load(2, 2, 8, 8, 1, 16), [0], 1, 0)
    assert result["recipe"] == "nvfp4" and result["copy_bytes_per_second"] == 1
    assert steps[0]["kl"] > 0 == result["rows"][0]["logprob_diff_max"]


def test_a_model_without_experts_is_refused(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text()) | {
        "mlp_only_layers": [0],
        "intermediate_size": 64,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = command(
        tmp_path, "bench", "experts", "--model", tmp_path, "--no-peers", prepare=assume_a_bandwidth
    )
    assert result.returncode == 2 and "layers all have experts" in result.stderr


def test_backward_returns_the_products_that_it_times(tiny_model):
    dice = np.random.default_rng(0)
    x, weights, d_y = (dice.integers(-3, 4, shape) for shape in ((2, 5, 32), (2, 24, 32), (2, 5, 24)))
    bits = [
        (np.concatenate(a).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        for a in (x, weights, d_y)
    ]
    _, d_x, d_weights = _core.bench_backward(open_engine(tiny_model), *bits, 2, False)
    assert np.array_equal((d_x.astype(np.uint32) << 16).view(np.float32), (d_y @ weights).ravel())
    assert np.array_equal(d_weights, (d_y.transpose(0, 2, 1) @ x).ravel())
