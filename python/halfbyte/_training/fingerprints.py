"""Fingerprints of a run's inputs. Each checkpoint keeps them, so that a resumed run can say what changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halfbyte._config import Config
from halfbyte._config.files import saved_sections
from halfbyte._data import TokenizedDataset
from halfbyte._data.demonstrations import Demonstrations
from halfbyte._errors import InputError
from halfbyte._owned import digest
from halfbyte._records import FORMAT_VERSION, StepLog, to_json, write_atomically
from halfbyte._text import read_json_object
from halfbyte._training.distill import find_teacher
from halfbyte._training.inputs import Inputs

_FILE = "inputs.json"
_WEIGHT_BYTES = 2**28
"""Of larger weights, this much is read."""

_DATA_CHANGES = {
    "prompts": "has other prompts than before",
    "order": "has its rows in another order, so some prompts will be skipped and others repeated",
    "labels": "has other labels than before",
    "replies": "has other demonstrations than before",
    "tokens": "gives other tokens than before; the tokenizer, the chat template or its arguments changed",
}


class Fingerprints:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config, self._inputs, self._model = config, inputs, config.model_name
        teacher = str(config.model.teacher)
        self._values: dict[str, Any] = {
            "data": _of_data(inputs.data),
            "eval": _of_data(inputs.held_out) if inputs.held_out else None,
            "model": _of_model(inputs.files.folder, config.native["lora"]["adapter"]),
            "teacher": _of_model(*find_teacher(config)) if teacher and teacher != self._model else {},
            "code": {Path(file).name: digest(Path(file)) for file in _python_files(saved_sections(config))},
        }

    def add_kernels(self, gpu_kernels: str) -> None:
        """They are known only once the device has opened. A CPU has none."""
        self._values["gpu_kernels"] = gpu_kernels or None

    def save(self, checkpoint: Path) -> None:
        write_atomically(checkpoint / _FILE, to_json(self._values, indent=1) + "\n")

    def changes_since(self, checkpoint: Path, samples: StepLog) -> list[str]:
        if not (checkpoint / _FILE).exists():
            from halfbyte._version_0_1 import differences

            return differences(self._config, self._inputs, samples)
        before, now = read_json_object(checkpoint / _FILE), self._values
        if before.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{checkpoint / _FILE} has an unknown format version; upgrade Halfbyte")
        changes = []
        for key, name in (("data", "the training data"), ("eval", "the held-out data")):
            if before.get(key) and now[key] and (parts := _differing(before[key], now[key], _DATA_CHANGES)):
                # Other prompts bring another order and other tokens with them.
                shown = parts[:1] if parts[0] == "prompts" else parts
                changes += [f"{name} {_DATA_CHANGES[part]}" for part in shown]
        adapter = self._config.native["lora"]["adapter"]
        start = f"{self._config.model.path} with the adapter {adapter}" if adapter else self._model
        for part in _differing(before.get("model", {}), now["model"], ("weights", "config")):
            effect = ", so a KL term has another reference" if part == "weights" else ""
            changes.append(f"the starting model, {start}, has changed in its {part}{effect}")
        if now["teacher"] and _differing(before.get("teacher", {}), now["teacher"], ("weights", "config")):
            changes.append("the teacher has changed")
        earlier, kernels = before.get("gpu_kernels"), now.get("gpu_kernels")
        if earlier and kernels and earlier != kernels:
            changes.append(
                f"it ran on the {earlier} kernels, and now on the {kernels} ones, whose last bits may "
                "differ; engine.gpu_kernels chooses"
            )
        return changes + [
            f"{file} has been edited" for file in _differing(before.get("code", {}), now["code"], now["code"])
        ]


def _differing(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key in before and before[key] != now[key]]


def _of_data(data: TokenizedDataset) -> dict[str, str]:
    """The sums are the same in any order, so that sorting the rows changes "order" alone."""
    order, sums = hashlib.sha256(), dict.fromkeys(("prompts", "labels", "tokens"), 0)
    for row, tokens in zip(data.rows, data.token_ids, strict=True):
        prompt = _hash(json.dumps(row.prompt, sort_keys=True, default=str))
        order.update(b"%x," % prompt)
        sums["prompts"] += prompt
        sums["labels"] += _hash(f"{prompt} {to_json({'label': row.label})}")
        sums["tokens"] += _hash(str(tokens))
    if isinstance(data, Demonstrations):
        sums["replies"] = sum(_hash(str(data.of_row(index))) for index in range(len(data.rows)))
    return {"order": order.hexdigest()[:32], **{name: f"{total:x}" for name, total in sums.items()}}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:12])


def _of_model(folder: Path, adapter: str) -> dict[str, Any]:
    folders = [folder, Path(adapter)] if adapter else [folder]
    shards = [path for each in folders for path in sorted(each.glob("*.safetensors")) if path.is_file()]
    return {
        "weights": [digest(shard, _WEIGHT_BYTES // len(shards)) for shard in shards],
        "config": digest(folder / "config.json"),
    }


def _python_files(value: Any) -> Iterator[str]:
    """Those that settings name as "file.py:function"."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _python_files(item)
    elif isinstance(value, str) and ".py:" in value and os.path.isfile(file := value.rpartition(":")[0]):
        yield file
