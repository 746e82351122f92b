"""The article's claims, each as a comparison of two arms, and the rule that judges them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from arms import Arm
from results import FINAL, SPIKES, Figure, Results


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Claim:
    """In `regime`, `recipe` has `relation` of `figure` than `other` has."""

    regime: str
    recipe: str
    relation: str
    """"more", "less", "no more" or "no less"."""

    figure: Figure
    other: str

    def difference(self, results: Results) -> Interval | None:
        """Paired by seed. None until two seeds have both arms."""
        runs, others = (results.get(Arm(self.regime, recipe), {}) for recipe in (self.recipe, self.other))
        pairs = [runs[s].figures[self.figure] - others[s].figures[self.figure] for s in runs if s in others]
        pairs = [difference for difference in pairs if not math.isnan(difference)]
        return interval_of(pairs) if len(pairs) > 1 else None

    def verdict(self, difference: Interval) -> str:
        """An effect is there if the interval is beyond 0, and else absent if it stops short of the margin."""
        _, low, high = difference
        least, most = (low, high) if self.relation.endswith("more") else (-high, -low)
        if least <= 0 and most >= self.figure.margin:
            return "not decidable"
        return "reproduced" if (least > 0) != self.relation.startswith("no ") else "not reproduced"


CLAIMS = [
    *(Claim(regime, "full", "no less", FINAL, "bf16") for regime in ("fresh", "stale")),
    *(Claim(regime, "full", "no more", SPIKES, "bf16") for regime in ("fresh", "stale")),
    *(Claim(regime, "baseline", "more", SPIKES, "full") for regime in ("fresh", "stale")),
    *(
        Claim("fresh", recipe, "more", SPIKES, "full")
        for recipe in ("no-dequantized", "no-four-over-six", "no-bf16-layers")
    ),
    Claim("fresh", "pretraining", "less", FINAL, "full"),
    *(Claim(regime, "sampler-only", "less", FINAL, "full") for regime in ("fresh", "stale")),
]


def student_quantile(freedom: int, share: float = 0.975) -> float:
    """With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine."""
    step, angle, mass = 1e-5, 0.0, 0.5
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    while mass < share:
        mass += scale * math.cos(angle + step / 2) ** (freedom - 1) * step
        angle += step
    return math.sqrt(freedom) * math.tan(angle)


def interval_of(values: Sequence[float]) -> Interval:
    """The mean, with Student's 95% interval."""
    mean, radius = fmean(values), student_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - radius, mean + radius)
