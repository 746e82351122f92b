"""Reads runs' folders, finished or not, and gathers the seeds of each setting."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halfbyte._config.config import changed_from_preset
from halfbyte._config.files import read_toml
from halfbyte._errors import InputError
from halfbyte._records import with_failed_share
from halfbyte._report.samples import ShownGroup, groups_by_step, show_value
from halfbyte._report.seeded_paths import abstract_seeds
from halfbyte._text import read_text
from halfbyte._training.folder import RunFolder

Row = dict[str, Any]

# Runs that differ only in these are repeats of one setting.
_INCIDENTAL = ("run.", "log.", "rl.seed", "engine.threads")
_MOST_IN_LABEL = 3


@dataclass(frozen=True)
class Run:
    path: Path
    config: dict[str, Any]
    """By "section.key"."""

    metrics: list[Row]
    evaluations: list[Row]
    samples: dict[int, list[ShownGroup]]
    is_finished: bool

    @classmethod
    def read(cls, path: Path, whole_steps: Collection[int]) -> "Run":
        folder = RunFolder(path)
        sections = {name: keys for name, keys in read_toml(folder.config).items() if isinstance(keys, dict)}
        config = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
        # A demo's folder holds its own model and data, whose paths would tell its seeds apart.
        home = f"{config.get('run.out') or path.absolute()}{os.sep}"
        group, prompts = _count(config, "rl.group"), _count(config, "rl.prompts")
        metrics = [with_failed_share(row, prompts * group) for row in folder.metrics.rows()]
        sampled = len(metrics) * min(_count(config, "log.samples"), prompts) * group
        return cls(
            path,
            {
                key: value.removeprefix(home) if isinstance(value, str) else value
                for key, value in config.items()
            },
            metrics,
            list(folder.evaluations.rows()),
            groups_by_step(folder.samples.rows(), sampled, whole_steps),
            _has_finished(folder.summary),
        )


@dataclass(frozen=True)
class Setting:
    label: str
    runs: list[Run]


def points(rows: Iterable[Row], name: str) -> dict[int, float]:
    """A figure by step, where it has a value."""
    values = ((row["step"], row.get(name)) for row in rows)
    return {step: value for step, value in values if isinstance(value, int | float) and math.isfinite(value)}


def find_settings(folders: Sequence[str], whole_steps: Collection[int] = ()) -> list[Setting]:
    """Each folder is a run's, or holds runs at any depth."""
    paths: dict[Path, Path] = {}
    try:
        for folder in (Path(name).expanduser() for name in folders):
            if not folder.is_dir():
                raise InputError(f"{folder}: no such folder; name a run's folder, or one that holds runs")
            if not (found := list(_runs_under(folder))):
                raise InputError(
                    f"{folder} holds no run (no config.toml); name the --out of `halfbyte train`"
                )
            paths |= {path.resolve(): path for path in found}
        runs = [Run.read(path, whole_steps) for path in paths.values()]
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot read it: {error.strerror}; check its permissions"
        ) from None
    configs = abstract_seeds([run.config for run in runs])
    runs = [replace(run, config=config) for run, config in zip(runs, configs, strict=True)]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(_show(_essentials(run)), []).append(run)
    differences = differing_keys([group[0] for group in groups.values()])
    labels = [_label(group, differences) for group in groups.values()]
    return [
        Setting(label if labels.count(label) == 1 else f"{label} ({group[0].path})", group)
        for label, group in zip(labels, groups.values(), strict=True)
    ]


def differing_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in _essentials(run))
    return [key for key in keys if len({_show(run.config.get(key)) for run in runs}) > 1]


def _runs_under(folder: Path) -> Iterator[Path]:
    for parent, children, files in os.walk(folder):
        children.sort()
        if "config.toml" in files and _is_run(Path(parent), files):
            children.clear()
            yield Path(parent)


def _is_run(folder: Path, files: Sequence[str]) -> bool:
    """Other programs have a config.toml too. A run that has just started has nothing else."""
    return "metrics.jsonl" in files or read_text(folder / "config.toml").startswith("format_version")


def _essentials(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.config.items() if not key.startswith(_INCIDENTAL)}


def _label(runs: Sequence[Run], differences: Sequence[str]) -> str:
    """The recipe and what else sets it apart; or, where that is long, the folder."""
    config = runs[0].config
    keys = [key for key in differences if key != "recipe.preset" and not _follows_preset(config, key)]
    if len(keys) > _MOST_IN_LABEL:
        return f"{config.get('recipe.preset', 'run')} ({runs[0].path})"
    parts = [config.get("recipe.preset", "run"), *(f"{key}={show_value(config.get(key))}" for key in keys)]
    return ", ".join(map(str, parts))


def _follows_preset(config: dict[str, Any], key: str) -> bool:
    section, _, name = key.partition(".")
    if name == "preset" or (preset := config.get(f"{section}.preset")) is None:
        return False
    try:
        return not changed_from_preset(section, {"preset": preset, name: config.get(key)})
    except InputError:  # Another release's preset.
        return False


def _show(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)


def _count(config: dict[str, Any], key: str) -> int:
    return value if isinstance(value := config.get(key), int) and value > 0 else 1


def _has_finished(summary: Path) -> bool:
    try:
        return summary.exists() and json.loads(summary.read_bytes())["finished"] is True
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{summary} is damaged; delete it") from None
