"""Settles a run's recipe once. A resumed run takes it, with its rounding, from the run's folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._model import ModelFiles
from halfbyte._records import read_record, to_json, write_atomically
from halfbyte._training.folder import RunFolder

_log = logging.getLogger("halfbyte")


def settle(
    config: Config, files: ModelFiles, prompts: Sequence[Sequence[int]], folder: RunFolder, resume: bool
) -> tuple[Config, ModelFiles]:
    saved = folder.saved_checkpoints() if resume else []
    record = read_record(folder.precision) if saved and folder.precision.exists() else {}
    if record.pop("settings", None) != config.native["recipe"]:
        if is_elsewhere := config.cluster.address not in ("", "local"):
            _log.info("`halfbyte audit`, on a machine with a GPU, measures the recipe's KL from BF16")
        return files.calibrated(config, prompts, measure=not is_elsewhere)

    if record.get("kl_from_bf16"):
        _log.info(f"{record['recipe']} was {record['kl_from_bf16']:.3f} nats a token from BF16 at the start")
    if not config.native["recipe"]["calibration_tokens"]:
        return config, replace(files, precision=record)
    path = saved[-1].path / _core.ROUNDING_FILE
    if not path.exists():
        _log.warning(
            f"{path} is missing, so it is fitted again; that has the same bits only on the same device"
        )
        return files.calibrated(config, prompts, measure=True)
    return config, replace(files, precision=record, rounding=_core.Rounding(path))


def record(config: Config, files: ModelFiles, folder: RunFolder) -> None:
    fields = {**(files.precision or {}), "settings": config.native["recipe"]}
    write_atomically(folder.precision, to_json(fields, indent=2) + "\n")
