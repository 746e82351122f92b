"""A run's figures: the row of one step, and the summary of all."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import halfbyte
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._model import ModelFiles
from halfbyte._records import with_counts, with_failed_share
from halfbyte._training.exchange import warn_of_failures
from halfbyte._training.folder import RunFolder

_COUNTS = frozenset(
    "step dead_groups grad_spike groups_dropped groups_refilled length_max preemptions rewards_failed "  # noqa: SIM905
    "staleness_max tokens tokens_checked tokens_probed tokens_sampled updates_skipped "
    "samplers turns_reissued weight_bytes rewards_timed_out tool_errors".split()
)
_STEPS_AT_EACH_END = 10


def metrics_row(figures: Mapping[str, float]) -> dict[str, Any]:
    return with_counts({"step": 0.0, "reward": 0.0, **figures}, _COUNTS)


def progress_line(row: Mapping[str, Any]) -> str:
    gap = f"{row['logprob_diff_max']:.2g}" if row["tokens_checked"] else "-"
    parts = [
        f"{name.removeprefix('reward/')} {v:.3g}" for name, v in row.items() if name.startswith("reward/")
    ]
    reward = f"{row['reward']:.3f}" + (f" ({', '.join(parts)})" if len(parts) > 1 else "")
    for label, name in (("failed", "rewards_failed_fraction"), ("tool errors", "tool_error_fraction")):
        if row.get(name, 0) > 0:
            reward += f"  {label} {percentage(row[name])}"
    return (
        f"reward {reward}  grad {row['grad_norm']:.2f}  length {row['length_mean']:.0f}  "
        f"gap {gap}  {row['tokens_per_second']:,.0f} tok/s"
    )


def percentage(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def summarize(
    folder: RunFolder, config: Config, files: ModelFiles, engine: AnyEngine, is_finished: bool
) -> dict[str, Any]:
    """From the logs, so that it covers the steps before a resume too."""
    rows, evaluations = list(folder.metrics.rows()), list(folder.evaluations.rows())
    measure = config.run.measure

    def column(name: str, among: Sequence[Mapping[str, Any]] = rows) -> list[Any]:
        return [row[name] for row in among if row.get(name) is not None]

    def mean_measure(among: Sequence[Mapping[str, Any]]) -> float | None:
        return statistics.fmean(values) if (values := column(measure, among)) else None

    ends = max(1, min(_STEPS_AT_EACH_END, len(rows) // 2))
    totals = ("tokens", "tokens_checked", "updates_skipped", "groups_dropped", "seconds")
    # A gap that was NaN is saved as null, as is that of a step with no token to check.
    checked = [row.get("logprob_diff_max") for row in rows if row.get("tokens_checked")]
    gaps = [math.nan if gap is None else gap for gap in checked]
    parts = dict.fromkeys(name for row in rows[-ends:] for name in row if name.startswith("reward/"))
    return {
        "halfbyte_version": halfbyte.__version__,
        "finished": is_finished,
        "steps": rows[-1]["step"] if rows else 0,
        "out": str(folder.path),
        "model": str(folder.model) if is_finished and config.run.save_model else None,
        **files.recipe_figures(config),
        "device": engine.device,
        "gpu_kernels": engine.gpu_kernels or None,
        f"{measure}_first": mean_measure(rows[:ends]),
        f"{measure}_last": mean_measure(rows[-ends:]),
        **{name: statistics.fmean(column(name, rows[-ends:]) or [math.nan]) for name in parts},
        **(_failures(rows, config) if measure == "reward" else {}),
        "eval_before": evaluations[0][measure] if evaluations and evaluations[0]["step"] == 0 else None,
        "eval_after": evaluations[-1][measure] if evaluations and is_finished else None,
        "logprob_diff_max": max(gaps, key=lambda gap: (math.isnan(gap), gap), default=None),
        "staleness_max": max(column("staleness_max"), default=None),
        "grad_spikes": sum(column("grad_spike")),
        **{name: sum(column(name)) for name in totals},
    }


def _failures(rows: Sequence[dict[str, Any]], config: Config) -> dict[str, Any]:
    counts = [row.get("rewards_failed") or 0 for row in rows]
    rollouts = config.native["rl"]["prompts"] * config.native["rl"]["group"]
    shares = [with_failed_share(row, rollouts).get("rewards_failed_fraction", 0.0) for row in rows]
    share = statistics.fmean(shares or [0.0])
    warn_of_failures("in this run", share)
    return {"rewards_failed": sum(counts), "rewards_failed_fraction": share}
