"""Compares recipes on a pretrained model and GSM8K, over paired seeds. Run it again to carry on.

    python bench/stability/pretrained.py ibm-granite/granite-3.1-1b-a400m-instruct gsm8k-train.jsonl \\
        --out runs/gsm8k --csv docs/stability-gsm8k.csv --arm bf16 --arm auto

The file's last 512 rows are held out. With --tuning they are left out altogether, and the 512 before them are
held out instead: choose settings on those. Runs that the CSV already has are not run again.
"""

import argparse
import csv
import json
import math
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

from claims import interval_of
from results import roughness
from sharing import run_all
from tables import table

import halfbyte as hb

Row = dict[str, float]
Rows = dict[tuple[str, int], Row]

HELD_OUT = 512
COMMON = {
    "reward.function": "math",
    "data.prompt_suffix": r" Think step by step, and put the final answer in \boxed{}.",
    "sampling.max_tokens": 384,
    "eval.samples": 4,
    "eval.temperature": 1.0,
    "log.samples": 0,
    "log.progress": False,
    "run.save_model": False,
    "run.save_checkpoints": False,
}

NVFP4, AUTO, STALE = {"recipe.preset": "nvfp4"}, {"recipe.preset": "auto"}, {"rl.max_staleness": 4}
CALIBRATED = NVFP4 | {"recipe.calibration_tokens": -1}
# Twelve of 24 layers in 8 bits take the bytes, and on FP4 tensor cores the time, of four in 16.
HALF_IN_8_BITS = {
    "recipe.keep_last_layers": 0,
    "recipe.eight_bit": [f"layers.{n}.*.experts" for n in range(12, 24)],
}
BASELINE = {"recipe.preset": "nvfp4-baseline"}

# Each arm's settings, and the arm that it is compared with.
ARMS: dict[str, tuple[dict[str, object], str | None]] = {
    "bf16": ({"recipe.preset": "bf16"}, None),
    "auto": (AUTO, "bf16"),
    "nvfp4": (NVFP4, "bf16"),
    "calibrated": (CALIBRATED, "bf16"),
    "calibrated-8-bit": (CALIBRATED | HALF_IN_8_BITS, "bf16"),
    "bf16-stale": ({"recipe.preset": "bf16"} | STALE, "bf16"),
    "auto-stale": (AUTO | STALE, "auto"),
    "nvfp4-stale": (NVFP4 | STALE, "nvfp4"),
    "nvfp4-stale-truncate": (NVFP4 | STALE | {"algorithm.importance": "truncate"}, "nvfp4"),
    "nvfp4-stale-replay": (NVFP4 | STALE | {"algorithm.replay_weights": True}, "nvfp4"),
    "auto-int8-kv": (AUTO | {"recipe.kv_format": "int8"}, "auto"),
    "auto-lora": (AUTO | {"lora.rank": 16}, "auto"),
    "baseline": (BASELINE, "nvfp4"),
    "no-dequantized": (NVFP4 | {"recipe.backward": "high-precision"}, "nvfp4"),
    "no-four-over-six": (NVFP4 | {"recipe.four_over_six": False}, "nvfp4"),
    "no-bf16-layers": (NVFP4 | {"recipe.keep_last_layers": 0}, "nvfp4"),
    "sampler-only": (NVFP4 | {"recipe.trainer_format": "bf16"}, "nvfp4"),
}


def split(data: Path, out: Path, is_tuning: bool) -> None:
    lines = [line + "\n" for line in data.read_text(encoding="utf-8").split("\n") if line]
    lines = lines[:-HELD_OUT] if is_tuning else lines
    out.mkdir(parents=True, exist_ok=True)
    (out / "training.jsonl").write_text("".join(lines[:-HELD_OUT]), encoding="utf-8")
    (out / "held_out.jsonl").write_text("".join(lines[-HELD_OUT:]), encoding="utf-8")


def train(arm: str, seed: int, options: argparse.Namespace) -> None:
    settings = COMMON | ARMS[arm][0] | {"eval.source": str(options.out / "held_out.jsonl")}
    settings["eval.at_start"] = seed == 0  # Every seed starts from the same policy.
    hb.train(
        model=options.model,
        data=options.out / "training.jsonl",
        seed=seed,
        steps=options.steps,
        out=options.out / arm / str(seed),
        resume=True,
        set=[*(f"{key}={json.dumps(value)}" for key, value in settings.items()), *options.set],
    )


