"""The sampler's log-probs equal the trainer's, bit for bit, whatever else the engine is doing."""

import numpy as np
import pytest
from support import make_adapter, open_engine, sampling, train

from halfbyte import _core

RECIPES = ["nvfp4", "mxfp8", "bf16"]
# With the last layer kept, an adapter then lies beside weights of all three formats.
EIGHT_BIT = {"recipe.eight_bit": ["layers.[01].self_attn"]}
SAMPLING = sampling(max_tokens=40, temperature=0.9, ignore_eos=True)

_generator = np.random.default_rng(0)
_STEM = _generator.integers(256, size=150).tolist()
PROMPTS = [
    _STEM[:shared] + _generator.integers(256, size=own).tolist()
    for shared, own in [(0, 1), (0, 13), (0, 64), (0, 65), (150, 3), (150, 40), (70, 57)]
]
PROMPTS += [PROMPTS[1], PROMPTS[1], PROMPTS[5]]


def bits(rollouts):
    return [(rollout.response, rollout.log_probs.tobytes()) for rollout in rollouts]


def scored(engine, prompts, rollouts):
    responses = [rollout.response for rollout in rollouts]
    scores = engine.score(prompts, responses, 0.9)
    return [(response, score.tobytes()) for response, score in zip(responses, scores, strict=True)]


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return {"lora.adapter": str(make_adapter(tiny_model, tmp_path_factory.mktemp("adapter")))}


@pytest.fixture(scope="module", params=[*RECIPES, "adapter"])
def setup(request, tiny_model, adapter, device):
    """A function that opens an engine under further settings, and what a plain engine samples."""

    def open_with(settings=None, **options):
        base = {"engine.device": device}
        base |= (adapter | EIGHT_BIT) if request.param == "adapter" else {"recipe.preset": request.param}
        return open_engine(tiny_model, base | (settings or {}), **options)

    return open_with, bits(open_with().generate(PROMPTS, SAMPLING))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"engine.prefill_tokens": 7, "engine.micro_batch_tokens": 1},
        {"engine.max_sequences": 3, "engine.micro_batch_tokens": 300},
        {"engine.prefix_cache": False},
        {"engine.threads": 1},
        {"engine.threads": 3},
    ],
    ids=str,
)
def test_holds_under_any_chunking_and_thread_count(setup, settings):
    open_with, expected = setup
    engine = open_with(settings)
    rollouts = engine.generate(PROMPTS, SAMPLING)
    assert bits(rollouts) == expected
    assert scored(engine, PROMPTS, rollouts) == expected


def test_holds_without_batch_mates(setup):
    open_with, expected = setup
    engine = open_with({"engine.prefix_cache": False})
    for prompt, wanted in zip(PROMPTS[:7], expected, strict=False):
        rollouts = engine.generate([prompt], SAMPLING)
        assert bits(rollouts) == scored(engine, [prompt], rollouts) == [wanted]


def test_holds_through_preemption(setup):
    open_with, expected = setup
    engine = open_with({"engine.kv_tokens": 384})
    assert bits(engine.generate(PROMPTS, SAMPLING)) == expected
    assert engine.sampler_counters()["preemptions"] > 0


def test_holds_on_prefix_hits(setup):
    open_with, expected = setup
    engine = open_with()
    engine.generate(PROMPTS, SAMPLING, seed=1)
    before = engine.sampler_counters()["cached_tokens"]
    assert bits(engine.generate(PROMPTS, SAMPLING)) == expected
    assert engine.sampler_counters()["cached_tokens"] > before


def test_holds_in_poisoned_memory(setup):
    open_with, expected = setup
    engine = open_with(poison=True, training=True)
    rollouts = engine.generate(PROMPTS, SAMPLING)
    assert bits(rollouts) == scored(engine, PROMPTS, rollouts) == expected
    engine.accumulate_likelihood(PROMPTS, [rollout.response for rollout in rollouts])
    assert all(np.isfinite(gradient).all() for gradient in engine.gradients().values())


@pytest.mark.parametrize("kernels", _core.cpu_kernel_families())
def test_holds_on_every_instruction_set(tiny_model, adapter, kernels):
    engine = open_engine(tiny_model, adapter, kernels=kernels)
    rollouts = engine.generate(PROMPTS[:4], SAMPLING)
    assert bits(rollouts) == scored(engine, PROMPTS[:4], rollouts)


