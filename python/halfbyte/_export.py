"""`halfbyte export`: the engine writes and measures, and this adds the tokenizer and the advice."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calibration import first_token, fitted_tokens
from halfbyte._config import Config
from halfbyte._config.config import is_given
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._owned import RECORD, SavedFolder, remove_staged, staged_in
from halfbyte._records import check_free_space, staging, writing
from halfbyte._training.folder import held
from halfbyte._training.inputs import check_prompts, load_prompts

_log = logging.getLogger("halfbyte")

_PLACEHOLDERS = (
    "without --data every input_scale is a placeholder of 1, which engines on Blackwell would use as it "
    "stands. Export again with --data, or serve in a way that ignores it: weight-only (the default before "
    "Blackwell; in vLLM, --linear-backend marlin --moe-backend marlin), or routed experts with per-token "
    "scales (in SGLang, SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1 and "
    "--moe-runner-backend flashinfer_trtllm_routed)"
)
_WEIGHT_ONLY = (
    "without --data there are no input scales, so the folder is declared weight-only: engines need no "
    "setting, and keep activations in BF16 on every card. Export again with --data for 4-bit activations"
)
_REQUANTIZED = (
    "this model is already quantized, so the folder holds its decoded weights, which a recipe may round to "
    "other codes. For the very same policy, export as modelopt or compressed-tensors"
)


def export(config: Config, format: str, out: Path, *, limit: int, shard_bytes: int) -> dict[str, Any]:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is in use; give --out a new or empty folder")
    with held(out):
        _clear_interrupted(out)
        return _export(config, format, out, limit, shard_bytes)


def _clear_interrupted(out: Path) -> None:
    """Refuses a folder that holds anything but what an interrupted export has left."""
    with writing(out):
        for staged in (path for path, name in staged_in(out).items() if name == "export"):
            if (staged / "config.json").exists() or _core.is_adapter(staged):
                # Its other files may have been moved into place.
                SavedFolder(out).discard(keep_folder=True)
            remove_staged(staged)
        entries = list(out.iterdir())
        # Version 0.1 wrote its shards in place.
        are_shards = all(
            re.fullmatch(r"model(-\d{5}-of-\d{5})?\.safetensors(\.partial)?", e.name) for e in entries
        )
        if entries and not (are_shards and any(entry.suffix == ".partial" for entry in entries)):
            raise InputError(f"{out} is in use; give --out a new or empty folder")
        for entry in entries:
            entry.unlink()


def _export(config: Config, format: str, out: Path, limit: int, shard_bytes: int) -> dict[str, Any]:
    if format == "peft" and not config.native["lora"]["adapter"]:
        raise InputError(
            f"--format peft writes an adapter, and {config.model_name} is a whole model; "
            "train one with --lora"
        )
    files = ModelFiles.find(config)
    # No quantized export is smaller than four bits and a share of a scale for each weight.
    least = files.trained_bytes(config) if format == "peft" else files.plain_bytes(config)
    least = least + files.rounding_bytes(config) if format in ("hf", "peft") else least * 9 // 32
    check_free_space(out, least, "the weights", "choose another --out")
    prompts: Sequence[list[int]] = []
    if is_given(config.data.source):
        data = load_prompts(config.data, files, limit)
        check_prompts(data, files)
        prompts = data.token_ids
    config, files = files.calibrated(config, prompts)
    if prompts:
        _log.info(f"Sampling {len(prompts):,} prompts twice, to calibrate and to measure")
    vocabulary, ends = (files.tokenizer.size, files.tokenizer.eos_token_ids) if files.tokenizer else (0, ())
    with staging(out / "export") as staged:
        report = _core.export_model(
            files.folder,
            config.settings,
            format,
            staged,
            shard_bytes,
            prompts,
            vocabulary,
            ends,
            files.rounding,
            first_token(files.folder),
        )
        files.complete(staged, config.native["sampling"]["stop_token_ids"])
        SavedFolder(out).fill(staged)
        (out / RECORD).unlink()  # It is the user's now: no command writes here again.

    recipe, warnings = config.native["recipe"], report.warnings
    input_scales = None
    if format not in ("hf", "peft") and recipe["format"] == "nvfp4" and recipe["activation_scope"] != "none":
        if prompts:
            input_scales = "calibrated"
        elif report.declares_activations:
            input_scales = "placeholders"
            warnings.append(_PLACEHOLDERS)
        else:
            warnings.append(_WEIGHT_ONLY)
    if format == "hf" and _core.stored_settings(files.folder):
        warnings.append(_REQUANTIZED)
    for warning in warnings:
        _log.warning(warning)
    shards = list(out.glob("*.safetensors"))
    return {
        "out": str(out),
        "format": format,
        "recipe": recipe["preset"],
        "calibration_tokens": fitted_tokens(recipe),
        **({"base": "@".join(filter(None, _core.adapter_base(out)))} if format == "peft" else {}),
        "shards": len(shards),
        "bytes": sum(shard.stat().st_size for shard in shards),
        "input_scales": input_scales,
        "tokens": report.measured_tokens,
        "kl": {d.serving: {"mean": d.kl, "standard_error": d.standard_error} for d in report.drifts},
        "warnings": warnings,
    }
