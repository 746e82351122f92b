"""Run folders as Halfbyte once stored them, which every later release must open.

    python tests/python/stored_runs.py NAME [SECTION.KEY=VALUE...]

records `stored/NAME.tar.xz`. Add an archive for each new format version or encoding, and never replace one.
An archive has a tiny model with random weights, its data and rewards, a `run` of two steps, and the same
run `continued` by one more. That step has no gradient, so its update follows from the stored state alone.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from in_process import stand_in_for_ray
from support import PROMPTS, SMALL_RUN, make_model, write_rows

import halfbyte as hb
from halfbyte._owned import RECORD, _write_record

ARCHIVES = Path(__file__).with_name("stored")
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_experts": 2,
    "moe_intermediate_size": 32,
    "tie_word_embeddings": True,
}
REWARDS = """
def varied(response, completion_ids):
    return sum(token < 128 for token in completion_ids) / len(completion_ids)

def level(response):
    return 1.0
"""


def take_third_step(out):
    hb.train(out=out, resume=True, steps=3, reward="rewards.py:level", ray="")


def fill(folder, settings):
    make_model(folder / "start", **SHAPE)
    write_rows(folder / "prompts.jsonl", PROMPTS)
    (folder / "rewards.py").write_text(REWARDS)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        stand_in_for_ray(patch)
        hb.train(
            **SMALL_RUN | {"steps": 2, "lr": 0.02, "seed": 5},
            model="start",
            data="prompts.jsonl",
            reward="rewards.py:varied",
            out="run",
            set=["eval.source=prompts.jsonl", "eval.limit=2", *settings],
        )
        shutil.copytree("run", "continued")
        take_third_step("continued")
    for unused in [folder / "continued" / "checkpoints", *folder.rglob("__pycache__")]:
        shutil.rmtree(unused)
    for located in [*folder.glob("*/config.toml"), *folder.glob("*/summary.json"), *folder.rglob("*.jsonl")]:
        located.write_text(located.read_text().replace(f"{folder}/", ""))
    for saved in folder.rglob(RECORD):  # An adapter names its base.
        for located in saved.parent.glob("*.json"):
            located.write_text(located.read_text().replace(f"{folder}/", ""))
        _write_record(saved.parent)


def record(name, *settings):
    if (ARCHIVES / f"{name}.tar.xz").exists():
        sys.exit(f"{name} has been recorded already; choose another name")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        fill(folder, settings)
        shutil.make_archive(str(ARCHIVES / name), "xztar", folder)


if __name__ == "__main__":
    record(*sys.argv[1:])
