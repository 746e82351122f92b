"""Callbacks, epochs, the best checkpoint and the model card."""

import json

import numpy as np
import pytest
import yaml
from support import PROMPTS, low_tokens, read_rows, train, untimed, weights

import halfbyte as hb


def checkpoints(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").glob("step-*"))


def test_a_callback_sees_logs_saves_and_stops(tiny_model, tmp_path):
    def watch(step):
        assert [r.group for r in step.rollouts] == [0] * 4 + [1] * 4
        assert all(
            r.reward == low_tokens("", r.tokens) and r.row["prompt"] == r.prompt for r in step.rollouts
        )
        assert [row["step"] for row in step.evaluations] == [0]
        step.log({"own/mean": np.mean([r.reward for r in step.rollouts])}, twice=2 * step.number)

    def decide(step):
        if step.metrics["twice"] == 2:
            step.save()
        if step.number == 3:
            step.stop()

    rows = train(tiny_model, tmp_path, steps=9, callbacks=[watch, decide], set={"eval.source": ["Unseen"]})
    assert [row["own/mean"] for row in rows] == pytest.approx([row["reward"] for row in rows])
    assert [row["twice"] for row in rows] == [2, 4, 6] and checkpoints(tmp_path) == [1, 3]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["stopped_early"] and summary["eval_after"] is not None and weights(tmp_path)


def test_a_callback_that_raises_leaves_a_checkpoint_from_which_nothing_is_lost(tiny_model, tmp_path):
    def fail(step):
        if step.number == 2:
            raise ZeroDivisionError("the user's own")

    with pytest.raises(ZeroDivisionError):
        train(tiny_model, tmp_path / "broken", callbacks=fail)
    assert checkpoints(tmp_path / "broken") == [2]
    resumed = train(tiny_model, tmp_path / "broken", resume=True)
    assert untimed(resumed) == untimed(train(tiny_model, tmp_path / "whole"))
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_a_callback_may_change_its_rollouts_and_interrupt(tiny_model, tmp_path):
    def extend(step):
        assert all(len(r.prompt) == len(r.row["prompt"]) == 1 for r in step.rollouts)
        for chat in (step.rollouts[0].prompt, step.rollouts[0].row["prompt"]):
            chat.append({"role": "assistant", "content": "Hello"})
        if step.number == 2:
            raise KeyboardInterrupt

    data = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model, tmp_path, data=data, prompts=1, steps=None, epochs=np.int64(3), callbacks=extend)
    assert checkpoints(tmp_path) == [2]
    with pytest.raises(hb.InputError, match="--prompts cannot change"):
        train(tiny_model, tmp_path, data=data, prompts=2, steps=None, resume=True)


class Async:
    async def __call__(self, step):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: None, "one argument"),
        ("print", "one argument"),
        (Async(), "plain function"),
        (lambda step: (yield), "plain function"),
        (lambda step: step.log(reward=1), "cannot log 'reward'"),
        (lambda step: step.log(note="text"), "must be a number"),
    ],
)
def test_a_wrong_callback_is_named(tiny_model, tmp_path, callback, message):
    with pytest.raises(hb.InputError, match=message):
        train(tiny_model, tmp_path, callbacks=[callback])


def test_a_run_counts_in_epochs_or_in_steps(tiny_model, tmp_path):
    flags = {"data": PROMPTS[:5], "steps": None}
    assert len(train(tiny_model, tmp_path, **flags, epochs=1)) == 3
    assert len(train(tiny_model, tmp_path, **flags, epochs=2, resume=True)) == 5
    assert len(train(tiny_model, tmp_path, data=PROMPTS[:5], steps=6, resume=True)) == 6
    with pytest.raises(hb.InputError, match="either --steps or --epochs"):
        train(tiny_model, tmp_path / "both", epochs=1)


def test_the_best_checkpoint_outlives_newer_ones_and_a_resume(tiny_model, tmp_path):
    def best_at_two(completions, trainer_state, **_):
        return [-abs(trainer_state.global_step - 2.0)] * len(completions)

    settings = {"eval.source": ["Unseen"], "eval.every": 1, "run.keep_best": True, "run.keep_checkpoints": 1}
    train(tiny_model, tmp_path, reward=best_at_two, set=settings)
    train(tiny_model, tmp_path, reward=best_at_two, set=settings, steps=5, save_every=1, resume=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert checkpoints(tmp_path) == [2, 5]
    assert (summary["best_step"], summary["eval_best"]) == (
        2,
        read_rows(tmp_path / "eval.jsonl")[2]["reward"],
    )
    assert summary["best"] == str(tmp_path / "checkpoints" / "step-000002")
    with pytest.raises(hb.InputError, match=r"keep_best.*eval\.source"):
        train(tiny_model, tmp_path / "blind", set={"run.keep_best": True})


def test_the_model_has_a_card_without_local_paths(tiny_model, tmp_path):
    train(tiny_model, tmp_path)
    _, header, text = (tmp_path / "model" / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["tags"] == ["halfbyte", "nvfp4", "grpo"]
    assert tiny_model.name in text and str(tiny_model.parent) not in header + text
    assert "| Steps | 4, of 2 prompts each |" in text
