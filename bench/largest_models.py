"""The README's table: the largest Qwen3 model that `halfbyte plan` fits on each size of card.

python bench/largest_models.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from halfbyte import InputError
from halfbyte._bench.model import QWEN3_30B_A3B
from halfbyte._config import load_config
from halfbyte._plan import make_plan

CARDS_GIB = (12, 16, 24, 32, 48, 80)
RESERVED_GIB = 0.5
"""Of a card's nominal size, what its driver never hands out."""

HOST_GIB = 128
PROMPT_TOKENS = 160
RUN = {"prompts": 8, "group": 8, "max_tokens": 4096 - PROMPT_TOKENS}
MODES: dict[str, dict[str, Any]] = {
    "Every weight, BF16": {"recipe": "bf16"},
    "Every weight, NVFP4": {"recipe": "nvfp4"},
    "`--lora 8`, BF16": {"recipe": "bf16", "lora": 8},
    "`--lora 8`, NVFP4": {"recipe": "nvfp4", "lora": 8},
    "`--lora 8 --recipe auto`": {"recipe": "auto", "lora": 8},
}


def dense(layers: int, hidden: int, width: int, heads: int, *, tied: bool = False) -> dict[str, Any]:
    return QWEN3_30B_A3B | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "tie_word_embeddings": tied,
    }


LARGEST_FIRST = {
    "32B": dense(64, 5120, 25600, 64),
    "30B-A3B": QWEN3_30B_A3B,
    "14B": dense(40, 5120, 17408, 40),
    "8B": dense(36, 4096, 12288, 32),
    "4B": dense(36, 2560, 9728, 32, tied=True),
    "1.7B": dense(28, 2048, 6144, 16, tied=True),
    "0.6B": dense(28, 1024, 3072, 16, tied=True),
}


def fits(shape: dict[str, Any], flags: dict[str, Any], card_gib: float) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        config = load_config(None, {"model": folder, **RUN, **flags})
        try:
            make_plan(config, card_gib - RESERVED_GIB, HOST_GIB, PROMPT_TOKENS, training=True)
        except InputError as error:
            if "short of memory" not in str(error):
                raise
            return False
    return True


def largest(flags: dict[str, Any], card_gib: float) -> str:
    return next((name for name, shape in LARGEST_FIRST.items() if fits(shape, flags, card_gib)), "none")


if __name__ == "__main__":
    print("| Training |", " | ".join(f"{gib} GB" for gib in CARDS_GIB), "|")
    print("|---" * (len(CARDS_GIB) + 1) + "|")
    for mode, flags in MODES.items():
        print(f"| {mode} |", " | ".join(largest(flags, gib) for gib in CARDS_GIB), "|", flush=True)
