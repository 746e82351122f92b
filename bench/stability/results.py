"""Reads the study's finished runs, and works out the figures by which arms are compared."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from arms import Arm


@dataclass(frozen=True)
class Figure:
    title: str
    digits: int
    margin: float
    """The least difference that would matter."""


FINAL = Figure("Held-out reward", 3, 0.05)
LEARNING = Figure("Mean training reward", 3, 0.05)
SPIKES = Figure("Spikes", 1, 5)
ROUGHNESS = Figure("Roughness", 3, 0.05)
FIGURES = (FINAL, LEARNING, SPIKES, ROUGHNESS)


@dataclass(frozen=True)
class Run:
    figures: dict[Figure, float]
    has_collapsed: bool
    """It ended with less than half the held-out reward that it began with."""


Results = dict[Arm, dict[int, Run]]
"""Each arm's finished runs, by seed."""


def folder_of(out: Path, arm: Arm, seed: int) -> Path:
    return out / arm.name / str(seed)


def is_finished(folder: Path, steps: int) -> bool:
    if not (path := folder / "summary.json").exists():
        return False
    summary = json.loads(path.read_text())
    return summary["finished"] and summary["steps"] == steps


def roughness(norms: Sequence[float | None]) -> float:
    """The mean change in the gradient norm's logarithm, between neighbouring steps that both have one."""
    changes = [abs(math.log(now / before)) for before, now in pairwise(norms) if before and now]
    return fmean(changes) if changes else math.nan


def read_run(folder: Path) -> Run:
    summary = json.loads((folder / "summary.json").read_text())
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[: summary["steps"]]]
    figures = {
        FINAL: summary["eval_after"],
        LEARNING: fmean(row["reward"] for row in rows),
        SPIKES: summary["grad_spikes"],
        ROUGHNESS: roughness([row["grad_norm"] for row in rows]),
    }
    return Run(figures, summary["eval_after"] < summary["eval_before"] / 2)


def read_results(out: Path, arms: Sequence[Arm], seeds: Sequence[int], steps: int) -> Results:
    return {
        arm: {seed: read_run(run) for seed in seeds if is_finished(run := folder_of(out, arm, seed), steps)}
        for arm in arms
    }
