"""examples/grpo.py beside `halfbyte train`: reward and step time, on the same prompts in the same order.

    python bench/learner/grpo.py MODEL gsm8k-train.jsonl

The two draw with different random numbers, so the difference in reward comes with its standard error over
steps. Times leave out the first two steps.
"""

import json
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import runs

import halfbyte as hb

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))


def timed(call: Callable, seconds: list[float]) -> Callable:
    def wrapped(*arguments: object, **options: object) -> object:
        started = time.perf_counter()
        result = call(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return result

    return wrapped


def main() -> None:
    flags = runs.parser(__doc__, steps=45, prompts=32)
    flags.add_argument("--max-tokens", type=int, default=384)
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        more = [f"--data={arguments.data}", f"--max-tokens={arguments.max_tokens}", "--set=rl.shuffle=false"]
        summary = runs.run(
            "train", arguments, Path(scratch), *more, f"--set=data.prompt_suffix={EXAMPLE['SUFFIX']}"
        )
        built_in = runs.read_rows(Path(scratch) / "metrics.jsonl")

    rows, own = runs.read_rows(arguments.data), []
    learner = hb.Learner.load(arguments.model, arguments.recipe)
    spent: dict[str, list[float]] = {}
    for name in ("generate", "backward", "step"):
        setattr(learner, name, timed(getattr(learner, name), spent.setdefault(name, [])))
    for step in range(arguments.steps):
        started, batch = time.perf_counter(), rows[step * arguments.prompts :][: arguments.prompts]
        row = EXAMPLE["grpo_step"](learner, batch, max_tokens=arguments.max_tokens)
        own.append(row | {"seconds": time.perf_counter() - started})

    result = {"device": summary["device"], "steps": arguments.steps}
    for name, steps in (("train", built_in), ("example", own)):
        rewards, seconds = [row["reward"] for row in steps], [row["seconds"] for row in steps[2:]]
        result[name] = {
            "reward": statistics.fmean(rewards),
            "reward_last_half": statistics.fmean(rewards[len(rewards) // 2 :]),
            "seconds_median": statistics.median(seconds),
            "seconds_mean": statistics.fmean(seconds),
        }
    for name in ("seconds_sampling", "seconds_training"):
        result["train"][name] = statistics.fmean(row[name] for row in built_in[2:])
    result["example"] |= {f"seconds_{name}": statistics.fmean(each[2:]) for name, each in spent.items()}
    gaps = [ours["reward"] - theirs["reward"] for ours, theirs in zip(own, built_in, strict=True)]
    result["reward_difference"] = statistics.fmean(gaps)
    result["standard_error"] = statistics.stdev(gaps) / len(gaps) ** 0.5
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
