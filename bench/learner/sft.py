"""Tokens a second of `halfbyte sft`, beside TRL's `SFTTrainer` with packing.

    python bench/learner/sft.py MODEL gsm8k-train.jsonl [--trl autocast bf16]

Both learn the answers, with about as many tokens in a step, and all tokens count, the prompts' too. TRL
recomputes no activations, and packs by "wrapped", which needs no FlashAttention and no padding but lets rows
attend to one another. Under "autocast" its master weights and moments are FP32, as Halfbyte's are; under
"bf16" they are BF16. Times leave out the first three steps.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import runs

WARM_UP = 3
PACKED = 1024


def trl_speed(
    arguments: argparse.Namespace, rows: list[dict], tokens: float, precision: str, out: str
) -> dict:
    import datasets
    import torch
    import transformers
    import trl

    ends, on_gpu = [], torch.cuda.is_available()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    pairs = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    batch = max(1, round(tokens / PACKED))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    config = trl.SFTConfig(
        output_dir=out,
        packing=True,
        packing_strategy="wrapped",
        max_length=PACKED,
        per_device_train_batch_size=batch,
        dataloader_drop_last=True,
        max_steps=arguments.steps,
        bf16=on_gpu,
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,
        logging_steps=arguments.steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(pairs)
    trained = trl.SFTTrainer(model, config, train_dataset=data, callbacks=[Clock()]).train()
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP - 1 :]))
    return {
        "versions": {module.__name__: module.__version__ for module in (trl, transformers, torch)},
        "experts": getattr(model.config, "_experts_implementation", None),
        "tokens_per_step": batch * PACKED,
        "tokens_per_second": batch * PACKED / seconds,
        "mean_loss": trained.training_loss,
    }


def main() -> None:
    flags = runs.parser(__doc__, steps=16, prompts=64)
    flags.add_argument("--trl", nargs="*", choices=("autocast", "bf16"), default=["autocast", "bf16"])
    arguments = flags.parse_args()
    rows = runs.read_rows(arguments.data)[: arguments.steps * arguments.prompts]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        summary = runs.run(
            "sft", arguments, folder / "run", f"--data={runs.write_rows(folder / 'a.jsonl', rows)}"
        )
        steps = runs.read_rows(folder / "run" / "metrics.jsonl")
        tokens = statistics.fmean(row["tokens_read"] for row in steps)
        ours = {
            "device": summary["device"],
            "tokens_per_step": tokens,
            "tokens_per_second": statistics.median(row["tokens_per_second"] for row in steps[WARM_UP:]),
            "mean_loss": statistics.fmean(row["loss"] for row in steps),
        }
        print("halfbyte", arguments.recipe, json.dumps(ours), flush=True)
        for precision in arguments.trl:
            print(
                "trl",
                precision,
                json.dumps(trl_speed(arguments, rows, tokens, precision, scratch)),
                flush=True,
            )


if __name__ == "__main__":
    main()
