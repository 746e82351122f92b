"""Lays out the page. Every value from a run goes through the template's escaping."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2

import halfbyte
from halfbyte._report import chart
from halfbyte._report.runs import Row, Run, Setting, differing_keys, points
from halfbyte._report.samples import show_value

_LAST_STEPS = 10


@dataclass(frozen=True)
class _Figure:
    title: str
    name: str
    note: str
    absent: str = "No step has this figure yet."
    """Empty for a chart that is left out when no run has its figure."""

    is_evaluation: bool = False


_LOSSES = (
    _Figure("Loss", "loss", "Nats a token: the negative log-prob, or the KL to the teacher."),
    _Figure("Held-out loss", "loss", "In evaluation.", "No evaluation yet; set eval.source.", True),
)


_FIGURES = (
    _Figure("Reward", "reward", "The mean of each step."),
    _Figure("Evaluation", "reward", "Held-out reward.", "No evaluation yet; set eval.source.", True),
    _Figure("Failed rewards", "rewards_failed_fraction", "The share of rollouts left out of the reward."),
    _Figure("Truncation", "truncated_fraction", "The share of responses that reached the length limit."),
    _Figure("Turns", "turns_mean", "The model's, in a rollout.", ""),
    _Figure("Tool calls", "tool_calls_mean", "In a rollout.", ""),
    _Figure("Tool errors", "tool_error_fraction", "The share of calls.", ""),
    _Figure("Gradient norm", "grad_norm", "Before clipping. Rings mark spikes."),
    _Figure("Log-prob gap", "logprob_diff_max", "Sampler to trainer, the largest over checked tokens."),
    _Figure("Mean log-prob gap", "logprob_diff_mean", "Over all tokens, stale ones included."),
    _Figure("KL", "kl", "To the starting model, in nats.", "Not measured; set algorithm.log_kl."),
    _Figure("Entropy", "entropy", "Nats for each token."),
    _Figure("Staleness", "staleness_mean", "The mean age of a trained token, in steps."),
    _Figure("Throughput", "tokens_per_second", "Trained tokens each second."),
)


def render_page(settings: Sequence[Setting]) -> str:
    runs = [run for setting in settings for run in setting.runs]
    last_step = max((row["step"] for run in runs for row in run.metrics + run.evaluations), default=0)
    figures = [*_FIGURES[:2], *_parts_of_the_reward(runs), *_FIGURES[2:]]
    charts = [(figure, _draw(figure, settings, last_step)) for figure in figures]
    measures = sorted({_measure(run) for run in runs})
    if "reward" not in measures:
        charts = [(figure, svg) for figure, svg in charts if svg]
    if "loss" in measures:
        # The loss of RL says nothing of its progress. Each setting keeps its place, and so its colour.
        supervised = [replace(s, runs=[run for run in s.runs if _measure(run) == "loss"]) for s in settings]
        charts[:0] = [(figure, _draw(figure, supervised, last_step)) for figure in _LOSSES]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _number, "value": show_value}
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    page = template.render(
        version=halfbyte.__version__,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        settings=settings,
        differences=differing_keys([setting.runs[0] for setting in settings]),
        charts=[(figure, svg) for figure, svg in charts if svg or figure.absent],
        measure=" or ".join(measures).capitalize(),
        stroke=chart.stroke,
        summarize=_summarize,
    )
    return page.encode(errors="backslashreplace").decode()  # JSON can hold half of a surrogate pair.


def _measure(run: Run) -> str:
    return "reward" if run.config.get("run.method", "rl") == "rl" else "loss"


def _parts_of_the_reward(runs: Sequence[Run]) -> Iterator[_Figure]:
    """A lone one would only repeat the reward."""
    rows = (row for run in runs for row in run.metrics + run.evaluations)
    names = dict.fromkeys(name for row in rows for name in row if name.startswith("reward/"))
    for name in names if len(names) > 1 else ():
        yield _Figure(name, name, "The mean of each step, before its weight.", "")
        yield _Figure(f"{name}, held out", name, "In evaluation.", "", True)


def _draw(figure: _Figure, settings: Sequence[Setting], last_step: int) -> str | None:
    is_gradient = figure.name == "grad_norm"
    series = [
        chart.Series(
            index,
            setting.label,
            [
                points(run.evaluations if figure.is_evaluation else run.metrics, figure.name)
                for run in setting.runs
            ],
            [mark for run in setting.runs for mark in _spikes(run)] if is_gradient else (),
        )
        for index, setting in enumerate(settings)
    ]
    series = [one for one in series if any(one.runs)]
    return chart.draw(figure.title, series, last_step, may_be_log=is_gradient) if series else None


def _spikes(run: Run) -> list[tuple[int, float, str]]:
    flags = points(run.metrics, "grad_spike")
    norms = points(run.metrics, "grad_norm").items()
    return [(step, norm, f"{run.path}, step {step}: {norm:.4g}") for step, norm in norms if flags.get(step)]


def _summarize(run: Run) -> dict[str, Any]:
    def column(name: str, rows: Sequence[Row] = run.metrics) -> list[float]:
        return list(points(rows, name).values())

    rewards, held_out = column(_measure(run))[-_LAST_STEPS:], points(run.evaluations, _measure(run))
    has_nan_gap = any(
        row.get("tokens_checked") and row.get("logprob_diff_max", 0) is None for row in run.metrics
    )
    seconds = sum(column("seconds"))
    return {
        "steps": run.metrics[-1]["step"] if run.metrics else 0,
        "reward": statistics.fmean(rewards) if rewards else None,
        "before": held_out.get(0),
        "latest": held_out[max(held_out)] if held_out else None,
        "spikes": int(sum(column("grad_spike"))),
        "failed": statistics.fmean(column("rewards_failed_fraction") or [0.0]),
        "gap": math.nan if has_nan_gap else max(column("logprob_diff_max"), default=None),
        "throughput": sum(column("tokens")) / seconds if seconds else None,
    }


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
