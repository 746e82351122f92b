"""Measures a policy on held-out prompts: avg@k and pass@k, with 95% confidence intervals."""

import logging
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._config.config import is_given
from halfbyte._console import Progress
from halfbyte._data import TokenizedDataset
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles, describe
from halfbyte._records import to_json, to_json_lines, write_atomically
from halfbyte._training.exchange import (
    Exchange,
    Group,
    Judge,
    Sample,
    curriculum_of,
    mean_scores,
    warn_of_failures,
)
from halfbyte._training.folder import RunFolder, fresh_folder_name
from halfbyte._training.inputs import check_prompts, load_prompts, open_judge

_log = logging.getLogger("halfbyte")

_SAYS_CORRECTNESS = re.compile(r"^(?:math|exact|reasoning-gym)$|correct|accura", re.IGNORECASE)


def evaluate(
    engine: AnyEngine,
    data: TokenizedDataset,
    judge: Judge,
    config: Config,
    completions: Path,
    should_stop: Callable[[], bool] = lambda: False,
    steps_taken: int = 0,
) -> dict[str, Any] | None:
    """Saves the completions and returns the figures, or None if it was stopped."""
    started, samples = time.monotonic(), config.eval.samples
    groups = sample_all(engine, data, judge, config, should_stop, steps_taken)
    if groups is None:
        return None
    write_atomically(completions, to_json_lines(group.record() for group in groups))
    # What an environment shows may depend on any column.
    result = figures(
        by_prompt(groups, by_whole_row=config.has_environment),
        samples,
        _passing_reward(config, judge, groups),
    )
    warn_of_failures("in this evaluation", result["rewards_failed_fraction"], "count as 0")
    return result | judge.take_metrics() | {"seconds": time.monotonic() - started}


def sample_all(
    engine: AnyEngine,
    data: TokenizedDataset,
    judge: Judge,
    config: Config,
    should_stop: Callable[[], bool],
    steps_taken: int,
) -> list[Group] | None:
    """The judged rollouts of every prompt, or None if it was stopped."""
    samples = config.eval.samples
    loop = engine.start_evaluation(
        curriculum_of(data), config.eval_sampling(), samples, config.native["rl"]["seed"]
    )
    exchange = Exchange(loop, data, judge, samples, steps_taken)
    turns = 0
    with Progress("evaluating", len(data.rows) * samples, shown=config.log.progress) as progress:
        while not (events := exchange.step()).done:
            if should_stop():
                return None
            turns += len(events.turns)
            progress.update(min(turns, len(data.rows) * samples))
    return list(exchange.groups.values())


def evaluate_alone(config: Config, out: str | None, beside_bf16: bool = False) -> dict[str, Any]:
    """`halfbyte eval`. With no eval.source, it takes the training data."""
    files = ModelFiles.find(config)
    settings = config.eval_data() if is_given(config.eval.source) else config.data
    with RunFolder(out or fresh_folder_name("eval-")) as folder, open_judge(config, files) as judge:
        completions = folder.path / "completions.jsonl"
        unquantized = folder.path / "completions-bf16.jsonl"
        folder.refuse_if_used("choose another --out", completions, unquantized)
        if beside_bf16 and _core.stored_settings(files.folder):
            raise InputError(
                f"{config.model.path} is a quantized checkpoint, so it has no BF16 weights to compare with"
            )
        data = load_prompts(
            settings, files, config.eval.limit, needs_prompts=not config.tools.environment_factory
        )
        data = judge.prepare(data, config.eval.samples)
        check_prompts(data, files)
        config, files = files.calibrated(config, data.token_ids, measure=True)
        result = _evaluate_in_new_engine(config, files, data, judge, completions)
        if beside_bf16:
            plain = config.under_recipe("bf16")
            result["bf16"] = _evaluate_in_new_engine(
                plain, replace(files, precision={}), data, judge, unquantized
            )
        write_atomically(folder.summary, to_json(result, indent=2) + "\n")
    return result


