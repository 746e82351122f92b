"""A run's figures: the row of one step, and the summary of all."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import halfbyte
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._training.folder import RunFolder

# The engine reports every figure as a float.
_COUNTS = frozenset(
    "step dead_groups grad_spike groups_dropped groups_refilled length_max preemptions rewards_failed "  # noqa: SIM905
    "staleness_max tokens tokens_checked tokens_probed tokens_sampled updates_skipped "
    "samplers turns_reissued weight_bytes".split()
)
_STEPS_AT_EACH_END = 10


def metrics_row(figures: Mapping[str, float]) -> dict[str, Any]:
    row = {"step": 0.0, "reward": 0.0, **figures}
    return {name: int(v) if name in _COUNTS and v.is_integer() else v for name, v in row.items()}


def progress_line(row: Mapping[str, Any]) -> str:
    gap = f"{row['logprob_diff_max']:.2g}" if row["tokens_checked"] else "-"
    return (
        f"reward {row['reward']:.3f}  grad {row['grad_norm']:.2f}  length {row['length_mean']:.0f}  "
        f"gap {gap}  {row['tokens_per_second']:,.0f} tok/s"
    )


def summarize(folder: RunFolder, config: Config, engine: AnyEngine, is_finished: bool) -> dict[str, Any]:
    """From the logs, so that it covers the steps before a resume too."""
    rows, evaluations = list(folder.metrics.rows()), list(folder.evaluations.rows())

    def column(name: str, among: Sequence[Mapping[str, Any]] = rows) -> list[Any]:
        return [row[name] for row in among if row.get(name) is not None]

    def mean_reward(among: Sequence[Mapping[str, Any]]) -> float | None:
        return statistics.fmean(rewards) if (rewards := column("reward", among)) else None

    ends = max(1, min(_STEPS_AT_EACH_END, len(rows) // 2))
    totals = ("tokens", "tokens_checked", "rewards_failed", "updates_skipped", "groups_dropped", "seconds")
    return {
        "halfbyte_version": halfbyte.__version__,
        "finished": is_finished,
        "steps": rows[-1]["step"] if rows else 0,
        "out": str(folder.path),
        "model": str(folder.model) if is_finished and config.run.save_model else None,
        "recipe": config.native["recipe"]["preset"],
        "device": engine.device,
        "reward_first": mean_reward(rows[:ends]),
        "reward_last": mean_reward(rows[-ends:]),
        "eval_before": evaluations[0]["reward"] if evaluations and evaluations[0]["step"] == 0 else None,
        "eval_after": evaluations[-1]["reward"] if evaluations and is_finished else None,
        "logprob_diff_max": max(column("logprob_diff_max"), default=None),
        "staleness_max": max(column("staleness_max"), default=None),
        "grad_spikes": sum(column("grad_spike")),
        **{name: sum(column(name)) for name in totals},
    }
