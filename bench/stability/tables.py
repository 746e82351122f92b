"""The study's results as Markdown, and each run's figures as CSV."""

import math
from collections.abc import Sequence
from statistics import fmean

from claims import Claim
from results import FIGURES, Results


def table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in (titles, *rows))
    return "\n".join([head, "|---" * len(titles) + "|", *body])


def arms_table(results: Results) -> str:
    rows = []
    for arm, runs in results.items():
        rows.append([arm.name, len(runs), sum(run.has_collapsed for run in runs.values())])
        for figure in FIGURES:
            values = [value for run in runs.values() if not math.isnan(value := run.figures[figure])]
            rows[-1].append(f"{fmean(values):.{figure.digits}f}" if values else "")
    return table(["Arm", "Seeds", "Collapsed", *(figure.title for figure in FIGURES)], rows)


def claims_table(results: Results, claims: Sequence[Claim]) -> str:
    rows = []
    for claim in claims:
        if difference := claim.difference(results):
            mean, low, high = (f"{value:+.{claim.figure.digits}f}" for value in difference)
            text = f"{claim.figure.title}: {claim.recipe} has {claim.relation} than {claim.other}"
            rows.append([claim.regime, text, f"{mean} ({low} to {high})", claim.verdict(difference)])
    return table(["Regime", "Claim", "Difference", "Verdict"], rows)


def runs_csv(results: Results) -> str:
    rows: list[list[object]] = [["Arm", "Seed", "Collapsed", *(figure.title for figure in FIGURES)]]
    for arm, runs in results.items():
        for seed, run in runs.items():
            figures = (f"{run.figures[figure]:.6g}" for figure in FIGURES)
            rows.append([arm.name, seed, int(run.has_collapsed), *figures])
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