def _evaluate_in_new_engine(
    config: Config, files: ModelFiles, data: TokenizedDataset, judge: Judge, completions: Path
) -> dict[str, Any]:
    engine = files.open_engine(config, training=False)
    _log.info(f"{config.model_name}: {describe(engine)}")
    result = evaluate(engine, data, judge, config, completions)
    assert result is not None
    return result | files.recipe_figures(config) | {"completions": str(completions)}


def by_prompt(groups: Sequence[Group], by_whole_row: bool) -> list[list[Sample]]:
    """Public sets repeat a prompt to sample it more often. Its copies are not further prompts."""
    samples: dict[tuple[object, ...], list[Sample]] = defaultdict(list)
    for group in groups:
        problem = group.row.columns if by_whole_row else group.row.label
        samples[(*group.prompt, repr(problem))] += group.samples
    return list(samples.values())


def figures(prompts: Sequence[Sequence[Sample]], k: int, passing: Sequence[str]) -> dict[str, Any]:
    """A rollout whose reward failed counts as 0, and one passes if a reward in `passing` is at least 1."""
    samples = [sample for prompt in prompts for sample in prompt]
    result: dict[str, Any] = {"prompts": len(prompts), "samples": k, "rollouts": len(samples)}
    rewards = [[0.0 if math.isnan(s.reward) else s.reward for s in prompt] for prompt in prompts]
    passes = [[any(s.score(name) >= 1 for name in passing) for s in prompt] for prompt in prompts]
    estimates = {f"avg@{k}": [statistics.fmean(row) for row in rewards]}
    for tries in sorted({k, *(2**power for power in range(k.bit_length()))}):
        estimates[f"pass@{tries}"] = [_core.pass_at(tries, len(row), sum(row)) for row in passes]
    for name, values in estimates.items():
        mean, low, high = _core.estimate_mean(values)
        result |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    failed = sum(math.isnan(sample.reward) for sample in samples)
    return result | {
        "pass_reward": " or ".join(passing),
        "reward": result[f"avg@{k}"],
        **mean_scores(samples),
        "rewards_failed": failed,
        "rewards_failed_fraction": failed / len(samples),
        "length_mean": statistics.fmean(sample.length for sample in samples),
        "truncated_fraction": statistics.fmean(sample.truncated for sample in samples),
    }


def _passing_reward(config: Config, judge: Judge, groups: Sequence[Group]) -> list[str]:
    """The one that eval.pass_reward names, or else the first whose name says correctness, or the first."""
    names, wanted = judge.reward_names, config.eval.pass_reward.removeprefix("reward/")
    if not wanted:
        first = next(filter(_SAYS_CORRECTNESS.search, names), names[0])
        # Rewards for different kinds of row never meet in a rollout, and each stands in for the first.
        graded = [s.grade.scores for group in groups for s in group.samples if s.grade]
        return [
            n for n in names if n == first or not any(n in scores and first in scores for scores in graded)
        ]
    seen = [name for group in groups for s in group.samples if s.grade for name in s.grade.scores]
    if seen and wanted not in (*names, *seen):
        known = ", ".join(dict.fromkeys([*names, *seen]))
        raise InputError(f'eval.pass_reward is "{wanted}", but the rewards are {known}; choose one of those')
    return [wanted]


def estimates_in(result: Mapping[str, Any]) -> dict[str, str]:
    """As people read them. pass@1 is left out where it only repeats the average."""
    names = [name for name in result if "@" in name and f"{name}_low" in result]
    parts = {name: f"{value:.3f}" for name, value in result.items() if name.startswith("reward/")}
    is_sum = len(parts) > 1
    return {
        name + (f" of {result['pass_reward']}" if is_sum and name.startswith("pass") else ""): (
            f"{result[name]:.3f} ({result[f'{name}_low']:.3f} to {result[f'{name}_high']:.3f})"
        )
        for name in names
        if name != "pass@1" or not math.isclose(result[name], result["reward"])
    } | (parts if is_sum else {})
