"""Times RL steps whose reward is an async judge that only waits, with one reward worker.

    python bench/judge.py --model M [--seconds 0.5] [--steps 4]

A step has 32 x 8 rollouts of one token, so with a small model nearly all of its time is the judge's.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import halfbyte as hb


async def judge(response: str, *, seconds: float) -> float:
    await asyncio.sleep(seconds)
    return len(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    settings = {
        "reward": {"workers": 1, "args": {"seconds": options.seconds}},
        "run": {"save_checkpoints": False, "save_model": False},
    }
    with tempfile.TemporaryDirectory() as out:
        prompts = [f"Question {number}" for number in range(64)]
        hb.train(
            model=options.model,
            data=prompts,
            reward=judge,
            steps=options.steps,
            max_tokens=1,
            out=out,
            set=settings,
        )
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        print("seconds a step:", *(f"{row['seconds']:.2f}" for row in rows))


if __name__ == "__main__":
    main()
