"""What the benchmarks in this folder share: their flags, their data, and a run of the command line."""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def parser(doc: str, steps: int, prompts: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("model")
    flags.add_argument("data", type=Path, help='JSON Lines with "question" and "answer", as GSM8K has.')
    flags.add_argument("--steps", type=int, default=steps)
    flags.add_argument("--prompts", type=int, default=prompts)
    flags.add_argument("--recipe", default="nvfp4")
    return flags


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(command: str, arguments: argparse.Namespace, out: Path, *more: object) -> dict:
    """Returns the summary. It saves no weights. The learning rate of SFT and distillation falls linearly."""
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "steps", "prompts", "recipe")]
    flags += [] if command == "train" else ["--set=optimizer.decay=linear"]
    unsaved = ["--set=run.save_checkpoints=false", "--set=run.save_model=false"]
    line = [sys.executable, "-m", "halfbyte", command, *flags, *unsaved, f"--out={out}", "--json", *more]
    return json.loads(subprocess.run(list(map(str, line)), check=True, stdout=subprocess.PIPE).stdout)
