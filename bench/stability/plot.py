"""The study's main plot: the main arms' reward over time, and every run's final reward and spikes."""

from pathlib import Path

import numpy as np
from arms import Arm
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from results import FINAL, SPIKES, Figure, Results

WINDOW = 25
CURVES = {
    "bf16": ("BF16", "#222222"),
    "full": ("NVFP4, full recipe", "#009e73"),
    "baseline": ("NVFP4, baseline", "#0072b2"),
    "pretraining": ("NVFP4, pretraining recipe", "#e69f00"),
    "sampler-only": ("NVFP4 sampler, BF16 trainer", "#d55e00"),
}
OTHER_COLOUR = "#888888"


def draw_curves(axes: Axes, results: Results) -> None:
    """Means over seeds and over `WINDOW` steps, with a band of one standard error."""
    for recipe, (label, colour) in CURVES.items():
        if not (runs := results.get(Arm("fresh", recipe))):
            continue
        rewards = np.array([run.rewards for run in runs.values()])
        firsts = range(0, rewards.shape[1], WINDOW)
        means = np.stack([rewards[:, first : first + WINDOW].mean(axis=1) for first in firsts], axis=1)
        steps, mean = np.minimum(np.array(firsts) + WINDOW, rewards.shape[1]), means.mean(axis=0)
        axes.plot(steps, mean, color=colour, label=label)
        if len(runs) > 1:
            error = means.std(axis=0, ddof=1) / np.sqrt(len(runs))
            axes.fill_between(steps, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.set(title="Training reward at staleness 0", xlabel="Step", ylim=(0, 1))
    if axes.lines:
        axes.legend(loc="lower left", frameon=False)


def draw_seeds(axes: Axes, results: Results, figure: Figure) -> None:
    """A dot for each seed, and a bar at their mean."""
    for row, (arm, runs) in enumerate(results.items()):
        values = [run.figures[figure] for run in runs.values()]
        colour = CURVES[arm.recipe][1] if arm.recipe in CURVES else OTHER_COLOUR
        axes.scatter(values, [row] * len(values), s=14, color=colour, alpha=0.5, linewidths=0)
        if values:
            axes.scatter(np.mean(values), row, s=130, marker="|", color=colour, linewidths=2)
    axes.set(title=figure.title, ylim=(len(results) - 0.5, -0.5))
    axes.set_yticks(range(len(results)), [arm.name for arm in results])


def draw(results: Results, path: Path) -> None:
    canvas = Canvas(figsize=(11, 4.2), dpi=130, layout="constrained")
    curves, finals, spikes = canvas.subplots(1, 3, width_ratios=(5, 2, 2))
    draw_curves(curves, results)
    draw_seeds(finals, results, FINAL)
    draw_seeds(spikes, results, SPIKES)
    spikes.tick_params(labelleft=False)
    for axes in canvas.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path)
