"""`algorithm.replay_weights`: stale tokens go through the weights that drew them."""

import pytest
from loops import open_loop, updates
from stateful_models import CONFIGS, make_stateful_model
from support import open_engine, train

import halfbyte as hb

REPLAY = {"algorithm.replay_weights": True}


def assert_every_token_has_the_samplers_bits(model, device, more):
    settings = {"rl.steps": 8, "rl.prompts": 1, "rl.max_staleness": 3, "rl.probe_every": 0}
    settings |= {"sampling.max_tokens": 60, "engine.max_sequences": 6}
    loop = open_loop(model, settings | REPLAY | more, device=device)
    rows = [events.update for events in updates(loop, lambda ticket: 5 + ticket * 25 % 60)]
    assert len(rows) == 8 and max(row["staleness_max"] for row in rows) == 3
    assert any(row["staleness_mean"] % 1 for row in rows)
    for row in rows:
        assert (row["tokens_checked"], row["logprob_diff_max"]) == (row["tokens"], 0)
        assert row["grad_norm"] > 0


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"recipe.preset": "bf16"},
        {"rl.sync_every": 2},
        {"lora.rank": 8},
        {"recipe.kv_format": "int8", "engine.recompute": "on"},
        {"algorithm.preset": "gspo", "algorithm.kl_beta": 0.1},
    ],
    ids=str,
)
def test_every_stale_token_has_the_samplers_bits(tiny_model, device, more):
    assert_every_token_has_the_samplers_bits(tiny_model, device, more)


@pytest.mark.parametrize("family", CONFIGS)
def test_so_it_has_in_models_that_keep_a_state(tmp_path, device, family):
    assert_every_token_has_the_samplers_bits(make_stateful_model(tmp_path / "model", family), device, {})


def test_the_plan_counts_a_copy_of_what_trains_for_each_version(tiny_model):
    def planned(settings, name):
        lines = open_engine(tiny_model, {"rl.max_staleness": 3} | settings, training=True).plan["lines"]
        return sum(line["bytes"] for line in lines if line["name"].startswith(name))

    assert planned({}, "weights of older") == 0
    assert planned(REPLAY, "weights of older") == 3 * planned({}, "weights:")
    lora = REPLAY | {"lora.rank": 8}
    assert planned(lora, "weights of older") == 3 * planned(lora, "weights: adapters") > 0


def test_a_stale_step_takes_the_gradient_that_a_fresh_one_would_have(tiny_model, device):
    def norms(settings):
        common = {"rl.steps": 3, "rl.probe_every": 0, "rl.prompts": 1, "sampling.max_tokens": 6}
        loop = open_loop(tiny_model, common | settings, device=device)
        return [events.update["grad_norm"] for events in updates(loop, lambda _: 6)]

    at_the_start = norms({"optimizer.lr": 0})
    assert norms({"rl.max_staleness": 2} | REPLAY) == at_the_start != norms({"rl.max_staleness": 2})


def test_a_rollouts_parts_add_up_to_its_gradient(tiny_model):
    def last_step(settings):
        settings |= {"rl.steps": 5, "rl.prompts": 1, "rl.max_staleness": 4, "rl.probe_every": 0}
        settings |= {"recipe.preset": "fp32", "optimizer.lr": 0}
        settings |= {"sampling.max_tokens": 9, "engine.max_sequences": 4}
        *_, last = updates(open_loop(tiny_model, settings), lambda ticket: 9 if ticket == 0 else 1)
        assert last.trained == [0] and last.update["staleness_mean"] == pytest.approx(10 / 9)
        return {name: last.update[name] for name in ("grad_norm", "loss", "entropy", "tokens")}

    assert last_step(dict(REPLAY)) == pytest.approx(last_step({}), rel=1e-5)


def test_a_resumed_run_replays_too(tiny_model, tmp_path):
    flags = {"max_tokens": 100, "group": 2, "max_staleness": 2, "set": REPLAY}
    train(tiny_model, tmp_path, steps=3, **flags)
    rows = train(tiny_model, tmp_path, steps=8, resume=True, **flags)
    assert len(rows) == 8 and max(row["staleness_max"] for row in rows[3:]) > 0
    assert {row["logprob_diff_mean"] for row in rows} == {0}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("algorithm.updates_per_batch", 2),
        ("algorithm.replay_routes", True),
        ("recipe.trainer_format", "bf16"),
        ("recipe.backward", "high-precision"),
    ],
)
def test_what_it_cannot_replay_is_refused_by_name(tiny_model, key, value):
    with pytest.raises(hb.InputError, match=f"replay_weights.*{key}"):
        open_loop(tiny_model, REPLAY | {key: value})
