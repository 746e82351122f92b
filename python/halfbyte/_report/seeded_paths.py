"""Recognizes a model or a dataset that each seed has its own of, by the seed in its path."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Config = dict[str, Any]

_INPUTS = ("model.path", "data.source", "eval.source")


def abstract_seeds(configs: Sequence[Config]) -> list[Config]:
    """Writes `starts/3/model` as `starts/{seed}/model`, where the runs bear that reading out.

    They do if no other seed uses the path, and some other seed has a path of the same pattern.
    """
    results = [dict(config) for config in configs]
    for key in _INPUTS:
        inputs = [
            (config, path, _pattern(path, seed), seed)
            for config in results
            if isinstance(path := config.get(key), str) and isinstance(seed := config.get("rl.seed"), int)
        ]
        by_path = _seeds_by((path, seed) for _, path, _, seed in inputs)
        owned = [(config, pattern, seed) for config, path, pattern, seed in inputs if len(by_path[path]) == 1]
        by_pattern = _seeds_by((pattern, seed) for _, pattern, seed in owned)
        for config, pattern, _ in owned:
            if len(by_pattern[pattern]) > 1:
                config[key] = pattern
    return results


def _seeds_by(uses: Iterable[tuple[str, int]]) -> dict[str, set[int]]:
    seeds: dict[str, set[int]] = defaultdict(set)
    for name, seed in uses:
        seeds[name].add(seed)
    return seeds


def _pattern(path: str, seed: int) -> str:
    """The last number that is the seed and is a whole name, or follows the word, as in `sft-seed-3`."""
    return re.sub(rf"^(.*(?:^|/|seed[-_=]?)){seed}(?=$|/|[._-]\D)", r"\1{seed}", path)
