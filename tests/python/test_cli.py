import json
import os
import pty
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from commands import command
from support import LOW_TOKENS, PROMPTS, SMALL_FLAGS, halfbyte, write_rows

import halfbyte as hb
from halfbyte import _core


@pytest.fixture
def train_arguments(tiny_model, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", PROMPTS)
    return ["train", f"--model={tiny_model}", f"--data={data}", f"--reward={LOW_TOKENS}", *SMALL_FLAGS]


@pytest.mark.parametrize(
    ("recipe", "tokens", "name"),
    [("nvfp4", 0, "nvfp4"), ("nvfp4-a16", 2048, "calibrated nvfp4-a16"), ("bf16", 2048, "bf16")],
)
def test_a_run_ends_by_saying_whether_it_was_calibrated(train_arguments, tmp_path, recipe, tokens, name):
    flags = [f"--recipe={recipe}", f"--set=recipe.calibration_tokens={tokens}", f"--out={tmp_path / 'run'}"]
    assert f" s, under {name}\n" in halfbyte(*train_arguments, *flags).stdout


def test_help_loads_nothing_heavy():
    result = halfbyte("train", "--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-staleness" in result.stdout and "typer" in loaded
    assert not loaded & {"numpy", "halfbyte._core", "tokenizers", "pyarrow", "rich", "huggingface_hub"}


def test_the_public_names_are_few():
    assert [name for name in dir(hb) if not name.startswith("_")] == hb.__all__
    assert all(getattr(hb, name) for name in hb.__all__)
    assert halfbyte("--version").stdout == f"halfbyte {hb.__version__}\n"


def test_every_extra_that_a_message_names_exists():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources = "".join(path.read_text() for path in (root / "python").rglob("*.py"))
    assert {"serve"} <= set(re.findall(r"halfbyte\[([\w-]+)\]", sources)) <= extras.keys()


def test_output_is_plain_in_a_pipe_and_json_stands_alone(train_arguments, tmp_path):
    result = halfbyte(*train_arguments, "--json", cwd=tmp_path)
    summary = json.loads(result.stdout)
    assert summary == json.loads((tmp_path / summary["out"] / "summary.json").read_text())
    assert "step 4/4  reward" in result.stderr and "\x1b" not in result.stderr


def test_progress_is_live_on_a_terminal(train_arguments, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "halfbyte", *train_arguments]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # Raised at its end.
            while piece := terminal.read(4096):
                screen += piece
    assert process.returncode == 0
    assert b"\x1b[?25l" in screen and b"\x1b[?25h" in screen and b"Log-prob gap" in screen


def test_generate_agrees_with_the_library(tiny_model):
    arguments = ["generate", "--model", tiny_model, "--max-tokens=5", "--seed=2", "--device=cpu"]
    expected = hb.Policy.load(tiny_model, device="cpu").generate(["a", "a", "b", "b"], max_tokens=5, seed=2)
    printed = json.loads(halfbyte(*arguments, "a", "b", "--samples=2", "--json").stdout)["completions"]
    assert [(c["tokens"], c["logprobs"]) for c in printed] == [
        (c.tokens, c.logprobs.tolist()) for c in expected
    ]
    assert halfbyte(*arguments, input="a\n").stdout.splitlines() == f"{expected[0].text}\n".splitlines()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--model=./absent", "./absent: no such folder"),
        ("--data=absent.jsonl", "absent.jsonl: no such file"),
        ("--reward=maths", 'did you mean "math"'),
        ("--environment=game.py:Game", "game.py: no such environment file"),
        ("--steps=0", "rl.steps is 0"),
        ("--steps=many", "--steps"),
        ("--set=rl.gruop=2", "did you mean rl.group?"),
        ("--set=steps", "section.key=value"),
        ("--resume", "pass it with --out"),
        ("--out=data.jsonl", "data.jsonl: cannot write it"),
        ("absent.toml", "cannot read absent.toml"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(train_arguments, tmp_path, extra, message):
    result = command(tmp_path, *train_arguments, extra)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(_core.gpu_is_present(), reason="there is a GPU")
def test_a_missing_gpu_is_explained(tiny_model):
    result = halfbyte("generate", "--model", tiny_model, "--device=cuda", "a")
    assert result.returncode == 2 and "NVIDIA driver" in result.stderr


@pytest.mark.parametrize(
    ("status", "message"), [(100, "reports no GPU"), (803, "CUDA error 803"), (0, "has no CUDA back end")]
)
def test_each_missing_part_is_named(tiny_model, tmp_path, status, message):
    if status == 0 and Path(_core.__file__).with_name("libhalfbyte_cuda.so").exists():
        pytest.skip("this build has the CUDA back end")
    driver = f"int cuInit() {{ return {status}; }} int cuDeviceGetCount(int* n) {{ *n = 1; return 0; }}"
    driver += "int cuDeviceGetAttribute(int* capability) { *capability = 9; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    asked, automatic = (
        halfbyte("generate", "--model", tiny_model, f"--device={device}", "a", env=environment)
        for device in ("cuda", "auto")
    )
    assert asked.returncode == 2 and message in asked.stderr
    assert automatic.returncode == 0 and (message in automatic.stderr) == (status == 0)
