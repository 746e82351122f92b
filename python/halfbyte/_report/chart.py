"""Draws a line chart as SVG, for the report and for the simulator's page."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

Points = Mapping[int, float] | Mapping[float, float]

_WIDTH, _HEIGHT = 480, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 464, 12, 222
_MOST_POINTS = 400
_FEW_POINTS = 30
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes distinguish further settings.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
_DASHES = ("none", "6 3", "2 3", "8 3 2 3")


@dataclass(frozen=True)
class Series:
    """One setting: the line is the mean of its runs, and the band their range."""

    index: int
    label: str
    runs: Sequence[Points]
    marks: Sequence[tuple[float, float, str]] = ()
    """Points to ring, each with its tooltip."""

    dots: Sequence[tuple[float, float, str]] | None = None
    """Likewise, but filled. By default a short line has one at each step."""


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def place(self, value: float) -> str:
        share = ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)
        return f"{self.start + share * (self.end - self.start):.1f}"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def stroke(index: int) -> str:
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
    return f'stroke="{colour(index)}" stroke-dasharray="{dashes}" stroke-width="1.8"'


def draw(
    title: str,
    series: Sequence[Series],
    right: float,
    *,
    may_be_log: bool = False,
    top: float = 0,
    x_title: str = "step",
) -> str:
    """At least one series has a point. The y axis reaches `top`, or is logarithmic if that may help."""
    values = [value for one in series for run in one.runs for value in run.values()]
    positive = [value for value in values if value > 0]
    is_log = may_be_log and bool(positive) and max(positive) > 20 * statistics.median(positive)
    x = _x_axis(right)
    y = _log_axis(positive) if is_log else _linear_axis([*values, top])
    parts = [*_grid(x, y, x_title), *(part for one in series for part in _plot(one, x, y))]
    if not any(values):
        middle = f'x="{(_LEFT + _RIGHT) // 2}" y="{(_TOP + _BOTTOM) // 2}"'
        parts.append(f'<text {middle} text-anchor="middle" font-size="15">exactly 0 throughout</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _spacing(span: float) -> float:
    """A round distance that gives about five ticks."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)


def _x_axis(right: float) -> _Axis:
    last = math.ceil(max(right, 1))
    return _Axis([*range(0, last + 1, max(1, round(_spacing(last))))], 0, last, _LEFT, _RIGHT)


def _linear_axis(values: Sequence[float]) -> _Axis:
    low, high = min(0, *values), max(0, *values)
    high = high if high - low > 1e-30 else 1
    spacing = _spacing(high - low)
    ticks = [n * spacing for n in range(math.floor(low / spacing), math.ceil(high / spacing - 1e-9) + 1)]
    return _Axis(ticks, ticks[0], ticks[-1], _BOTTOM, _TOP)


def _log_axis(values: Sequence[float]) -> _Axis:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / 6))]
    return _Axis(ticks, low, high, _BOTTOM, _TOP, is_log=True)


def _tick_label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def _grid(x: _Axis, y: _Axis, x_title: str) -> Iterator[str]:
    yield '<g fill="#777" text-anchor="end">'
    for tick in y.ticks:
        yield f'<path d="M{_LEFT} {y.place(tick)}H{_RIGHT}" stroke="#888" stroke-opacity=".25"/>'
        yield f'<text x="{_LEFT - 6}" y="{y.place(tick)}" dy="4">{_tick_label(tick)}</text>'
    yield '</g><g fill="#777" text-anchor="middle">'
    for tick in x.ticks:
        yield f'<text x="{x.place(tick)}" y="{_BOTTOM + 17}">{_tick_label(tick)}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 4}">{escape(x_title)}</text></g>'


def _spread(runs: Iterable[Points]) -> list[tuple[float, float, float, float]]:
    """(step, least, mean, greatest). A long run's steps are pooled, which keeps each extreme in the band."""
    by_step: dict[float, list[float]] = {}
    for run in runs:
        for step, value in run.items():
            by_step.setdefault(step, []).append(value)
    steps = sorted(by_step)
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
    spread = []
    for pool in (steps[at : at + size] for at in range(0, len(steps), size)):
        values = [value for step in pool for value in by_step[step]]
        spread.append((statistics.fmean(pool), min(values), statistics.fmean(values), max(values)))
    return spread


def _plot(series: Series, x: _Axis, y: _Axis) -> Iterator[str]:
    def is_drawn(value: float) -> bool:
        return value > 0 or not y.is_log

    def path(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x.place(step)},{y.place(value)}" for step, value in pairs)

    def circles(kind: str, points: Iterable[tuple[float, float, str]], style: str) -> Iterator[str]:
        for step, value, note in points:
            if is_drawn(value):
                place = f'cx="{x.place(step)}" cy="{y.place(value)}"'
                yield f'<circle class="{kind}" {place} {style}><title>{escape(note)}</title></circle>'

    ink = colour(series.index)
    spread = _spread({step: value for step, value in run.items() if is_drawn(value)} for run in series.runs)
    yield f'<g class="setting-{series.index}"><title>{escape(series.label)}</title>'
    if any(least < greatest for _, least, _, greatest in spread):
        outline = [(s, least) for s, least, _, _ in spread] + [(s, most) for s, _, _, most in spread[::-1]]
        yield f'<polygon class="band" points="{path(outline)}" fill="{ink}" fill-opacity=".18"/>'
    line = path((step, mean) for step, _, mean, _ in spread)
    yield f'<polyline points="{line}" fill="none" stroke-linejoin="round" {stroke(series.index)}/>'
    dots = series.dots
    if dots is None and len(spread) <= _FEW_POINTS:
        dots = [(step, mean, f"{series.label}, step {step:g}: {mean:.4g}") for step, _, mean, _ in spread]
    yield from circles("point", dots or (), f'r="2.5" fill="{ink}"')
    yield from circles("spike", series.marks, f'r="5" fill="transparent" stroke="{ink}" stroke-width="2"')
    yield "</g>"
