import json

import numpy as np
import pytest
from commands import halfbyte
from support import open_engine, train, untimed, weights

import halfbyte as hb
from halfbyte import _core
from halfbyte._bench.model import QWEN3_30B_A3B

GIB = 2**30
LEAN_KEYS = ["lean_gradients", "lean_first_moment", "lean_masters", "lean_second_moment"]
LEAN = {f"optimizer.{key}": "on" for key in LEAN_KEYS} | {"engine.offload": "on"}
LEANER = LEAN | {"optimizer.leaner_gradients": "on"}
QWEN3_4B = QWEN3_30B_A3B | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


@pytest.fixture
def plan(tmp_path):
    def run(*flags, shape=QWEN3_30B_A3B):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        return halfbyte("plan", "--model", tmp_path, "--max-tokens=7168", *flags)

    return run


def total(result, prefix, place):
    return sum(
        line["bytes"]
        for line in result["lines"]
        if line["name"].startswith(prefix) and line["place"] == place
    )


def test_the_30b_model_fits_an_h200(plan):
    result = json.loads(plan("--device-memory=139", "--host-memory=123", "--json").stdout)
    assert total(result, "weights", "device") == pytest.approx(25.5e9, rel=0.01)
    assert total(result, "gradients: experts", "device") == pytest.approx(2 * 29.0e9, rel=0.01)
    assert total(result, "", "device") == result["device_bytes"] <= 139 * GIB
    assert total(result, "", "host") == result["offloaded_bytes"] <= 120 * GIB
    assert result["kv_tokens"] > 200_000
    assert result["decode_speedups"][1]["speedup"] == pytest.approx(6300 / 2950, rel=0.02)


def test_the_30b_model_fits_an_h100_and_its_cache_borrows_from_training(plan):
    result = json.loads(plan("--device-memory=79", "--host-memory=123", "--json").stdout)
    assert result["leaner_gradients"]
    assert total(result, "gradients: experts", "device") == pytest.approx(29.0e9 * 34 / 32, rel=0.01)
    assert total(result, "", "device") == result["device_bytes"] <= 79 * GIB
    assert result["kv_tokens"] * 96 * 1024 > 0.9 * result["shared_bytes"] > 30 * GIB


def test_a_long_step_offloads_more_state_rather_than_recompute(plan):
    def planned(*flags):
        machine = ["--device-memory=79", "--host-memory=123", "--json"]
        return json.loads(plan(*machine, *flags, shape=QWEN3_30B_A3B | {"num_hidden_layers": 12}).stdout)

    long, recomputing, short = (
        planned(),
        planned("--set=engine.recompute=on"),
        planned("--prompts=1", "--group=2"),
    )
    assert (long["recompute"], short["recompute"]) == ("inputs", "on")
    assert long["offloaded_bytes"] > recomputing["offloaded_bytes"]
    assert long["kv_tokens"] >= recomputing["kv_tokens"] and long["device_bytes"] <= 79 * GIB


def test_more_memory_never_buys_a_leaner_plan(plan):
    def leanness(device, host):
        result = json.loads(plan(f"--device-memory={device}", f"--host-memory={host}", "--json").stdout)
        return [result[key] for key in reversed(LEAN_KEYS)]

    plans = [leanness(*sizes) for sizes in [(139, 128), (139, 256), (139, 512), (288, 512)]]
    assert plans == sorted(plans, reverse=True)
    assert all(plans[0]) and not any(plans[-1])


def test_what_cannot_fit_is_refused_with_its_shortfall(plan):
    result = plan("--device-memory=78", "--set=algorithm.log_kl=true")
    assert result.returncode == 2
    assert "GiB short of memory" in result.stderr and "algorithm.log_kl" in result.stderr


@pytest.mark.parametrize(("more", "helps"), [([], False), (["--set=optimizer.lean_first_moment=off"], True)])
def test_sgd_is_advised_only_where_it_takes_less(plan, more, helps):
    result = plan("--device-memory=64", "--host-memory=128", *more)
    assert "short of memory" in result.stderr
    assert ("optimizer.kind to sgd" in result.stderr) == helps


def test_under_staleness_the_cache_is_starved_only_as_a_last_resort_and_with_a_warning(plan):
    for gib in (79, 96, 100, 104, 110):
        result = plan(f"--device-memory={gib}", "--host-memory=128", "--max-staleness=8", "--json")
        is_starved = json.loads(result.stdout)["kv_tokens"] < 100_000
        assert is_starved == ("sampling will be slow" in result.stderr) == (gib == 79)


