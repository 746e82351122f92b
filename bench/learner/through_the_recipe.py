"""The held-out loss in 4 bits after SFT through the recipe, and after SFT in BF16.

python bench/learner/through_the_recipe.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k-train.jsonl
"""

import json
import tempfile
from pathlib import Path

import runs


def main() -> None:
    flags = runs.parser(__doc__, steps=60, prompts=32)
    flags.add_argument("--held-out", type=int, default=256)
    flags.add_argument("--lr", type=float, default=1e-4)
    arguments = flags.parse_args()
    rows = runs.read_rows(arguments.data)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = runs.write_rows(folder / "train.jsonl", rows[: arguments.steps * arguments.prompts])
        held_out = runs.write_rows(folder / "held-out.jsonl", rows[-arguments.held_out :])

        def sft(name: str, *more: str) -> dict:
            given = f"--data={data}", f"--set=eval.source={held_out}", f"--lr={arguments.lr}"
            return runs.run("sft", arguments, folder / name, *given, *more)

        through = sft("through")
        plain = sft("plain", "--recipe=bf16", "--set=run.save_model=true")
        quantized = sft("quantized", f"--model={plain['model']}", "--steps=1")
    losses = {
        "before, in BF16": plain["eval_before"],
        "before, under the recipe": through["eval_before"],
        "trained and run in BF16": plain["eval_after"],
        "trained in BF16, run under the recipe": quantized["eval_before"],
        "trained and run under the recipe": through["eval_after"],
    }
    print(json.dumps({"device": through["device"], **losses}, indent=1))


if __name__ == "__main__":
    main()
