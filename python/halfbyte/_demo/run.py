"""The demo is an ordinary run, on a model and data that it first makes in the run's folder."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from halfbyte._config import Config, Overrides
from halfbyte._config.layers import build_config, merge, read_layers
from halfbyte._demo.model import write_description
from halfbyte._demo.task import DIGITS, make_splits
from halfbyte._demo.warm_start import warm_start
from halfbyte._errors import InputError
from halfbyte._records import StepLog, write_atomically
from halfbyte._training.driver import run
from halfbyte._training.folder import RunFolder, fresh_folder_name

_log = logging.getLogger("halfbyte")

SETTINGS = {
    "reward.function": "exact",
    "reward.workers": 1,
    "rl.steps": 250,
    "rl.prompts": 16,
    "rl.group": 8,
    "sampling.max_tokens": DIGITS + 1,
    "optimizer.lr": 5e-4,
    "optimizer.warmup_steps": 10,
    "optimizer.decay": "linear",
    "eval.temperature": 0.0,
}


def run_demo(flags: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    layers = [SETTINGS, *read_layers(None, flags, overrides)]
    given = Config.build(merge(layers))
    if given.model.path:
        raise InputError("the demo makes its own model; to train another, use `halfbyte train`")
    with RunFolder(given.run.out or fresh_folder_name("demo-")) as folder:
        start, data = folder.path / "start", folder.path / "data"
        folder.refuse_if_used("choose another --out", start, data)
        splits = make_splits(given.native["rl"]["seed"])
        for name, problems in splits._asdict().items():
            write_atomically(data / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in problems))
        write_description(start)
        made = {
            "model.path": start,
            "data.source": data / "training.jsonl",
            "eval.source": data / "held_out.jsonl",
            "run.out": folder.path,
        }

        example = splits.training[0]
        _log.info(
            f"A tiny MoE with random weights learns to sort digits: {example['prompt']}{example['answer']}"
        )
        log = StepLog(folder.path / "warm_start.jsonl")
        steps = warm_start(
            build_config([made, *layers, {"model.random_weights": True, "lora.rank": 0}]), splits, log
        )
        _log.info(f"After {steps} supervised steps it is sometimes right. From here on it sees only rewards.")
        return run(build_config([made, *layers]), folder, notes={"warm_start_steps": steps})
