"""Prints how speed scales with threads, and checks that no thread count or instruction set changes a bit.

    python bench/cpu/scaling.py [--threads 1 2 4 8 16] [--layers 4]

The model is a few layers of SmolLM2-135M's shape, with experts in every second one, and random weights. It
needs NumPy and no download. A thread count above the number of cores is checked but not timed.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import machine
import numpy as np

from halfbyte import _core

SHAPE = {
    "model_type": "qwen3_moe",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "decoder_sparse_step": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2048,
}
SMALL = SHAPE | {"num_hidden_layers": 2, "vocab_size": 1000, "num_experts": 4, "moe_intermediate_size": 96}
RECIPES = {
    "nvfp4": {"preset": "nvfp4"},
    "W4A16": {"preset": "nvfp4", "activation_scope": "none"},
    "mxfp8": {"preset": "mxfp8"},
    "bf16": {"preset": "bf16"},
}


def open_engine(shape: dict, threads: int, kernels: str, recipe: str, training: bool = False) -> _core.Engine:
    settings = {
        "recipe": RECIPES[recipe],
        "engine": {"device": "cpu", "threads": threads, "kv_tokens": 8192},
        "sampling": {"max_tokens": 128},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        options = _core.BackendOptions(kernels)
        return _core.Engine.open(folder, _core.Settings(json.dumps(settings)), training, 0, options, 128)


def forward_digest(engine: _core.Engine) -> str:
    """Of the tokens and log-probs of a few samples, which the trainer's forward must repeat."""
    dice = np.random.default_rng(0)
    prompts = [dice.integers(SMALL["vocab_size"], size=size).tolist() for size in (1, 5, 70)]
    sampling = _core.Settings(json.dumps({"sampling": {"max_tokens": 6, "ignore_eos": True}})).sampling
    rollouts = engine.generate(prompts, sampling)
    sampled = np.concatenate([rollout.log_probs for rollout in rollouts])
    responses = [rollout.response for rollout in rollouts]
    if not np.array_equal(sampled, np.concatenate(engine.score(prompts, responses))):
        sys.exit(f"the sampler and the trainer differ on {engine.device}")
    return hashlib.sha256(sampled.tobytes() + np.array(responses).tobytes()).hexdigest()[:12]


def check_bits(thread_counts: list[int]) -> None:
    families = _core.cpu_kernel_families()
    cases = [(families[0], threads) for threads in thread_counts]
    cases += [(family, max(thread_counts)) for family in families[1:]]
    print(f"Forward bits: {families[0]} at {thread_counts} threads, and {', '.join(families[1:])}")
    for recipe in RECIPES:
        digests = {case: forward_digest(open_engine(SMALL, case[1], case[0], recipe)) for case in cases}
        if len(set(digests.values())) > 1:
            sys.exit(f"{recipe} gives different bits: {digests}")
        print(f"  {recipe}: all {len(cases)} equal ({digests[cases[0]]})", flush=True)


def print_speed(shape: dict, kernels: str, threads: int) -> None:
    engine = open_engine(shape, threads, kernels, "nvfp4", training=True)
    one, many = _core.bench_decode(engine, 1, 160, 256), _core.bench_decode(engine, 32, 48, 48)
    train = _core.bench_train(engine, 8, 64)
    rates = one["tokens_per_second"], many["tokens_per_second"], train["tokens_per_second"]
    print(
        f"{kernels:12} {threads:7} {''.join(f'{rate:11,.0f}' for rate in rates)}",
        f"{1000 * train['update_seconds']:10.1f} {machine.read_bytes_per_second(threads) / 1e9:10.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--layers", type=int, default=4)
    arguments = parser.parse_args()
    print(f"{machine.cpu_name()}, {machine.CORES} cores")
    check_bits(arguments.threads)

    shape = SHAPE | {"num_hidden_layers": arguments.layers, "vocab_size": 2048 * arguments.layers}
    best, *others = _core.cpu_kernel_families()
    timed = [threads for threads in arguments.threads if threads <= machine.CORES]
    print("Tokens/s:    threads    decode 1  decode 32      train  update ms  scan GB/s")
    for threads in timed:
        print_speed(shape, best, threads)
    for family in others[:-1] if timed else ():
        print_speed(shape, family, timed[len(timed) // 2])


if __name__ == "__main__":
    main()
