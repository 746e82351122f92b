"""Runs the study of a toy MoE under stress, and prints its results so far. Run it again to carry on.

python bench/stability/study.py --out runs/study --minutes 8
python bench/stability/study.py --out runs/pilot --arm 'fresh.baseline' --seeds 100 2 --set optimizer.lr=1e-3
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from arms import ARMS, Arm
from claims import CLAIMS
from results import folder_of, is_finished, read_results
from sharing import run_all
from start import DIGITS, is_made, make_start
from tables import arms_table, claims_table, runs_csv

import halfbyte as hb
from halfbyte._records import write_atomically


def train(arm: Arm, seed: int, start: Path, folder: Path, options: argparse.Namespace) -> None:
    settings = arm.settings | {"eval.source": str(start / "held_out.jsonl")}
    hb.train(
        model=start / "model",
        data=start / "training.jsonl",
        max_tokens=DIGITS + 1,
        seed=seed,
        steps=options.steps,
        device=options.device,
        out=folder,
        resume=True,
        set=[*(f"{key}={json.dumps(value)}" for key, value in settings.items()), *options.set],
    )


def advance(options: argparse.Namespace, arms: Sequence[Arm], seeds: Sequence[int]) -> int:
    """Goes seed by seed, so that whatever is finished is paired. Returns how many jobs failed."""
    deadline = time.monotonic() + 60 * options.minutes
    run = partial(run_all, processes=options.processes, threads=options.threads, deadline=deadline)
    folders = {(arm, seed): folder_of(options.out, arm, seed) for seed in seeds for arm in arms}
    left = {key: folder for key, folder in folders.items() if not is_finished(folder, options.steps)}
    starts = {seed: (options.starts or options.out / "starts") / str(seed) for _, seed in left}
    missing = {seed: start for seed, start in starts.items() if not is_made(start)}
    return run([partial(make_start, start, seed, options.device) for seed, start in missing.items()]) or run(
        [partial(train, arm, seed, starts[seed], folder, options) for (arm, seed), folder in left.items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the study's folder")
    parser.add_argument("--minutes", type=float, default=24 * 60, help="stop after this long")
    parser.add_argument(
        "--steps", type=int, default=750, help="of each run; raise it to lengthen finished runs"
    )
    parser.add_argument("--processes", type=int, default=4, help="that share the device")
    parser.add_argument("--threads", type=int, default=4, help="runs at once in each process")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--arm", action="append", help="a shell pattern of arms; may be repeated")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 8), metavar=("FIRST", "COUNT"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument(
        "--starts", type=Path, help="the starting models' folder, for studies that share them"
    )
    parser.add_argument("--csv", type=Path, help="write each finished run's figures to this file")
    options = parser.parse_args()
    arms = [arm for arm in ARMS if any(fnmatch(arm.name, pattern) for pattern in options.arm or ["*"])]
    if not arms:
        parser.error(f"--arm matches none of {', '.join(arm.name for arm in ARMS)}")
    if min(options.processes, options.threads, options.seeds[1]) < 1:
        parser.error("--processes, --threads and the count of --seeds must be at least 1")
    seeds = range(options.seeds[0], sum(options.seeds))
    failures = advance(options, arms, seeds)
    results = read_results(options.out, arms, seeds, options.steps)
    print(arms_table(results), claims_table(results, CLAIMS), sep="\n\n")
    if options.csv:
        write_atomically(options.csv, runs_csv(results))
    if failures:
        sys.exit(f"{failures} of the study's jobs failed")


if __name__ == "__main__":
    main()
