import itertools
import json

import numpy as np
import pytest
from commands import halfbyte
from support import PROMPTS, read_rows, train, write_rows

import halfbyte as hb
from halfbyte._config import load_config
from halfbyte._core import estimate_mean, estimate_ratio, pass_at
from halfbyte._training.evaluation import evaluate_alone


def interval(values):
    return estimate_mean(values)[1:]


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_share_of_subsets_that_pass(passed):
    for tries in range(1, 7):
        subsets = list(itertools.combinations([index < passed for index in range(6)], tries))
        assert pass_at(tries, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_ratios_error_is_the_spread_of_such_ratios():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 100, size=(400, 60))
    totals = counts * generator.gamma(2, size=counts.shape)
    ratios, errors = np.transpose(list(map(estimate_ratio, totals.tolist(), counts.tolist())))
    assert ratios == pytest.approx(totals.sum(axis=1) / counts.sum(axis=1))
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.1)


def test_the_interval_is_wilsons_for_right_or_wrong():
    assert interval([1.0] * 81 + [0.0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0.0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("scale", [1, 10])
def test_the_interval_covers_the_true_mean(scale):
    generator = np.random.default_rng(0)
    draws = scale * generator.binomial(4, generator.beta(0.5, 1.5, size=(400, 60))) / 4
    covered = [low <= scale / 4 <= high for low, high in map(interval, draws.tolist())]
    assert 0.92 <= np.mean(covered) < 1


def evaluate(model, out, rows, reward, settings=()):
    flags = {"model": model, "data": rows, "reward": reward, "max_tokens": 2, "device": "cpu"}
    return evaluate_alone(load_config(None, flags, settings), out)


def test_copies_of_a_prompt_are_samples_of_it(tiny_model, tmp_path):
    rows = [{**row, "copy": copy} for copy in range(16) for row in PROMPTS[:6]]
    result = evaluate(tiny_model, tmp_path, rows, lambda response, answer: int(answer) < 2)
    assert (result["prompts"], result["rollouts"]) == (6, 96)
    assert (result["avg@1_low"], result["avg@1_high"]) == pytest.approx((0.10, 0.70), abs=0.005)


def test_pass_at_k_is_of_one_named_reward(tiny_model, tmp_path):
    def tidy(response):
        return {"score": 1, "short": 0}

    def correctness(response, answer):
        return int(answer) < 6

    result = evaluate(tiny_model, tmp_path / "a", PROMPTS, [tidy, correctness])
    assert (result["pass_reward"], result["pass@1"], result["reward"]) == ("correctness", 0.25, 1.25)
    assert (result["reward/tidy"], result["reward/correctness"], result["reward/short"]) == (1, 0.25, 0)
    assert evaluate(tiny_model, tmp_path / "b", PROMPTS, tidy, ["eval.pass_reward=short"])["pass@1"] == 0
    with pytest.raises(hb.InputError, match="the rewards are tidy, short"):
        evaluate(tiny_model, tmp_path / "c", PROMPTS, tidy, ["eval.pass_reward=long"])


@pytest.mark.parametrize("refill", [False, True])
def test_a_high_share_of_failed_rewards_stays_in_sight(tiny_model, tmp_path, caplog, refill):
    def flaky(response, answer, completion_ids):
        return completion_ids[0] / (int(answer) % 2)

    caplog.set_level("INFO")
    settings = {"rl.shuffle": False, "algorithm.refill": refill}
    rows = train(tiny_model, tmp_path, reward=flaky, set=settings)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [row["rewards_failed_fraction"] for row in rows] == [0.5] * 4 and summary[
        "rewards_failed_fraction"
    ] == 0.5
    assert caplog.text.count("50% of the rewards failed") == 4 and "  failed 50%  " in caplog.text


def test_the_command_reports_what_it_saves(tiny_model, tmp_path):
    (tmp_path / "reward.py").write_text("def odd(response, completion_ids): return completion_ids[0] % 2")
    arguments = ["eval", "--model", tiny_model, "--data", write_rows(tmp_path / "data.jsonl", PROMPTS)]
    arguments += ["--reward=reward.py:odd", "--samples=3", "--limit=20", "--max-tokens=4", "--device=cpu"]
    result = json.loads(halfbyte(*arguments, "--json", cwd=tmp_path).stdout)

    rewards = np.array([row["rewards"] for row in read_rows(tmp_path / result["completions"])])
    assert rewards.shape == (result["prompts"], result["samples"]) == (20, 3)
    assert result["avg@3"] == pytest.approx(rewards.mean()) == result["pass@1"]
    assert result["pass@3"] == pytest.approx(rewards.max(axis=1).mean())
    assert 0 < result["avg@3_low"] < result["avg@3"] < result["pass@2"] < result["pass@3"]
    printed = halfbyte(*arguments, cwd=tmp_path).stdout
    assert f"pass@3       {result['pass@3']:.3f} (" in printed and "20, sampled 3 times each" in printed
    assert "20, sampled once each" in halfbyte(*arguments, "--samples=1", cwd=tmp_path).stdout
