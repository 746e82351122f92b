"""Recognizes a model or a dataset that each seed has its own of, by the seed in its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Config = dict[str, Any]

_INPUTS = ("model.path", "data.source", "eval.source")


def abstract_seeds(configs: Sequence[Config]) -> list[Config]:
    """Writes `starts/3/model` as `starts/{seed}/model`, where the runs bear that reading out.

    They do if no other seed uses the path, and some other seed has a path of the same pattern.
    """
    results = [dict(config) for config in configs]
    for key in _INPUTS:
        users: dict[str, set[int]] = defaultdict(set)
        inputs = [
            (config, path, seed)
            for config in results
            if isinstance(path := config.get(key), str) and isinstance(seed := config.get("rl.seed"), int)
        ]
        for _, path, seed in inputs:
            users[path].add(seed)
        owned = [
            (config, _pattern(path, seed), seed) for config, path, seed in inputs if len(users[path]) == 1
        ]
        for config, pattern, seed in owned:
            if any(other == pattern and its_seed != seed for _, other, its_seed in owned):
                config[key] = pattern
    return results


def _pattern(path: str, seed: int) -> str:
    """The last number that is the seed and is a whole name, or follows the word, as in `sft-seed-3`."""
    return re.sub(rf"^(.*(?:^|/|seed[-_=]?)){seed}(?=$|/|[._-]\D)", r"\1{seed}", path)
