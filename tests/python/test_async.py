"""Sampling that goes on across updates."""

import json

import numpy as np
import pytest
from loops import open_loop, updates
from support import train

from halfbyte import _core


@pytest.mark.parametrize(("bound", "sync_every"), [(0, 1), (2, 1), (8, 1), (3, 2)])
def test_staleness_stays_within_its_bound(tiny_model, tmp_path, device, bound, sync_every):
    flags = {"steps": 12, "max_tokens": 200, "group": 2, "max_staleness": bound, "device": device}
    rows = train(tiny_model, tmp_path, set={"rl.sync_every": sync_every, "rl.probe_every": 2}, **flags)
    assert min(bound, 1) <= max(row["staleness_max"] for row in rows) <= bound
    assert sum(row["tokens_checked"] > 0 for row in rows) >= 6
    assert {row["logprob_diff_max"] for row in rows} - {None} == {0}
    assert any(row["logprob_diff_mean"] > 0 for row in rows) == (bound > 0)
    assert sum(row["groups_dropped"] for row in rows) == 0


@pytest.mark.parametrize("kv", ["keep", "recompute"])
def test_one_rollout_spans_32_updates(tiny_model, device, kv):
    settings = {"rl.steps": 34, "rl.prompts": 1, "rl.max_staleness": 32, "rl.probe_every": 0}
    settings |= {"rl.kv_on_update": kv, "sampling.max_tokens": 40, "engine.max_sequences": 4}
    steps = list(updates(open_loop(tiny_model, settings, device=device), lambda t: 40 if t == 0 else 1))

    assert [events.trained for events in steps[:33]] == [[ticket] for ticket in [*range(1, 33), 0]]
    row = steps[32].update
    # One token was drawn under each of the versions 0 to 31, and the last 8 under version 32.
    assert (row["staleness_max"], row["staleness_mean"]) == (32, pytest.approx(sum(range(33)) / 40))
    assert row["tokens_checked"] == (2 * 8 if kv == "recompute" else 0)
    assert kv == "keep" or row["logprob_diff_max"] == 0


@pytest.mark.parametrize(("at_bound", "steps", "dropped"), [("wait", 2, []), ("drop", 6, [0])])
def test_at_the_bound_the_trainer_waits_or_counts_a_drop(tiny_model, at_bound, steps, dropped):
    settings = {"rl.steps": 6, "rl.prompts": 1, "rl.max_staleness": 2, "rl.at_bound": at_bound}
    loop = open_loop(tiny_model, settings | {"sampling.max_tokens": 1})
    taken = list(updates(loop, withheld=[0]))
    assert len(taken) == steps
    assert [ticket for events in taken for ticket in events.discarded] == dropped
    assert sum(events.update["groups_dropped"] for events in taken) == len(dropped)


def test_resuming_trains_the_prompts_that_were_in_flight(tiny_model, tmp_path):
    settings = {"rl.steps": 4, "rl.prompts": 2, "rl.max_staleness": 1, "sampling.max_tokens": 1}
    loop = open_loop(tiny_model, settings, prompts=8)
    trained = next(updates(loop, withheld=[1])).trained
    assert trained == [0, 2]
    loop.start_saving(tmp_path)
    assert loop.is_saved(wait=True)

    loop = open_loop(tiny_model, settings, prompts=8)
    loop.resume(tmp_path)
    trained += [ticket for events in updates(loop) for ticket in events.trained]
    assert sorted(trained) == list(range(8))


@pytest.mark.parametrize("kv", ["keep", "recompute"])
def test_replay_gives_stale_tokens_their_first_routes(tiny_model, device, kv):
    def stale_step(replay):
        settings = {"rl.steps": 9, "rl.prompts": 1, "rl.max_staleness": 8, "rl.probe_every": 0}
        settings |= {"rl.kv_on_update": kv, "sampling.max_tokens": 12, "engine.max_sequences": 4}
        settings |= {"optimizer.lr": 3e-3, "algorithm.replay_routes": replay}
        *_, last = updates(open_loop(tiny_model, settings, device=device), lambda t: 12 if t == 0 else 1)
        assert last.trained == [0]
        return last.update

    free, replayed = stale_step(False), stale_step(True)
    assert replayed["grad_norm"] != free["grad_norm"]
    assert replayed["tokens_checked"] == 0
    assert (free["tokens_checked"] > 0) == (kv == "recompute")


def weight_by_odds(now, sampled):
    settings = _core.Settings(json.dumps({"algorithm": {"importance": "odds"}}))
    (loss,) = _core.response_loss(settings, -1, [np.log(now)], [np.log(now)], [np.log(sampled)])
    return loss.gradient


@pytest.mark.parametrize(("now", "sampled"), [(0.5, 0.9), (0.99, 0.4), (0.01, 0.3), (0.2, 0.2)])
def test_between_two_tokens_odds_give_no_bias_and_a_fresh_gradients_variance(now, sampled):
    chances = np.array([sampled, 1 - sampled])
    gradients = [weight_by_odds(now, sampled) * (1 - now), -weight_by_odds(1 - now, 1 - sampled) * now]
    assert chances @ gradients == pytest.approx(0, abs=1e-12)
    assert chances @ np.square(gradients) == pytest.approx(now * (1 - now))


def test_odds_bound_a_gradients_length_and_leave_fresh_tokens_alone():
    assert weight_by_odds(0.5, 1e-30) * 0.5 == pytest.approx(2)
    assert np.isfinite(weight_by_odds(1, 1e-30)) and 0 < weight_by_odds(0.5, 1) < 1e-3
    assert {weight_by_odds(chance, chance) for chance in (1e-30, 0.3, 1 - 1e-9, 1)} == {1}


def test_odds_bound_a_later_updates_gradient_and_the_logged_loss():
    settings = _core.Settings(json.dumps({"algorithm": {"importance": "odds"}}))
    (loss,) = _core.response_loss(settings, 1, [np.log(0.9)], [0.0], [np.log(0.5)])
    assert (-loss.gradient * 0.1, -loss.value) == pytest.approx((2 * 0.9, 2 * 0.9))


def test_a_run_that_truncated_goes_on_so_when_its_preset_is_named_again(tiny_model, tmp_path):
    preset = {"algorithm.preset": "grpo"}
    train(tiny_model, tmp_path, steps=1, set=preset | {"algorithm.importance": "truncate"})
    for steps, given, expected in ((2, {}, "truncate"), (3, {"algorithm.importance": "auto"}, "auto")):
        train(tiny_model, tmp_path, steps=steps, resume=True, set=preset | given)
        assert f'importance = "{expected}"' in (tmp_path / "config.toml").read_text()


@pytest.mark.parametrize(
    ("settings", "chosen", "other"),
    [
        ({}, "odds", "truncate"),
        ({"recipe.preset": "nvfp4-a16"}, "truncate", "odds"),
        ({"algorithm.preset": "gspo"}, "truncate", "none"),
    ],
)
def test_odds_are_the_default_only_under_four_bit_activations(tiny_model, settings, chosen, other):
    def norms(importance, staleness):
        more = {"rl.steps": 3, "rl.prompts": 2, "rl.max_staleness": staleness, "sampling.max_tokens": 6}
        loop = open_loop(tiny_model, settings | more | {"algorithm.importance": importance})
        return [events.update["grad_norm"] for events in updates(loop, lambda _: 6)]

    assert norms("auto", 2) == norms(chosen, 2) != norms(other, 2)
    assert norms(chosen, 0) == norms(other, 0)