@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        ({"recipe.preset": "nvfp4-baseline"}, True),
        ({"recipe.activation_scope": "none"}, True),
        ({"recipe.quantize_attention": True}, True),
        ({"recipe.weight_blocks": "16x16"}, True),
        ({"recipe.activation_scope": "tensor"}, False),
    ],
    ids=str,
)
def test_needs_only_that_tokens_share_no_scale(tiny_model, device, settings, holds):
    engine = open_engine(tiny_model, {"engine.device": device, **settings})
    rollouts = engine.generate(PROMPTS, SAMPLING)
    assert (bits(rollouts) == scored(engine, PROMPTS, rollouts)) == holds


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_checks_every_token(tiny_model, tmp_path, device, recipe):
    rows = train(tiny_model, tmp_path, recipe=recipe, device=device, set={"sampling.temperature": 0.8})
    assert len(rows) == 4
    for row in rows:
        assert row["tokens_checked"] == row["tokens"] > 0
        assert row["logprob_diff_max"] == row["logprob_diff_mean"] == 0
        assert row["grad_norm"] > 0


def test_of_the_dead_groups_only_a_keyed_sample_is_checked(tiny_model, tmp_path):
    def dead(response):
        return 1.0

    for row in train(tiny_model, tmp_path, reward=dead, prompts=24, group=8, max_tokens=200, steps=2):
        assert row["tokens"] / 8 <= row["tokens_checked"] < row["tokens"] / 4
        assert row["logprob_diff_max"] == 0 < row["entropy"]


def test_a_run_reports_a_broken_promise(tiny_model, tmp_path, device, caplog):
    rows = train(tiny_model, tmp_path, device=device, set={"recipe.activation_scope": "tensor"})
    assert all(row["logprob_diff_max"] > 0 for row in rows)
    assert "lets batch mates change a token" in caplog.text
    assert "log-probs differ" in caplog.text


@pytest.mark.parametrize(("sampler", "trainer"), [("nvfp4", "bf16"), ("bf16", "mxfp8")])
def test_a_trainer_may_have_another_format(tiny_model, tmp_path, device, sampler, trainer):
    def opened(folder, recipe, **options):
        return open_engine(folder, {"engine.device": device, "recipe": recipe}, **options)

    engine = opened(tiny_model, {"preset": sampler, "trainer_format": trainer}, training=True)
    engine.supervise(PROMPTS, [[1, 2, 3]] * len(PROMPTS), 1e-2)
    engine.save_model(tmp_path)
    rollouts = engine.generate(PROMPTS, SAMPLING)
    assert bits(rollouts) == bits(opened(tmp_path, {"preset": sampler}).generate(PROMPTS, SAMPLING))
    expected = scored(opened(tmp_path, {"preset": trainer}), PROMPTS, rollouts)
    assert scored(engine, PROMPTS, rollouts) == expected != bits(rollouts)


@pytest.mark.parametrize(("format", "holds"), [("bf16", False), ("nvfp4", True)])
def test_a_run_warns_of_a_trainer_in_another_format(tiny_model, tmp_path, device, caplog, format, holds):
    rows = train(tiny_model, tmp_path, device=device, set={"recipe.trainer_format": format})
    assert all(row["tokens_checked"] > 0 and (row["logprob_diff_max"] == 0) == holds for row in rows)
    assert ("trains in bf16 what was sampled in nvfp4" in caplog.text) != holds


def test_no_cached_prefix_outlives_an_update(tiny_model, tmp_path, device):
    engine = open_engine(tiny_model, {"engine.device": device}, training=True)
    before = bits(engine.generate(PROMPTS, SAMPLING))
    engine.supervise(PROMPTS, [[1, 2, 3]] * len(PROMPTS), 1e-2)
    engine.save_model(tmp_path)
    fresh = open_engine(tmp_path, {"engine.device": device})
    assert bits(engine.generate(PROMPTS, SAMPLING)) == bits(fresh.generate(PROMPTS, SAMPLING)) != before


@pytest.mark.parametrize("length", [13, 70])
def test_recorded_routes_equal_those_of_one_whole_pass(tiny_model, device, length):
    engine = open_engine(tiny_model, {"engine.device": device, "engine.prefill_tokens": 8})
    engine.record_routes()
    prompt = _STEM[:length]
    (first,) = engine.generate([prompt], SAMPLING)
    prompt = [*prompt, *first.response, 5, 6, 7]
    (second,) = engine.generate([prompt], SAMPLING)

    engine.score([prompt], [second.response])
    rows, buffers = len(prompt) + len(second.response) - 1, engine.scorer_buffers()
    whole = np.stack([buffers[f"layers.{layer}.chosen"][:rows] for layer in range(4)], axis=1)
    assert np.array_equal(second.routes, whole.ravel())
    assert np.array_equal(first.routes, whole[: length + len(first.response) - 1].ravel())
