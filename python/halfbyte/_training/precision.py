"""Settles a run's recipe once. A resumed run takes it, with its rounding, from the run's folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calibration import recipe_name
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._plan import workload_of
from halfbyte._records import read_record, to_json, write_atomically
from halfbyte._training.folder import RunFolder
from halfbyte._training.method import Method

_log = logging.getLogger("halfbyte")

# A rounding serves whatever else of the recipe changes.
_OF_ROUNDING = ("format", "calibration_tokens", "weight_blocks", "quantize_", "keep", "eight_bit")


def settle(
    config: Config, files: ModelFiles, method: Method, folder: RunFolder, resume: bool
) -> tuple[Config, ModelFiles]:
    recipe = config.native["recipe"]
    saved = folder.saved_checkpoints() if resume else []
    is_elsewhere = config.cluster.address not in ("", "local")
    if saved or (resume and config.has_adapter):
        record = read_record(folder.precision) if folder.precision.exists() else {}
        is_same = record.pop("settings", None) == recipe
        kl = record.get("kl_from_bf16")
        if is_same and isinstance(kl, float):
            _log.info(f"{recipe_name(recipe)} was {kl:.3f} nats a token from BF16 when it was measured")
        else:
            record = {"recipe": recipe_name(recipe), "kl_from_bf16": None}
        rounding = None
        if recipe["calibration_tokens"] and not config.has_adapter:
            rounding = _rounding_in(saved[-1].path, recipe)
        elif recipe["calibration_tokens"] and (saved or (is_same and folder.rounding.exists())):
            rounding = _rounding_of_base(folder, saved[-1].path if saved else None, recipe)
        if rounding and not (is_same or is_elsewhere or config.model.random_weights):
            record = _measure_checkpoint(config, files, method, saved[-1].path) or record
        if rounding or (is_same and not recipe["calibration_tokens"]):
            return config, replace(files, precision=record, rounding=rounding)
    if is_elsewhere and not recipe["calibration_tokens"]:
        _log.info("`halfbyte audit`, on a machine with a GPU, measures the recipe's KL from BF16")
    workload = workload_of(method.engine_config(config), True, method.longest_prompt)
    return files.calibrated(config, method.prompts, measure=not is_elsewhere, workload=workload)


def _measure_checkpoint(
    config: Config, files: ModelFiles, method: Method, checkpoint: Path
) -> dict[str, Any] | None:
    """Under a recipe that has changed. The checkpoint has the run's rounding, so nothing is fitted."""
    if config.has_adapter:
        config = config.with_native("lora", adapter=str(checkpoint))
    else:
        files = replace(files, folder=checkpoint)
    return files.calibrated(config, method.prompts, measure=True)[1].precision


def _changes_to_rounding(checkpoint: Path, recipe: Mapping[str, Any]) -> list[str]:
    recorded = _core.recorded_settings(checkpoint)
    before = recorded.sections()["recipe"] if recorded else {}
    return [key for key, value in recipe.items() if key.startswith(_OF_ROUNDING) and before.get(key) != value]


def _rounding_of_base(
    folder: RunFolder, checkpoint: Path | None, recipe: Mapping[str, Any]
) -> _core.Rounding:
    if checkpoint and (changes := _changes_to_rounding(checkpoint, recipe)):
        raise InputError(
            f"cannot resume with another recipe.{changes[0]}: an adapter is bound to the rounding of its "
            "base; leave the recipe as the run had it"
        )
    if not folder.rounding.exists():
        raise InputError(
            f"cannot resume: {folder.rounding} is missing, and an adapter is bound to the rounding of "
            "its base; put it back, or leave the recipe as the run had it"
        )
    return _core.Rounding(folder.rounding)


def _rounding_in(checkpoint: Path, recipe: Mapping[str, Any]) -> _core.Rounding | None:
    path = checkpoint / _core.ROUNDING_FILE
    if not path.exists() or _changes_to_rounding(checkpoint, recipe):
        _log.warning(
            f"{checkpoint} has no rounding for this recipe, so one is fitted to the starting model; "
            "the policy may then differ from the one that was saved"
        )
        return None
    try:
        return _core.Rounding(path)
    except InputError as error:
        raise InputError(
            f"cannot resume: {error}\nAny other checkpoint of this run has the same file."
        ) from None


def record(config: Config, files: ModelFiles, folder: RunFolder) -> None:
    if config.has_adapter and files.rounding:
        stored = _core.Rounding(folder.rounding).fingerprint if folder.rounding.exists() else None
        if stored != files.rounding.fingerprint:
            files.rounding.save(folder.path)
    fields = {**(files.precision or {}), "settings": config.native["recipe"]}
    write_atomically(folder.precision, to_json(fields, indent=2) + "\n")
