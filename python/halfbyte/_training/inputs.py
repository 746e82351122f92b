"""Opens what training and evaluation both need: tokenized prompts, and a judge."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._config.config import is_given
from halfbyte._data import DataSettings, Row, TokenizedDataset, load_dataset, tokenize
from halfbyte._data.dataset import Dataset
from halfbyte._data.tokenized import shared_prompts
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._rewards import RewardPool
from halfbyte._training.environments import EnvironmentJudge
from halfbyte._training.exchange import Judge
from halfbyte._training.grading import RewardJudge

_log = logging.getLogger("halfbyte")

_EMPTY_CHAT = [{"role": "user", "content": ""}]


class Inputs(NamedTuple):
    files: ModelFiles
    data: TokenizedDataset
    held_out: TokenizedDataset | None


def load_inputs(config: Config) -> Inputs:
    check_held_out(config)
    files = ModelFiles.find(config)
    settings, has_factory = config.data, bool(config.tools.environment_factory)
    if has_factory and not is_given(settings.source):  # As in TRL, the environment may make up every prompt.
        rows = [Row(_EMPTY_CHAT, None, {"prompt": _EMPTY_CHAT}, "the environment's own prompt")]
        data = tokenize(Dataset(rows * config.native["rl"]["prompts"], []), files.tokenizer, settings)
    else:
        data = load_prompts(settings, files, needs_prompts=not has_factory)
    if is_given(config.eval.source):
        held_out = load_prompts(config.eval_data(), files, config.eval.limit, needs_prompts=not has_factory)
        for warning in [] if config.has_environment else shared_prompts(data, held_out):
            _log.warning(warning)
        return Inputs(files, data, held_out)
    return Inputs(files, data, None)


def check_held_out(config: Config) -> None:
    for name, is_set in (("eval.every", config.eval.every), ("run.keep_best", config.run.keep_best)):
        if is_set and not is_given(config.eval.source):
            raise InputError(f"{name} is set, but there is nothing to evaluate on; set eval.source")
    if config.run.keep_best and not config.run.save_checkpoints:
        raise InputError("run.keep_best keeps a checkpoint, so it needs run.save_checkpoints")


def load_prompts(
    settings: DataSettings, files: ModelFiles, limit: int = 0, *, needs_prompts: bool = True
) -> TokenizedDataset:
    dataset = load_dataset(settings, None if needs_prompts else _EMPTY_CHAT)
    data = tokenize(replace(dataset, rows=dataset.rows[: limit or None]), files.tokenizer, settings)
    for note in (*dataset.notes, *data.notes):
        _log.info(note)
    return data


def prompts_of(texts: list[str], settings: DataSettings, files: ModelFiles) -> TokenizedDataset:
    rows = [{settings.prompt_column or "prompt": text} for text in texts]
    return tokenize(load_dataset(replace(settings, source=rows)), files.need_tokenizer(), settings)


def check_prompts(data: TokenizedDataset, files: ModelFiles) -> None:
    """Refuses now, by its row, a prompt that the sampler would refuse in the middle of a run."""
    positions, vocabulary = _core.max_positions(files.folder), _core.vocabulary(files.folder)
    for row, tokens in zip(data.rows, data.token_ids, strict=True):
        if len(tokens) >= positions:
            raise InputError(
                f"{row.origin}: the prompt has {len(tokens):,} tokens, which leaves no room in the model's "
                f"context of {positions:,}; set data.max_prompt_tokens to leave such prompts out"
            )
        check_token_id(max(tokens), vocabulary, f"{row.origin}: the prompt")


def check_token_id(token: int, vocabulary: int, holder: str) -> None:
    if token >= vocabulary:
        raise InputError(
            f"{holder} has the token id {token}, but the model's ids run from 0 to {vocabulary - 1}; "
            "use the model's own tokenizer"
        )


@contextmanager
def open_judge(config: Config, files: ModelFiles) -> Iterator[Judge]:
    if config.environment.factory or config.tools.are_used:
        with EnvironmentJudge(config, files) as judge:
            yield judge
    else:
        with RewardPool(config.reward) as pool:
            yield RewardJudge(pool, config, files)
