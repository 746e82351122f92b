"""Measures what Ray costs: the same synchronous run in one process, and under `--ray local`.

    python bench/cluster.py [--steps 30] [--prompts 4] [--samplers 1] [--trainers 1] [-- RUN.toml FLAGS...]

Without a run of your own it trains a small MoE with random weights, on `--prompts` groups a step.
The two runs take a step each in turn, so that drift in the machine's speed touches them alike. While one
has the machine, every process of the other is stopped, Ray's own included. Each run is in a network
namespace with no way out, which takes the right to make one, and a model that is already downloaded.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

from halfbyte._demo.model import write_description

ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"', "--"]
UNSAVED = ["run.save_checkpoints=false", "run.save_model=false", "eval.source=", "eval.every=0"]
SHAPE = {"hidden_size": 512, "moe_intermediate_size": 512, "num_attention_heads": 16, "num_hidden_layers": 8}
WARM_UP_STEPS = 3
POLL_SECONDS = 0.025


def low_tokens(response: str, completion_ids: list[int]) -> float:
    return sum(token < 128 for token in completion_ids) / len(completion_ids)


def small_run(folder: Path, prompts: int) -> list[str]:
    write_description(folder / "model", **SHAPE)
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"Question {n}:"}) + "\n" for n in range(1000)))
    return [
        *(f"--model={folder / 'model'}", "--set=model.random_weights=true", f"--data={data}"),
        *(
            f"--reward={__file__}:low_tokens",
            "--set=reward.workers=1",
            f"--prompts={prompts}",
            "--max-tokens=96",
        ),
    ]


def family_of(process: int) -> list[int]:
    children = defaultdict(list)
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            _state, parent, *_ = status.read_text().rpartition(")")[2].split()
            children[int(parent)].append(int(status.parent.name))
    family = [process]
    for member in family:
        family += children[member]
    return family


class Run(contextlib.AbstractContextManager):
    """A `halfbyte train` that is stopped between calls of `step`."""

    def __init__(self, flags: list[str], out: Path) -> None:
        self._metrics, self._log = out / "metrics.jsonl", out.with_suffix(".log")
        settings = [f"--set={setting}" for setting in UNSAVED]
        command = [*ISOLATED, sys.executable, "-m", "halfbyte", "train", *flags, *settings, f"--out={out}"]
        with self._log.open("w") as log:
            # In the shell's session, a stopped process is hung up on when that shell ends, nohup or not.
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._family = {self._process.pid}

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self._process.terminate()
        self._process.wait()

    def step(self) -> float:
        """Returns the seconds until the run logs its next step."""
        size, started = self._logged_bytes(), time.monotonic()
        self._signal(signal.SIGCONT)
        while self._logged_bytes() == size:
            if (status := self._process.poll()) is not None:
                sys.exit(f"{self._log.read_text()}The run ended early, with status {status}")
            time.sleep(POLL_SECONDS)
        self._signal(signal.SIGSTOP)
        seconds = time.monotonic() - started
        self._family.update(family_of(self._process.pid))
        self._signal(signal.SIGSTOP)
        return seconds

    def rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_text().splitlines()]

    def _logged_bytes(self) -> int:
        return self._metrics.stat().st_size if self._metrics.exists() else 0

    def _signal(self, number: signal.Signals) -> None:
        for process in self._family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)


def check(local: list[dict[str, Any]], remote: list[dict[str, Any]], trainers: int) -> None:
    """Several trainers sum in another order, so only their first step need be the local run's."""
    if any(row["logprob_diff_max"] != 0 for row in remote):
        sys.exit("on Ray, the samplers' and the trainers' log-probs differ")
    for here, there in zip(local if trainers == 1 else local[:1], remote, strict=False):
        if (here["reward"], here["tokens"]) != (there["reward"], there["tokens"]):
            sys.exit(f"the two runs sampled differently in step {here['step']}")


def overhead_of(pairs: list[tuple[float, float]]) -> float:
    return sum(there for _, there in pairs) / sum(here for here, _ in pairs) - 1


def report(pairs: list[tuple[float, float]], rows: list[dict[str, Any]]) -> None:
    generator = Random(0)
    resampled = [overhead_of(generator.choices(pairs, k=len(pairs))) for _ in range(10_000)]
    low, *_, high = statistics.quantiles(resampled, n=40)
    here, there = map(statistics.fmean, zip(*pairs, strict=True))
    sent = [row["weight_bytes"] / 1e6 for row in rows[WARM_UP_STEPS:]]
    print(f"A step takes {here:.2f} s locally, and {there:.2f} s on Ray")
    print(f"Overhead: {overhead_of(pairs):.1%} (95% bootstrap interval {low:.1%} to {high:.1%})")
    print(f"Weights sent a step: {min(sent):.2f} to {max(sent):.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"steps": 30, "prompts": 4, "samplers": 1, "trainers": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("run", nargs="*")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Else the runs would stay stopped for ever.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    on_ray = ["--ray=local", f"--samplers={arguments.samplers}", f"--trainers={arguments.trainers}"]

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        flags = [
            *(arguments.run or small_run(folder, arguments.prompts)),
            f"--steps={WARM_UP_STEPS + arguments.steps + 1}",
        ]
        runs = []
        for more, out in (([], "local"), (on_ray, "ray")):
            runs.append(stack.enter_context(Run([*flags, *more], folder / out)))
            for _ in range(WARM_UP_STEPS):
                runs[-1].step()
        local, remote = runs
        pairs = [(local.step(), remote.step()) for _ in range(arguments.steps)]
        check(local.rows(), remote.rows(), arguments.trainers)
        report(pairs, remote.rows())


if __name__ == "__main__":
    main()
