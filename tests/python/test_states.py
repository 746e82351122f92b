"""Models whose sequences keep a state besides their pages: for DeltaNet, or for a sliding window."""

import os
from pathlib import Path

import numpy as np
import pytest
from stateful_models import CONFIGS, SMALL, make_stateful_model
from support import make_model, open_engine, sampling, train

from halfbyte import _core

_generator = np.random.default_rng(0)
_STEM = _generator.integers(256, size=330).tolist()
PROMPTS = [
    _STEM[:shared] + _generator.integers(256, size=own).tolist()
    for shared, own in [(0, 1), (0, 13), (0, 64), (0, 65), (330, 3), (150, 70), (150, 50)]
]
PROMPTS += [PROMPTS[1], PROMPTS[1], PROMPTS[5]]
SAMPLING = sampling(max_tokens=70, temperature=0.9, ignore_eos=True)

# A ring is as long as the window and a step's rows, so this makes sequences go round it.
RINGS = {"engine.prefill_tokens": 64}


def bits(rollouts):
    return [(rollout.response, rollout.log_probs.tobytes()) for rollout in rollouts]


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    return make_stateful_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=["nvfp4", "mxfp8", "bf16"])
def setup(request, model, device):
    """A function that opens an engine, and what one samples that has no ring and no prefix cache."""

    def open_with(settings):
        return open_engine(
            model, {"recipe.preset": request.param, "engine.device": device} | settings, poison=True
        )

    plain = open_with({"engine.prefix_cache": False, "sampling.max_tokens": 70})
    return open_with, plain.generate(PROMPTS, SAMPLING)


@pytest.mark.parametrize("tokens", [1, 4096])
def test_the_trainer_has_the_samplers_bits(setup, tokens):
    open_with, expected = setup
    scores = open_with({"engine.micro_batch_tokens": tokens}).score(
        PROMPTS, [r.response for r in expected], 0.9
    )
    assert [score.tobytes() for score in scores] == [rollout.log_probs.tobytes() for rollout in expected]


@pytest.mark.parametrize(
    "settings", [{"engine.prefill_tokens": 7}, RINGS | {"engine.max_sequences": 2}], ids=str
)
def test_chunks_and_batch_mates_change_no_bit(setup, settings):
    open_with, expected = setup
    assert bits(open_with(settings).generate(PROMPTS, SAMPLING)) == bits(expected)


def test_preemption_changes_no_bit(setup):
    open_with, expected = setup
    engine = open_with(RINGS | {"engine.kv_tokens": 512, "sampling.max_tokens": 70})
    assert bits(engine.generate(PROMPTS, SAMPLING)) == bits(expected)
    assert engine.sampler_counters()["preemptions"] > 0


def test_a_prompt_that_comes_again_is_spared_its_whole_pages(setup):
    open_with, expected = setup
    engine = open_with(RINGS)
    engine.generate(PROMPTS[4:5], SAMPLING, seed=1)
    assert bits(engine.generate(PROMPTS[4:5], SAMPLING)) == bits(expected[4:5])
    assert engine.sampler_counters()["cached_tokens"] == 320


def test_a_next_turn_goes_on_from_the_last_whole_page_of_the_response(model, device):
    engine = open_engine(model, {"engine.device": device} | RINGS, poison=True)
    # Only a cache with room for several sequences has states to spare.
    engine.generate([[1], [2], [3], [4]], sampling(max_tokens=500, stop_token_ids=list(range(257))))
    (first,) = engine.generate(PROMPTS[4:5], SAMPLING)
    prompt = [*PROMPTS[4], *first.response, 5, 6, 7]
    (second,) = engine.generate([prompt], SAMPLING)
    assert engine.sampler_counters()["cached_tokens"] == 384
    assert engine.score([prompt], [second.response], 0.9)[0].tobytes() == second.log_probs.tobytes()


def test_a_group_waits_until_each_of_its_samples_can_have_a_state(model):
    engine = open_engine(model, {"engine.kv_tokens": 8192, "engine.prefill_tokens": 2048})
    groups = [[first] * 70 for first in range(8) for _ in range(4)]
    engine.generate(groups, sampling(max_tokens=4, ignore_eos=True))
    assert engine.sampler_counters()["preemptions"] == 0


def test_a_server_keeps_only_a_ring_of_a_long_context(tmp_path):
    def address_space():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    wide = {"model_type": "gemma3_text", "num_hidden_layers": 6, "head_dim": 512, "sliding_window": 1024}
    engine = open_engine(make_model(tmp_path, **SMALL | wide | {"max_position_embeddings": 2**17}))
    before = address_space()
    _core.Service(engine, 1, False)
    every_layers_pages = 6 * 2**17 * 2 * 512 * 2
    assert every_layers_pages / 6 < address_space() - before < every_layers_pages / 2


def test_drafts_change_no_bit(model, device):
    drafting, plain = (
        open_engine(model, {"engine.device": device} | RINGS | more, poison=True)
        for more in ({}, {"engine.draft_tokens": 0})
    )
    prompts, greedy = (
        [[1, 2, 3] * 5, [9], [9], [4, 4] * 100],
        sampling(max_tokens=150, temperature=0, ignore_eos=True),
    )
    assert bits(drafting.generate(prompts, greedy)) == bits(plain.generate(prompts, greedy))
    counters = drafting.sampler_counters()
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]


@pytest.mark.parametrize(
    "settings", [{}, {"lora.rank": 4}, {"rl.max_staleness": 2, "rl.kv_on_update": "recompute"}], ids=str
)
def test_a_run_has_no_gap(model, tmp_path, device, settings):
    rows = train(model, tmp_path, device=device, steps=3, set=settings)
    assert sum(row["tokens_checked"] for row in rows) > 0
    assert all(row["logprob_diff_max"] == 0 for row in rows if row["tokens_checked"])
    assert all(row["grad_norm"] > 0 for row in rows)
