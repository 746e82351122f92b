"""Drafts change no token and no bit. The model here repeats itself, so that many of them are right."""

import pytest
from support import open_engine, sampling, train, untimed, weights

PROMPTS = [[1, 2, 3] * 5, [9], list(range(70)), list(range(70)), [4, 4] * 120]


def outcome(engine, settings):
    rollouts = engine.generate(PROMPTS, sampling(**{"max_tokens": 150, "ignore_eos": True, **settings}))
    return [(r.response, r.log_probs.tobytes(), r.truncated, list(r.routes)) for r in rollouts]


@pytest.mark.parametrize(
    ("drawing", "settings"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0}, {"engine.draft_tokens": 15, "recipe.kv_format": "int8"}),
        ({"temperature": 0.05, "top_k": 5, "top_p": 0.9}, {"recipe.preset": "bf16"}),
        ({"temperature": 0.05, "ignore_eos": False, "stop_token_ids": [17, 101]}, {}),
        ({"temperature": 0}, {"engine.kv_tokens": 512, "engine.prefill_tokens": 9}),
        ({"temperature": 0}, {"engine.max_sequences": 2, "engine.draft_tokens": 1}),
    ],
    ids=str,
)
def test_drafts_change_nothing(tiny_model, device, drawing, settings):
    drafting, plain = (
        open_engine(tiny_model, {"engine.device": device} | settings | more, poison=True)
        for more in ({}, {"engine.draft_tokens": 0})
    )
    for engine in (drafting, plain):
        engine.record_routes()
    for _ in range(2):  # The second time, from cached prefixes.
        assert outcome(drafting, drawing) == outcome(plain, drawing)
    counters = drafting.sampler_counters()
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]
    assert plain.sampler_counters()["drafted_tokens"] == 0


def test_a_run_has_the_same_bytes(tiny_model, tmp_path, device):
    rows = {}
    for count in (0, 6):
        settings = {"engine.draft_tokens": count, "sampling.temperature": 0.1}
        rows[count] = untimed(
            train(tiny_model, tmp_path / str(count), set=settings, max_tokens=60, device=device)
        )
    assert rows[0] == rows[6]
    assert weights(tmp_path / "0") == weights(tmp_path / "6")


@pytest.mark.parametrize(
    "settings", [{"rl.max_staleness": 2}, {"recipe.activation_scope": "tensor"}], ids=str
)
def test_nothing_is_drafted_where_that_would_change_a_token(tiny_model, settings):
    engine = open_engine(tiny_model, settings, training=True)
    outcome(engine, {"temperature": 0})
    assert engine.sampler_counters()["drafted_tokens"] == 0
