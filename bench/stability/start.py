"""Makes one seed's data and starting model, which every arm shares."""

import json
from pathlib import Path

from halfbyte._config import load_config
from halfbyte._demo.model import write_description
from halfbyte._demo.task import make_splits
from halfbyte._demo.warm_start import warm_start
from halfbyte._records import StepLog, write_atomically

DIGITS = 32
SHAPE = {
    "model_type": "qwen2_moe",
    "architectures": ["Qwen2MoeForCausalLM"],
    "hidden_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "shared_expert_intermediate_size": 128,
    "initializer_range": 0.03,
}


def is_made(folder: Path) -> bool:
    return (folder / "done").exists()


def make_start(folder: Path, seed: int, device: str) -> None:
    """Supervised steps in BF16. `done` is written last."""
    splits = make_splits(seed, DIGITS, training=16384)
    for name, problems in splits._asdict().items():
        write_atomically(folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in problems))
    write_description(folder / "model", **SHAPE)
    flags = {"model": folder / "model", "recipe": "bf16", "device": device, "seed": seed}
    settings = {"model.random_weights": True, "log.progress": False, "sampling.max_tokens": DIGITS + 1}
    (folder / "warm_start.jsonl").unlink(missing_ok=True)
    log = StepLog(folder / "warm_start.jsonl")
    steps = warm_start(load_config(None, flags, settings), splits, log, target=0.6, lr=1e-3)
    write_atomically(folder / "done", f"{steps}\n")
