"""`recipe.kv_format = "int8"`."""

import json

import numpy as np
import pytest
from support import make_model, open_engine, sampling, train

import halfbyte as hb

INT8 = {"recipe.kv_format": "int8"}
PROMPTS = [np.random.default_rng(size).integers(256, size=size).tolist() for size in (1, 63, 250, 250, 700)]


def checked_rounding_error(model, settings):
    """How far INT8 moves the log-probs, after a check that the trainer has the sampler's bits."""
    engine = open_engine(model, settings | INT8, poison=True)
    rollouts = engine.generate(PROMPTS, sampling(max_tokens=12, ignore_eos=True))
    responses, sampled = [r.response for r in rollouts], np.concatenate([r.log_probs for r in rollouts])
    assert np.concatenate(engine.score(PROMPTS, responses)).tobytes() == sampled.tobytes()
    unrounded = np.concatenate(open_engine(model, settings).score(PROMPTS, responses))
    return np.abs(unrounded - sampled).mean()


@pytest.mark.parametrize(
    ("head_dim", "heads", "kv_heads"), [(32, 2, 2), (64, 4, 2), (96, 3, 1), (128, 8, 1), (128, 20, 1)]
)
def test_the_cache_of_codes_gives_the_trainers_bits(tmp_path, device, head_dim, heads, kv_heads):
    shape = {"head_dim": head_dim, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    model = make_model(tmp_path, num_hidden_layers=2, **shape)
    settings = {"engine.device": device, "recipe.preset": "bf16", "engine.prefill_tokens": 200}
    assert 0 < checked_rounding_error(model, settings) < 0.05


def test_keys_and_values_are_rounded_to_nearest_under_a_power_of_two(tiny_model, device):
    def first_layer(settings):
        engine = open_engine(
            tiny_model, {"engine.device": device, "engine.recompute": "off"} | settings, training=True
        )
        engine.accumulate_likelihood([PROMPTS[1]], [[1, 2]])
        return engine.scorer_buffers()["layers.0.kv.values"].reshape(-1, 32)[:64]

    plain = first_layer({})
    scale = 2 ** np.ceil(np.log2(np.abs(plain).max(axis=1, keepdims=True) / 127))
    np.testing.assert_equal(first_layer(INT8), np.rint(plain / scale) * scale + 0)


def test_it_takes_half_the_memory_and_a_scale_for_each_32(tiny_model):
    def cache_bytes(settings):
        lines = open_engine(tiny_model, settings | {"engine.kv_tokens": 1024}).plan["lines"]
        return sum(line["bytes"] for line in lines if line["name"] == "KV cache")

    assert cache_bytes(INT8) * 64 == cache_bytes({}) * 33 > 0


def test_a_run_keeps_a_gap_of_zero_and_its_model_keeps_the_format(tiny_model, tmp_path, device):
    rows = train(tiny_model, tmp_path, device=device, set=INT8)
    assert {row["logprob_diff_max"] for row in rows} == {0}
    assert json.loads((tmp_path / "model" / "halfbyte.json").read_text())["format_version"] == 2
    recorded, same, other = (
        hb.Policy.load(tmp_path / "model", device=device, set=settings)
        .score([[1, 2]], [[3, 4, 5]])[0]
        .tobytes()
        for settings in ({}, INT8, {"recipe.kv_format": "bf16"})
    )
    assert recorded == same != other


def test_it_runs_under_fp32_too(tiny_model, tmp_path):
    rows = train(tiny_model, tmp_path, recipe="fp32", steps=1, set=INT8)
    assert rows[0]["logprob_diff_max"] == 0


def test_heads_that_its_blocks_do_not_divide_are_refused(tmp_path):
    with pytest.raises(hb.InputError, match=r"head_dim is 48.*recipe\.kv_format"):
        open_engine(make_model(tmp_path, head_dim=48), INT8)


@pytest.mark.parametrize("exponent", [-110, -88, 24])
def test_values_of_any_size_keep_the_trainers_bits(tmp_path, device, exponent):
    """The first are below the least scale, and the last near the largest."""
    from safetensors.torch import load_file, save_file

    model = make_model(tmp_path, num_hidden_layers=1)
    tensors = load_file(model / "model.safetensors")
    for name, sign in (("v_proj", 1), ("o_proj", -1)):
        tensors[f"model.layers.0.self_attn.{name}.weight"] *= 2.0 ** (sign * exponent)
    save_file(tensors, model / "model.safetensors")
    settings = {"engine.device": device, "recipe.preset": "bf16"}
    assert (checked_rounding_error(model, settings) < 0.05) == (exponent > -94)
