"""Draws each seed's rewards in each arm of the study on a pretrained model."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

PANELS = {"after": "Held-out reward after training", "training": "Mean training reward"}
COLOUR = "#0072b2"


def draw(runs: dict[str, list[dict[str, float]]], path: Path) -> None:
    """A dot for each seed, and a bar at their mean. The line is the first arm's mean."""
    canvas = Figure(figsize=(9, 1 + 0.25 * len(runs)), dpi=130, layout="constrained")
    for axes, (figure, title) in zip(canvas.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        for place, rows in enumerate(runs.values()):
            values = [row[figure] for row in rows]
            axes.scatter(values, [place] * len(values), s=16, color=COLOUR, alpha=0.5, linewidths=0)
            axes.scatter(fmean(values), place, s=130, marker="|", color=COLOUR, linewidths=2)
            if place == 0:
                axes.axvline(fmean(values), color="#bbbbbb", linewidth=1, zorder=0)
        axes.set(title=title, ylim=(len(runs) - 0.5, -0.5))
        axes.set_yticks(range(len(runs)), list(runs))
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path)
