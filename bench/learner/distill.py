"""How far `halfbyte distill` lowers the held-out KL to a teacher.

    python bench/learner/distill.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k-train.jsonl \\
        --teacher HuggingFaceTB/SmolLM2-360M-Instruct

The file's last rows are held out. The KL is over the whole vocabulary, on the student's own answers to them.
"""

import json
import tempfile
from pathlib import Path

import runs


def main() -> None:
    flags = runs.parser(__doc__, steps=60, prompts=64)
    flags.add_argument("--teacher", required=True)
    flags.add_argument("--held-out", type=int, default=256)
    flags.add_argument("--max-tokens", type=int, default=128)
    flags.add_argument("--lr", type=float, default=1e-4)
    arguments = flags.parse_args()
    rows = runs.read_rows(arguments.data)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        summary = runs.run(
            "distill",
            arguments,
            folder / "run",
            f"--teacher={arguments.teacher}",
            f"--data={runs.write_rows(folder / 'train.jsonl', rows[: -arguments.held_out])}",
            f"--set=eval.source={runs.write_rows(folder / 'held-out.jsonl', rows[-arguments.held_out :])}",
            f"--max-tokens={arguments.max_tokens}",
            f"--lr={arguments.lr}",
        )
        evaluations = runs.read_rows(folder / "run" / "eval.jsonl")
    shown = ("device", "steps", "seconds", "tokens", "logprob_diff_max")
    result = {name: summary[name] for name in shown} | {"held_out": evaluations}
    print(json.dumps(result | {"lowered_by": 1 - summary["eval_after"] / summary["eval_before"]}, indent=1))


if __name__ == "__main__":
    main()
