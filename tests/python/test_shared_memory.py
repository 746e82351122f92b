"""Where memory is short, the KV cache takes turns with the gradients and the trainer's activations."""

import numpy as np
import pytest
from stateful_models import CONFIGS, SMALL
from support import make_model, open_engine, sampling, train, untimed, weights

from halfbyte import _core
from halfbyte._config import load_config

PROMPTS = [[index] * 30 for index in range(64)]
SAMPLING = sampling(max_tokens=40, ignore_eos=True)
FIXED = {"engine.micro_batch_tokens": 128, "engine.prefill_tokens": 128, "engine.recompute": "on"}
FIXED |= {
    f"optimizer.lean_{part}": "off" for part in ("gradients", "first_moment", "masters", "second_moment")
}


def plan_of(model, settings, longest_prompt=1024):
    native = load_config(None, {"model": model}, settings).settings
    return _core.plan(model, native, True, _core.Capacity.free(native), longest_prompt)


def bytes_of(plan, *names):
    return sum(line["bytes"] for line in plan["lines"] if line["name"].startswith(names))


def squeezed(model, device, longest_prompt=1024):
    """Settings under which there is room for all but the cache, and only just."""
    settings = FIXED | {"engine.device": device, "engine.offload": "off", "sampling.max_tokens": 40}
    plan = plan_of(model, settings, longest_prompt)
    cache = bytes_of(plan, "KV cache")
    assert not plan["shared_bytes"]
    return settings, settings | {"engine.device_memory_gib": (plan["device_bytes"] - cache + 2**20) / 2**30}


def test_sampling_between_two_backward_passes_leaves_the_gradient_alone(tiny_model, device):
    """The gap check cannot see this mistake, since the log-probs would stay right."""
    roomy, tight = (
        open_engine(tiny_model, each, training=True, poison=True) for each in squeezed(tiny_model, device)
    )
    assert tight.plan["shared_bytes"]

    def sample(engine):
        rollouts = engine.generate(PROMPTS * 4, SAMPLING)
        return [r.response for r in rollouts[:8]], engine.sampler_counters()["kv_tokens"]

    results = []
    for engine in (roomy, tight):
        cached = []
        for _ in range(2):
            responses, tokens = sample(engine)
            cached.append(tokens)
            engine.accumulate_likelihood(PROMPTS[:8], responses)
        sample(engine)
        gradients = engine.gradients()
        engine.supervise(PROMPTS[:8], responses, 1e-3)
        cached.append(sample(engine)[1])
        results.append((gradients, engine.gradients(), engine.masters()))
    assert cached[0] == cached[2] > cached[1], (
        "the cache borrows the gradients' memory only while none is pending"
    )
    np.testing.assert_equal(results[1], results[0])
    assert not any(gradient.any() for gradient in results[1][1].values())


@pytest.mark.parametrize("more", [{}, {"algorithm.replay_routes": True}], ids=str)
def test_a_run_has_the_same_bytes(tiny_model, tmp_path, device, more, caplog):
    rows = []
    for name, settings in zip(
        ("roomy", "tight"), squeezed(tiny_model, device, longest_prompt=12), strict=True
    ):
        flags = {"device": device, "prompts": 24, "group": 8, "max_tokens": 40, "steps": 2}
        with caplog.at_level("INFO", "halfbyte"):
            rows.append(untimed(train(tiny_model, tmp_path / name, set=settings | more, **flags)))
        assert ("takes turns" in caplog.text) == (name == "tight")
    assert [row["grad_norm"] for row in rows[0]] == [row["grad_norm"] for row in rows[1]]
    assert weights(tmp_path / "roomy") == weights(tmp_path / "tight")


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe", "qwen3_5_moe_text", "gemma3_text", "gpt_oss"])
def test_the_trainer_keeps_what_fits_in_the_caches_room(tmp_path, device, family):
    config = {**SMALL, "model_type": family, "shared_expert_intermediate_size": 32, **CONFIGS.get(family, {})}
    if "layer_types" in config:
        config["layer_types"] = 2 * config["layer_types"]
    model = make_model(tmp_path, **config | {"num_hidden_layers": 4})
    settings = FIXED | {"engine.device": device, "engine.offload": "off", "engine.max_sequences": 1}
    settings |= {"engine.micro_batch_tokens": 1024, "engine.kv_tokens": 1024, "sampling.max_tokens": 8}

    def backpropagate(settings):
        """The gradients, and how many layers keep attention's output alone, and all their outputs."""
        engine = open_engine(model, settings, training=True, poison=True)
        engine.accumulate_likelihood(PROMPTS[:4], [list(range(220))] * 4)
        names = [name.split(".")[1:3] for name in engine.scorer_buffers() if name.startswith("layers.")]
        attending, whole = ({layer for layer, name in names if name == own} for own in ("log_sum", "middle"))
        return engine.gradients(), (len(attending - whole), len(whole))

    expected, kept = backpropagate(settings)
    assert kept == (0, 0)
    plan, larger = plan_of(model, settings), plan_of(model, settings | {"engine.kv_tokens": 2048})
    token_bytes = (bytes_of(larger, "KV cache") - bytes_of(plan, "KV cache")) / 1024
    lacking = bytes_of(plan, "gradients", "trainer's") - bytes_of(plan, "KV cache", "sampler's")
    seen = []
    for share in (0.1, 0.5, 0.7, 0.9, 2):
        tokens = 1024 + (lacking + share * bytes_of(plan, "trainer's")) / token_bytes
        tight = settings | {"engine.kv_tokens": int(tokens)}
        tight["engine.device_memory_gib"] = (plan_of(model, tight)["device_bytes"] - 2**16) / 2**30
        gradients, kept = backpropagate(tight)
        np.testing.assert_equal(gradients, expected)
        seen.append(kept)
    assert seen[0][0] > seen[0][1] == 0 and seen[-1] == (0, 3)
    assert any(0 < whole < 3 for _, whole in seen)
