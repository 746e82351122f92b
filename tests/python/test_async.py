"""Sampling that goes on across updates. Most of these answer the engine's loop by hand, to fix the timing."""

import json

import numpy as np
import pytest
from support import open_engine, train

from halfbyte import _core


def open_loop(model, settings, prompts=1000, device="cpu"):
    base = {"engine.device": device, "rl.shuffle": False, "rl.group": 2, "optimizer.lr": 1e-3}
    engine = open_engine(model, base | {"sampling.ignore_eos": True} | settings, training=True)
    return _core.Loop(engine, _core.Curriculum(prompts, 2))


def updates(loop, length=lambda ticket: 1, withheld=()):
    """Yields each update's events. The groups in `withheld` are never rewarded."""
    while True:
        events = loop.step()
        for wanted in events.wanted:
            loop.begin_all(wanted.ticket, [1, wanted.prompt % 256], [length(wanted.ticket)] * 2)
        for turn in events.turns:
            if turn.ticket not in withheld:
                loop.finish(turn.ticket, turn.sample, turn.sample)
        if events.update:
            yield events
        if events.done or events.idle:
            return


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


def test_a_delayed_gradient_is_the_samplers_own():
    """Whatever has since become of the drawn token's logit."""
    settings = _core.Settings(json.dumps({"algorithm": {"delayed_gradient": "on"}}))
    logits = np.random.default_rng(0).normal(size=5)
    drawn = np.eye(5)[0]

    def softmax(shift):
        return np.exp(logits + shift * drawn) / np.exp(logits + shift * drawn).sum()

    for shift in (-9, -1, 0, 0.1, 6):
        now, sampled = [np.log(softmax(shift)[0])], [np.log(softmax(0)[0])]
        (loss,) = _core.response_loss(settings, 1.5, now, now, sampled)
        np.testing.assert_allclose(loss.gradient * (drawn - softmax(shift)), -1.5 * (drawn - softmax(0)))
    (certain,) = _core.response_loss(settings, 1.5, [0.0], [0.0], [-2.0])
    assert certain.gradient == 0


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [({}, True), ({"recipe.preset": "nvfp4-a16"}, False), ({"algorithm.importance": "mask"}, False)],
)
def test_gradients_are_delayed_by_default_only_under_four_bit_activations(tiny_model, settings, is_on):
    def norms(toggle, staleness):
        more = {"rl.steps": 3, "rl.prompts": 2, "rl.max_staleness": staleness, "sampling.max_tokens": 6}
        loop = open_loop(tiny_model, settings | more | {"algorithm.delayed_gradient": toggle})
        return [events.update["grad_norm"] for events in updates(loop, lambda _: 6)]

    assert norms("auto", 2) == norms("on" if is_on else "off", 2) != norms("off" if is_on else "on", 2)
    assert norms("on", 0) == norms("off", 0)