def read_run(folder: Path) -> Row:
    summary = json.loads((folder / "summary.json").read_text())
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "kl": summary["kl_from_bf16"] or 0,
        "before": math.nan if summary["eval_before"] is None else summary["eval_before"],
        "after": summary["eval_after"],
        "training": fmean(step["reward"] for step in steps),
        "spikes": summary["grad_spikes"],
        "roughness": roughness([step["grad_norm"] for step in steps]),
        "grad_norm": median(step["grad_norm"] for step in steps),
        "staleness": fmean(step["staleness_mean"] for step in steps),
        "mean_gap": fmean(step["logprob_diff_mean"] for step in steps),
        "checked_gap": summary["logprob_diff_max"],
    }


def read_csv(path: Path) -> Rows:
    rows = csv.DictReader(path.read_text().splitlines())
    return {(row.pop("arm"), int(row.pop("seed"))): {k: float(v) for k, v in row.items()} for row in rows}


def to_csv(rows: Rows) -> str:
    lines = [["arm", "seed", *next(iter(rows.values()))]]
    for arm, seed in sorted(rows, key=lambda key: (list(ARMS).index(key[0]), key[1])):
        lines.append([arm, str(seed), *(f"{value:.4g}" for value in rows[arm, seed].values())])
    return "".join(",".join(line) + "\n" for line in lines)


def paired(rows: Rows, arm: str, other: str | None) -> list[tuple[Row, Row]]:
    return [
        (row, rows[other, seed])
        for (name, seed), row in rows.items()
        if name == arm and other and (other, seed) in rows
    ]


def difference(rows: Rows, arm: str, figure: str) -> str:
    changes = [own[figure] - theirs[figure] for own, theirs in paired(rows, arm, ARMS[arm][1])]
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(*interval_of(changes)) if len(changes) > 1 else ""


def show_mean(runs: list[Row], figure: str) -> str:
    values = [run[figure] for run in runs if not math.isnan(run[figure])]
    return f"{fmean(values):.3f}" if values else ""


def by_arm(rows: Rows) -> dict[str, list[Row]]:
    return {arm: runs for arm in ARMS if (runs := [row for (name, _), row in rows.items() if name == arm])}


def results_table(rows: Rows) -> str:
    body = []
    for arm, runs in by_arm(rows).items():
        other = ARMS[arm][1]
        means = (show_mean(runs, key) for key in ("kl", "before", "after", "training"))
        changes = (difference(rows, arm, key) for key in ("after", "training"))
        body.append([f"`{arm}`", len(runs), *means, f"`{other}`" if other else "", *changes])
    titles = ["Arm", "Seeds", "KL", "Before", "After", "Training", "Less that of", "After", "Training"]
    return table(titles, body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the runs' folder")
    parser.add_argument("--csv", type=Path, help="keeps each finished run's figures")
    parser.add_argument("--plot", type=Path, help="draw the results in this file, with matplotlib")
    parser.add_argument("--arm", action="append", choices=ARMS, help="may be repeated; by default all")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 8), metavar=("FIRST", "COUNT"))
    parser.add_argument("--steps", type=int, default=45)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--minutes", type=float, default=24 * 60, help="stop after this long")
    parser.add_argument("--threads", type=int, default=1, help="runs at once; cap each one's memory")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    options = parser.parse_args()
    if options.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; install it with `pip install matplotlib`")

    split(options.data, options.out, options.tuning)
    rows = read_csv(options.csv) if options.csv and options.csv.exists() else {}
    seeds = range(options.seeds[0], sum(options.seeds))
    wanted = [(arm, seed) for seed in seeds for arm in options.arm or ARMS if (arm, seed) not in rows]
    folders = {(arm, seed): options.out / arm / str(seed) for arm, seed in wanted}
    jobs = [partial(train, *key, options) for key in wanted if not (folders[key] / "summary.json").exists()]
    failures = run_all(jobs, 1, options.threads, time.monotonic() + 60 * options.minutes)
    rows |= {key: read_run(folder) for key, folder in folders.items() if (folder / "summary.json").exists()}
    if options.csv and rows:
        options.csv.write_text(to_csv(rows))
    print(results_table(rows))
    if options.plot and rows:
        from plot import draw

        draw(by_arm(rows), options.plot)
    if failures:
        sys.exit(f"{failures} runs failed")


if __name__ == "__main__":
    main()
