"""What a release has stored opens in every later one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import halfbyte
from safetensors.torch import load_file
from stored_runs import ARCHIVES, take_third_step
from support import read_rows

import halfbyte as hb

CHECKPOINT = "run/checkpoints/step-000002"


@pytest.fixture(
    params=["whole", "lean-in-two-parts", "with-fingerprints", "calibrated", "adapter"], autouse=True
)
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVES / f"{request.param}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


def weights_of(run):
    (file,) = Path(run, "model").glob("*.safetensors")
    return {name: tensor.float() for name, tensor in load_file(file).items()}


def test_it_resumes_with_its_weights_and_moments():
    before, expected = weights_of("run"), weights_of("continued")
    take_third_step("run")
    after = weights_of("run")
    assert after.keys() == expected.keys()
    assert sum(not expected[name].equal(before[name]) for name in before) > len(before) / 2
    for name in after:
        assert (after[name] - expected[name]).norm() <= 0.02 * (expected[name] - before[name]).norm(), name


def test_it_resumes_with_its_logs_and_its_place_in_the_data():
    logs = {name: read_rows(f"run/{name}.jsonl") for name in ("metrics", "samples", "eval")}
    take_third_step("run")
    for name, earlier in logs.items():
        rows = read_rows(f"run/{name}.jsonl")
        assert earlier and rows[: len(earlier)] == earlier and rows[-1]["step"] == 3
    drawn, expected = (read_rows(f"{run}/samples.jsonl") for run in ("run", "continued"))
    assert [row["prompt"] for row in drawn] == [row["prompt"] for row in expected]


def test_its_checkpoint_and_its_model_are_one_policy():
    checkpoint, model, start = (
        hb.Policy.load(folder, device="cpu").score(["Question 1:"], [[1, 2, 3]])[0]
        for folder in (CHECKPOINT, "run/model", "start")
    )
    assert np.array_equal(checkpoint, model) and not np.array_equal(model, start)


def test_it_is_reported():
    result = halfbyte("report", "run", "--out", "report.html")
    assert result.returncode == 0, result.stderr
    assert read_rows("run/samples.jsonl")[-1]["prompt"] in Path("report.html").read_text()


def test_it_resumes_as_the_same_run(caplog):
    take_third_step("run")
    assert "no longer the same run" not in caplog.text and not Path("run/model-2").exists()
