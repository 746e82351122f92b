"""Has the engine calibrate a model, measure it and choose under `auto`, and says what it found."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._console import Progress
from halfbyte._errors import InputError
from halfbyte._interrupts import scratch_folder
from halfbyte._plan import describe_shrinking
from halfbyte._records import check_free_space
from halfbyte._text import Tokenizer, read_json_object, text_config

_log = logging.getLogger("halfbyte")

_MOST_PROMPTS = 2048


class Calibrated(NamedTuple):
    config: Config
    """With the recipe that was chosen."""

    rounding: _core.Rounding | None
    """Unless there is none, or it is in the folder of a whole model that trains."""

    record: dict[str, Any]
    """What was measured, as precision.json holds it."""


def calibrate(
    config: Config,
    folder: Path,
    tokenizer: Tokenizer | None,
    prompts: Sequence[Sequence[int]],
    measure: bool,
    workload: _core.Workload | None,
) -> Calibrated:
    """Without `measure`, it does only what the recipe needs, which may be nothing."""
    is_random = config.model.random_weights
    _warn_of_another_policy(config, folder)
    # Data is often sorted by task. The legacy generator's stream is frozen, so the choice is too.
    chosen_rows = np.random.RandomState(0).permutation(len(prompts))[:_MOST_PROMPTS].tolist()
    with scratch_folder() as scratch:
        file = scratch / _core.ROUNDING_FILE
        work = _core.Calibration(
            folder,
            config.settings,
            config.native["rl"]["seed"] if is_random else None,
            [prompts[row] for row in chosen_rows],
            first_token(folder),
            tokenizer.size if tokenizer else 0,
            tokenizer.eos_token_ids if tokenizer else [],
            file,
            measure and not is_random,
            workload,
        )
        chooses = len(work.measured) > 1
        if work.fits:
            needed = _core.parameter_count(folder, config.settings) * 17 // 16
            check_free_space(file.parent, needed, "the rounding", "set TMPDIR to a folder on a larger disk")
        try:
            _run(work, config, bool(prompts))
        except InputError as error:
            if work.fits or chooses:
                raise
            _log.warning(f"the KL from BF16 was not measured: {error}")
        rounding = _core.Rounding(file) if file.exists() else None  # It stays open.
    if config.has_adapter:
        rounding = work.rounding

    chosen = config.with_settings(work.settings)
    rows = [_row(each) for each in work.measured] if work.is_done else []
    record = {
        "recipe": recipe_name(chosen.native["recipe"]),
        "kl_from_bf16": rows[work.chosen]["kl"] if rows else None,
        "tokens": work.measured_tokens,
        "measured": rows,
    }
    if rows:
        _report(record, chosen.native["recipe"], chooses)
    if work.shrinks:
        roomy = work.measured[work.chosen].kl_on_a_larger_card if rows else None
        record |= {
            "quantized_to_fit": describe_shrinking(chosen.native["recipe"]),
            "kl_on_a_larger_card": roomy,
        }
        if roomy is not None:
            cost = (
                f"that takes the KL from BF16 from {roomy:.4f} to {record['kl_from_bf16']:.4f} nats a token"
            )
        elif is_random:
            cost = "random weights cannot show what that costs"
        else:
            cost = "a quantized checkpoint has no BF16 weights to measure the cost against"
        _log.info(f"to fit in memory, auto takes {record['quantized_to_fit']}; {cost}")
    return Calibrated(chosen, rounding, record)


def fitted_tokens(recipe: Mapping[str, Any]) -> int:
    """Only NVFP4 weights are fitted, whatever the setting says."""
    return int(recipe["calibration_tokens"]) if recipe["format"] == "nvfp4" else 0


def recipe_name(recipe: Mapping[str, Any]) -> str:
    is_calibrated = fitted_tokens(recipe) and recipe["preset"] != "auto"
    return f"calibrated {recipe['preset']}" if is_calibrated else str(recipe["preset"])


def _warn_of_another_policy(config: Config, folder: Path) -> None:
    """Where a calibrated model or adapter is about to run without the rounding that it was saved with."""
    recipe, saved = config.native["recipe"], Path(config.native["lora"]["adapter"] or folder)
    recorded = _core.recorded_settings(saved)
    before = recorded.sections()["recipe"] if recorded else None
    if not before or not before["calibration_tokens"] or _core.stored_settings(folder):
        return
    if recipe["format"] == "nvfp4" and not recipe["calibration_tokens"]:
        _log.warning(
            f"{saved} was saved under {recipe_name(before)}, and {recipe['preset']} rounds it plainly, so "
            "this is another policy; to keep its own, name no recipe"
        )
    elif recipe["calibration_tokens"] and saved == folder and not (folder / _core.ROUNDING_FILE).exists():
        _log.warning(
            f"{folder / _core.ROUNDING_FILE} is missing, so this is not quite the policy that was saved"
        )


def _run(work: _core.Calibration, config: Config, has_prompts: bool) -> None:
    if work.is_done:
        return
    if work.fits:
        text = "its answers to the prompts" if has_prompts else "its own unprompted samples"
        _log.info(f"calibrating the model's rounding on {text}")
    with Progress("calibrating" if work.fits else "measuring", 100, shown=config.log.progress) as progress:
        while not work.is_done:
            work.step()
            progress.update(int(100 * work.progress))


def first_token(folder: Path) -> int:
    """What an unprompted sample starts from: the token that begins a document, or else ends one."""
    config = text_config(read_json_object(folder / "config.json"))
    named = [config.get(key) for key in ("bos_token_id", "eos_token_id")]
    ids = [token for value in named for token in (value if isinstance(value, list) else [value])]
    size = config.get("vocab_size", math.inf)  # Gemma 3's configs may leave it out.
    return next((token for token in ids if isinstance(token, int) and 0 <= token < size), 0)


def _row(measured: _core.MeasuredRecipe) -> dict[str, Any]:
    recipe = measured.settings.sections()["recipe"]
    return {"recipe": recipe_name(recipe), "kl": measured.kl, "kl_error": measured.kl_error}


def _report(record: Mapping[str, Any], recipe: Mapping[str, Any], chose: bool) -> None:
    figures = ", ".join(f"{row['recipe']} {row['kl']:.3f}" for row in record["measured"])
    _log.info(f"KL from BF16, in nats a token over {record['tokens']:,} tokens: {figures}")
    limit, kl = _core.ACCEPTABLE_KL, record["kl_from_bf16"]
    if chose:
        fitted = f", fitted to {count:,} tokens" if (count := recipe["calibration_tokens"]) else ""
        _log.info(
            f"auto chose {record['recipe']}{fitted}: "
            + (f"the first under {limit}" if kl < limit else "the lowest")
        )
    if kl >= limit:
        _log.warning(
            f"{record['recipe']} is {kl:.3f} nats from this model in BF16, and above {limit} that tends "
            f"to cost reward. What would help: {_advice(recipe, chose)}"
        )


def _advice(recipe: Mapping[str, Any], chose: bool) -> str:
    is_best = recipe["calibration_tokens"] and recipe["activation_scope"] == "none"
    remedies = ["recipe.kv_format=bf16"] if recipe["kv_format"] != "bf16" else []
    if recipe["format"] == "nvfp4" and (chose or is_best):
        remedies.append("keeping the layers that `halfbyte audit` names in BF16, or --recipe mxfp8")
    elif recipe["format"] == "nvfp4":
        remedies.append("--recipe auto, which calibrates the weights and may leave activations in BF16")
    elif recipe["format"] != "bf16":
        remedies.append("--recipe bf16")
    return "; or ".join(reversed(remedies))
