"""The page's charts. page.css restyles some series by their index."""

from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._report.chart import Series, draw

Rows = Sequence[Mapping[str, Any]]

_THRESHOLD, _MISMATCH, _FRONTIER, _CHOSEN = range(10, 14)
# The axes stay still while a slider moves, so a larger drift is drawn at the top.
_MOST_DRIFT, _MOST_PEAK_DRIFT = 2.0, 1.5


def drift(history: Rows) -> str:
    def line(name: str) -> dict[int, float]:
        return {step: min(row[name], _MOST_DRIFT) for step, row in enumerate(history, 1)}

    drifts = line("drift")
    spikes = [(at, drifts[at], f"Spike at step {at}") for at in drifts if history[at - 1]["grad_spike"]]
    series = [
        Series(_MISMATCH, "mismatch", [line("mismatch")], dots=()),
        Series(0, "drift", [drifts], spikes, ()),
    ]
    return draw("Drift at each step", [_threshold(len(history)), *series], len(history), top=_MOST_DRIFT)


def reward(history: Rows) -> str:
    rewards = {step: row["reward"] for step, row in enumerate(history, 1)}
    return draw("Reward at each step", [Series(0, "reward", [rewards], dots=())], len(history), top=1)


def frontier(by_recipe: Mapping[str, Rows], chosen: Mapping[str, float]) -> str:
    def place(point: Mapping[str, float]) -> tuple[float, float]:
        return point["tokens_per_second"], min(point["drift"], _MOST_PEAK_DRIFT)

    points = [point for own in by_recipe.values() for point in own]
    right = 1.05 * max(point["tokens_per_second"] for point in [chosen, *points])
    best = dict(place(point) for point in points if point["is_on_frontier"])
    series = [_threshold(right), Series(_FRONTIER, "frontier", [best], dots=())]
    for index, (recipe, own) in enumerate(by_recipe.items()):
        dots = [(*place(point), point["note"]) for point in own]
        series.append(Series(index, recipe, [dict(map(place, own))], dots=dots))
    series.append(Series(_CHOSEN, "Your setting", [], [(*place(chosen), "Your setting")]))
    title = "peak drift against tokens a second"
    return draw(title, series, right, top=_MOST_PEAK_DRIFT, x_title=title)


def _threshold(right: float) -> Series:
    return Series(_THRESHOLD, "threshold", [{0.0: 1.0, right: 1.0}], dots=())
