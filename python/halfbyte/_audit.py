"""Gathers the text for `halfbyte audit`, and names the engine's figures."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._config.config import changed_from_preset
from halfbyte._console import Progress
from halfbyte._data import TokenizedDataset
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._training.inputs import check_prompts, load_prompts

_log = logging.getLogger("halfbyte")

_Sequences = Iterator[tuple[list[int], list[int]]]
"""Each is a context, and the tokens after it that are scored."""

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_KEEP_KEYS = ("keep_first_layers", "keep_last_layers", "keep")


def audit(config: Config, *, tokens: int, budget: str | None, is_text: bool) -> dict[str, Any]:
    files, budget_bytes = ModelFiles.find(config), _bytes_in(budget) if budget else 0
    _core.Audit.check(files.folder, config.settings, budget_bytes)
    data = _load(config, files, is_text)
    if not is_text:
        check_prompts(data, files)
    config, files = files.calibrated(config, () if is_text else data.token_ids)
    prompts, responses = _gather(config, files, data, tokens, is_text)
    seed = config.native["rl"]["seed"] if config.model.random_weights else None
    work = _core.Audit(
        files.folder, config.settings, seed, prompts, responses, not is_text, budget_bytes, files.rounding
    )
    for warning in work.warnings:
        _log.warning(warning)
    steps = work.steps_left
    with Progress("auditing", steps, shown=config.log.progress) as progress:
        while work.steps_left:
            work.step()
            progress.update(steps - work.steps_left)

    report = work.report
    recipe = report.settings.sections()["recipe"]
    changed = {k: v for k, v in changed_from_preset("recipe", recipe).items() if k not in _KEEP_KEYS}
    kept = {"none": [], "last": report.last, "sensitive": report.sensitive}
    return {
        "model": config.model_name,
        "device": work.device,
        "text": "data" if is_text else "sampled",
        **_figures(report.totals),
        "recipes": {name: _figures(row) for name, row in report.recipes},
        "layers": [_figures(row) for row in report.layers],
        "backward": {name: _figures(row) for name, row in report.backward},
        "choices": {name: {"layers": kept[name], **_figures(row)} for name, row in report.choices},
        "recipe": {"preset": recipe["preset"], **changed, **{key: recipe[key] for key in _KEEP_KEYS}},
    }


def _bytes_in(size: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([a-z]+)", size.strip().lower())
    if not found or found[2] not in _UNITS or not 1 <= (count := float(found[1]) * _UNITS[found[2]]) < 2**62:
        raise InputError(f"--budget {size}: give a size with its unit, such as 24GiB, 300MiB or 25GB")
    return int(count)


def _load(config: Config, files: ModelFiles, is_text: bool) -> TokenizedDataset:
    if not is_text:
        return load_prompts(config.data, files)
    if files.tokenizer:  # A text may be of any length, since only its start is taken.
        files = replace(
            files, tokenizer=files.tokenizer.cutting_after(config.native["sampling"]["max_tokens"])
        )
    return load_prompts(replace(config.data, use_chat_template=False), files)


def _gather(
    config: Config, files: ModelFiles, data: TokenizedDataset, tokens: int, is_text: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """The sampler is gone when this returns, so that the audit has the device to itself."""
    prompts: list[list[int]] = []
    responses: list[list[int]] = []
    count = 0
    for prompt, response in _texts(data, config) if is_text else _samples(data, config, files, tokens):
        prompts.append(prompt)
        responses.append(response)
        count += len(response)
        if count >= tokens and len(prompts) >= 2:
            break
    if len(prompts) < 2:
        raise InputError(
            f"{config.data.source}: an audit needs two rows{' of two tokens or more' if is_text else ''}, "
            "one to choose layers by and one to hold out; give more"
        )
    if count < tokens:
        _log.warning(f"the data gave only {count:,} of {tokens:,} tokens; more rows would narrow the errors")
    return prompts, responses


def _texts(data: TokenizedDataset, config: Config) -> _Sequences:
    limit = config.native["sampling"]["max_tokens"]
    return ((ids[:1], ids[1 : 1 + limit]) for ids in data.token_ids if len(ids) > 1)


def _samples(data: TokenizedDataset, config: Config, files: ModelFiles, tokens: int) -> _Sequences:
    engine = files.open_engine(config, training=False)
    _log.info("sampling responses to audit")
    rest, at_once = iter(data.token_ids), max(2, -(-tokens // config.native["sampling"]["max_tokens"]))
    while prompts := list(islice(rest, at_once)):
        rollouts = engine.generate(prompts, config.settings.sampling, config.native["rl"]["seed"])
        yield from zip(prompts, (rollout.response for rollout in rollouts), strict=True)


def _figures(row: Mapping[str, float]) -> dict[str, float]:
    """The engine reports every figure as a float."""
    return {name: int(value) if name.endswith(("bytes", "tokens")) else value for name, value in row.items()}