@pytest.mark.skipif(_core.gpu_is_present(), reason="the plan would be for this machine's GPU")
def test_a_model_beyond_this_machine_is_planned_for_an_h200(plan):
    small, large = (plan(f"--host-memory={gib}", "--json") for gib in (128, 1024))
    assert json.loads(small.stdout)["device_capacity"] == 139 * 2**30 and "for an H200" in small.stderr
    assert json.loads(large.stdout)["device_capacity"] == 1024 * 2**30 and not large.stderr
    assert "short of memory" in plan("--host-memory=128", "--device=cpu").stderr
    assert "no GPU to measure" in plan("--device=cuda").stderr


def test_a_dense_model_fits_a_small_card_and_is_told_what_to_expect(plan):
    printed = plan("--device-memory=24", shape=QWEN3_4B).stdout
    assert "gradients: MLPs" in printed and "The speed-up is small" in printed


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tiny_model, tmp_path):
    with pytest.raises(hb.InputError, match=r"short of memory.*engine\.device_memory_gib"):
        train(tiny_model, tmp_path / "run", set={"engine.device_memory_gib": 0.001})


def test_rebuilt_inputs_give_the_same_gradient_from_less_memory(tiny_model, device):
    def backpropagate(recompute):
        settings = {"engine.device": device, "engine.recompute": recompute}
        engine = open_engine(tiny_model, settings, training=True, poison=True)
        engine.accumulate_likelihood([[1, 2, 3], [4, 5]], [list(range(40)), [7, 8]])
        inputs = [name for name in engine.scorer_buffers() if "mlp_input" in name or ".hidden" in name]
        return engine.gradients(), [name for name in inputs if name.startswith("layers.")]

    (kept, saved), (rebuilt, still_saved) = backpropagate("off"), backpropagate("inputs")
    assert saved and not still_saved
    assert all(np.array_equal(kept[name], rebuilt[name]) for name in kept)


def test_int8_gradients_are_near_the_exact_ones(tiny_model, device):
    def accumulated(settings):
        engine = open_engine(tiny_model, settings | {"engine.device": device}, training=True, poison=True)
        for first in range(4):
            engine.accumulate_likelihood([[first, 2, 3]], [list(range(first, 60))])
        return np.concatenate(
            [each.ravel() for name, each in engine.gradients().items() if ".experts." in name]
        )

    exact, lean = accumulated({}), accumulated(LEANER)
    assert 0.002 < np.linalg.norm(lean - exact) / np.linalg.norm(exact) < 0.03


def test_offloading_changes_no_bit(tiny_model, tmp_path, device):
    for place in ("on", "off"):
        train(tiny_model, tmp_path / place, device=device, set={"engine.offload": place})
    assert (
        weights(tmp_path / "on")
        == weights(tmp_path / "off")
        != (tiny_model / "model.safetensors").read_bytes()
    )


@pytest.mark.parametrize("lean", [LEAN, LEANER], ids=["lean", "leaner"])
def test_lean_state_resumes_to_the_same_bytes(tiny_model, tmp_path, device, lean):
    settings = {"device": device, "set": lean | {"engine.micro_batch_tokens": 32}}
    whole = train(tiny_model, tmp_path / "whole", steps=6, **settings)
    train(tiny_model, tmp_path / "parts", steps=3, **settings)
    parts = train(tiny_model, tmp_path / "parts", steps=6, resume=True, **settings)
    assert untimed(parts) == untimed(whole)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert {row["logprob_diff_max"] for row in whole} == {0}


@pytest.mark.parametrize(
    "first, second", [(LEAN, {}), ({}, LEAN), ({}, LEANER)], ids=["from-lean", "to-lean", "to-leaner"]
)
def test_a_checkpoint_resumes_under_another_encoding(tiny_model, tmp_path, first, second):
    """The step after resuming must be the one that the saved moments give, and not a fresh optimizer's."""
    from halfbyte import _core

    def resume(settings, step_from=True):
        engine = open_engine(tiny_model if step_from else checkpoint, settings, training=True)
        if step_from:
            _core.Loop(engine, _core.Curriculum(24, 16)).resume(checkpoint)
        before = engine.masters()
        engine.supervise([[1, 2, 3]], [[4, 5, 6]], 1e-3)
        experts = [name for name in before if ".experts." in name]
        after = engine.masters()
        return [np.concatenate([values[name].ravel() for name in experts]) for values in (before, after)]

    def cosine(a, b):
        return np.dot(a[1] - a[0], b[1] - b[0]) / np.linalg.norm(a[1] - a[0]) / np.linalg.norm(b[1] - b[0])

    train(tiny_model, tmp_path / "run", steps=8, set=first)
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    same, converted, fresh = resume(first), resume(second), resume(second, step_from=False)
    np.testing.assert_allclose(converted[0], same[0], rtol=2**-16)
    assert cosine(same, converted) > 0.8 > 2 * cosine(same, fresh)
