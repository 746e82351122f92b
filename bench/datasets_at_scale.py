"""CPU time and peak memory of loading and tokenizing a large dataset, and of refusing a huge prompt.

    python bench/datasets_at_scale.py dapo-math-17k.parquet --model HuggingFaceTB/SmolLM2-135M-Instruct

The rows, in verl's shape, are repeated with a number in each prompt so that all are distinct. Each
measurement is a process of its own.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from halfbyte import InputError
from halfbyte._config import load_config
from halfbyte._data import load_dataset, tokenize
from halfbyte._model import ModelFiles

FORMATS = ("parquet", "jsonl", "json", "csv")
Row = dict[str, Any]


def distinct(rows: list[Row], times: int) -> Iterator[Row]:
    for number in range(len(rows) * times):
        row = rows[number % len(rows)]
        yield row | {"prompt": [{"role": "user", "content": f"{number}. {row['prompt'][-1]['content']}"}]}


def write(path: Path, rows: Iterable[Row]) -> None:
    rows = iter(rows)
    if path.suffix == ".parquet":
        batches = [pyarrow.Table.from_pylist(some) for some in iter(lambda: list(islice(rows, 10_000)), [])]
        pyarrow.parquet.write_table(pyarrow.concat_tables(batches), path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            pairs = ((row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) for row in rows)
            csv.writer(file).writerows([("prompt", "answer"), *pairs])
        elif path.suffix == ".json":
            json.dump(list(rows), file, ensure_ascii=False)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def measure(path: str, model: str, cap_mb: int) -> None:
    config = load_config(None, {"model": model, "data": path, "model.random_weights": True})
    files = ModelFiles.find(config)
    resource.setrlimit(resource.RLIMIT_DATA, (cap_mb * 10**6 or resource.RLIM_INFINITY,) * 2)
    started = time.process_time()
    try:
        dataset = load_dataset(config.data)
        loaded = time.process_time()
        rows = len(tokenize(dataset, files.tokenizer, config.data).rows)
        reading, tokenizing = loaded - started, time.process_time() - loaded
        outcome = f"{rows:,} rows read in {reading:.1f} s, tokenized in {tokenizing:.1f} s"
    except InputError as error:
        outcome = f"refused in {time.process_time() - started:.2f} s ({str(error).rpartition(': ')[2][:50]})"
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(f"{Path(path).name:16} {int(peak.split()[1]) * 1024 / 1e6:5,.0f} MB at most; {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--cap-mb", type=int, default=1000, help="on the memory for the huge prompt")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.data, arguments.model, arguments.cap_mb)

    rows = pyarrow.parquet.read_table(arguments.data).to_pylist()
    huge = [rows[0] | {"prompt": [{"role": "user", "content": "word " * 20_000_000}]}]
    for ending in arguments.formats:
        cases = [(f"{times}x", distinct(rows, times), 0) for times in arguments.times]
        for name, some, cap_mb in [*cases, ("100MB", huge, arguments.cap_mb)]:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"{name}.{ending}"), some)
                flags = ["--measure", f"--model={arguments.model}", f"--cap-mb={cap_mb}"]
                subprocess.run([sys.executable, __file__, path, *flags], check=True)


if __name__ == "__main__":
    main()
