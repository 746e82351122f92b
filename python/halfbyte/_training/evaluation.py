"""Measures a policy on held-out prompts: avg@k and pass@k, with 95% confidence intervals."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._config.config import is_given
from halfbyte._console import Progress
from halfbyte._data import TokenizedDataset
from halfbyte._model import ModelFiles
from halfbyte._records import to_json, to_json_lines, write_atomically
from halfbyte._training.exchange import Exchange, Group, Judge, curriculum_of
from halfbyte._training.folder import RunFolder, fresh_folder_name
from halfbyte._training.inputs import check_prompts, load_prompts, open_judge

_Z = statistics.NormalDist().inv_cdf(0.975)


def evaluate(
    engine: AnyEngine,
    data: TokenizedDataset,
    judge: Judge,
    config: Config,
    completions: Path,
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, Any] | None:
    """Saves the completions and returns the figures, or None if it was stopped."""
    started, samples = time.monotonic(), config.eval.samples
    loop = engine.start_evaluation(
        curriculum_of(data), config.eval_sampling(), samples, config.native["rl"]["seed"]
    )
    exchange = Exchange(loop, data, judge, samples)
    turns = 0
    with Progress("evaluating", len(data.rows) * samples, shown=config.log.progress) as progress:
        while not (events := exchange.step()).done:
            if should_stop():
                return None
            turns += len(events.turns)
            progress.update(min(turns, len(data.rows) * samples))
    groups = list(exchange.groups.values())
    write_atomically(completions, to_json_lines(group.record() for group in groups))
    return figures(groups) | judge.take_metrics() | {"seconds": time.monotonic() - started}


def evaluate_alone(config: Config, out: str | None) -> dict[str, Any]:
    """`halfbyte eval`. With no eval.source, it takes the training data."""
    files = ModelFiles.find(config)
    settings = config.eval_data() if is_given(config.eval.source) else config.data
    with RunFolder(out or fresh_folder_name("eval-")) as folder, open_judge(config, files) as judge:
        folder.refuse_if_used("choose another --out")
        data = load_prompts(settings, files, config.eval.limit)
        judge.check(data.rows, config.eval.samples)
        engine = files.open_engine(config, training=False)
        check_prompts(data, engine)
        completions = folder.path / "completions.jsonl"
        result = evaluate(engine, data, judge, config, completions)
        assert result is not None
        result |= {"recipe": config.native["recipe"]["preset"], "completions": str(completions)}
        write_atomically(folder.summary, to_json(result, indent=2) + "\n")
    return result


def figures(groups: Sequence[Group]) -> dict[str, Any]:
    """A rollout whose reward failed counts as 0, and one passes if its reward is at least 1."""
    samples = [sample for group in groups for sample in group.samples]
    rewards = [[0.0 if math.isnan(s.reward) else s.reward for s in group.samples] for group in groups]
    k = len(rewards[0])
    result: dict[str, Any] = {"prompts": len(groups), "samples": k}
    estimates = {f"avg@{k}": [statistics.fmean(row) for row in rewards]}
    for tries in sorted({k, *(2**power for power in range(k.bit_length()))}):
        estimates[f"pass@{tries}"] = [
            pass_at(tries, k, sum(reward >= 1 for reward in row)) for row in rewards
        ]
    for name, values in estimates.items():
        low, high = interval(values)
        result |= {name: statistics.fmean(values), f"{name}_low": low, f"{name}_high": high}
    return result | {
        "reward": result[f"avg@{k}"],
        "rewards_failed": sum(math.isnan(sample.reward) for sample in samples),
        "length_mean": statistics.fmean(len(sample.tokens) for sample in samples),
        "truncated_fraction": statistics.fmean(sample.truncated for sample in samples),
    }


def pass_at(tries: int, samples: int, passed: int) -> float:
    """The unbiased estimate of Chen et al. (2021) that one of `tries` samples passes."""
    return 1 - math.comb(samples - passed, tries) / math.comb(samples, tries)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """For the mean over prompts, which are the independent draws.

    Values from 0 to 1 get Wilson's interval under their own variance, which stays honest near either end.
    """
    count, mean, variance = len(values), statistics.fmean(values), statistics.pvariance(values)
    if min(values) >= 0 and max(values) <= 1:
        share = _Z**2 / count
        centre, half = mean + share / 2, math.sqrt(share * variance + share**2 / 4)
        return max(0.0, (centre - half) / (1 + share)), min(1.0, (centre + half) / (1 + share))
    half = _Z * math.sqrt(variance / (count - 1)) if count > 1 else math.nan
    return mean - half, mean + half


def estimates_in(result: Mapping[str, Any]) -> dict[str, str]:
    """As people read them. pass@1 is left out where it only repeats the average."""
    names = [name.removesuffix("_low") for name in result if name.endswith("_low")]
    return {
        name: f"{result[name]:.3f} ({result[f'{name}_low']:.3f} to {result[f'{name}_high']:.3f})"
        for name in names
        if name != "pass@1" or result[name] != result["reward"]
    }
