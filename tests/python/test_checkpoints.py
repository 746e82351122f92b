import errno
import os
import resource
import shutil
import signal

import pytest
from in_process import stand_in_for_ray
from support import LOW_TOKENS, PROMPTS, SMALL_FLAGS, halfbyte, read_rows, train, untimed, weights, write_rows

import halfbyte as hb
from halfbyte._model import ModelFiles
from halfbyte._training.folder import RunFolder

# Signals the run that started this worker, on the completion that the test names, and grades as usual.
SIGNALLING_REWARD = """
import itertools, os
calls = itertools.count(1)

def reward(response, completion_ids):
    if next(calls) == int(os.environ.get("SIGNAL_AT", 0)):
        os.kill(os.getppid(), int(os.environ["SIGNAL"]))
    return sum(token < 128 for token in completion_ids) / len(completion_ids)
"""


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())


@pytest.fixture
def run(tiny_model, tmp_path):
    """Runs 12 steps of 8 completions from the command line, perhaps until a signal."""
    (tmp_path / "reward.py").write_text(SIGNALLING_REWARD)
    inputs = [
        "--data",
        write_rows(tmp_path / "data.jsonl", PROMPTS),
        "--reward",
        tmp_path / "reward.py:reward",
    ]
    settings = ["--steps=12", "--set=reward.workers=1", "--set=log.samples=2"]

    def run(out, *flags, send=0, at=0, **options):
        environment = {**os.environ, "SIGNAL": str(int(send)), "SIGNAL_AT": str(at)}
        arguments = ["--model", tiny_model, *inputs, *SMALL_FLAGS, *settings, "--out", out, *flags]
        return halfbyte("train", *arguments, env=environment, **options)

    return run


def test_a_killed_run_resumes_to_the_same_bytes(run, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = ["--save-every=2", "--set=algorithm.kl_beta=0.01", "--set=optimizer.decay=cosine"]
    flags += [f"--set=eval.source={tmp_path / 'data.jsonl'}", "--set=eval.limit=2", "--set=eval.every=3"]
    assert run(whole, *flags).returncode == 0
    for completion in (12, 45, 30):  # Before any checkpoint, and then twice between two.
        assert (
            run(broken, "--resume", *flags, send=signal.SIGKILL, at=completion).returncode == -signal.SIGKILL
        )

    # What a kill in the middle of writing leaves.
    shutil.copytree(whole / "checkpoints" / "step-000010", broken / "checkpoints" / "step-000011")
    (broken / "checkpoints" / "step-000011" / "manifest.json").unlink()
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')

    resumed = halfbyte("train", "--out", broken, "--resume")
    assert resumed.returncode == 0 and "resuming from" in resumed.stderr
    assert saved_steps(broken) == [10, 12]
    for name in ("model/model.safetensors", "checkpoints/step-000012/state.safetensors", "samples.jsonl"):
        assert (broken / name).read_bytes() == (whole / name).read_bytes(), name
    for name in ("metrics.jsonl", "eval.jsonl"):
        assert untimed(read_rows(broken / name)) == untimed(read_rows(whole / name))


def test_a_killed_asynchronous_run_trains_each_prompt_once(run, tmp_path):
    flags = [tmp_path / "run", "--max-staleness=2", "--save-every=1", "--resume"]
    assert run(*flags, send=signal.SIGKILL, at=60).returncode == -signal.SIGKILL
    assert "resuming from" in run(*flags).stderr
    assert sorted(row["index"] for row in read_rows(tmp_path / "run" / "samples.jsonl")) == list(range(24))


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_saves_and_exits(run, tmp_path, sent, status):
    result = run(tmp_path / "run", send=sent, at=3 * 8 + 1)
    assert result.returncode == status
    assert "stopped after step 3 of 12" in result.stderr and "Traceback" not in result.stderr
    assert saved_steps(tmp_path / "run") == [3]
    assert not (tmp_path / "run" / "model").exists()


@pytest.mark.parametrize("ray", ["", "local"])
@pytest.mark.parametrize(
    ("later", "settings", "message"),
    [
        ("none", {}, "the reward keeps failing"),
        (1.0, {"algorithm.refill": True}, "groups whose rewards were all equal"),
    ],
)
def test_an_error_saves_the_last_step_and_deletes_no_checkpoint(
    tiny_model, tmp_path, monkeypatch, ray, later, settings, message
):
    stand_in_for_ray(monkeypatch)
    calls = []

    def reward(response, completion_ids):
        calls.append(response)
        return len(calls) if len(calls) <= 3 * 8 else later

    train(tiny_model, tmp_path, steps=1)
    settings = settings | {"run.keep_checkpoints": 1, "reward.workers": 1}
    with pytest.raises(hb.InputError, match=message):
        train(tiny_model, tmp_path, resume=True, steps=1000, reward=reward, ray=ray, set=settings)
    last = len(read_rows(tmp_path / "metrics.jsonl"))
    assert last >= 4 and saved_steps(tmp_path) == [1, last]
    rows = train(tiny_model, tmp_path, resume=True, steps=last + 1)
    assert len(rows) == last + 1 and saved_steps(tmp_path) == [last + 1]


def test_a_failed_write_leaves_the_last_good_checkpoint(run, tmp_path):
    out = tmp_path / "run"
    run(out, "--steps=2", "--set=run.keep_checkpoints=1")
    result = run(
        out,
        "--resume",
        "--save-every=1",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2),
    )
    assert result.returncode == 2
    assert "state.safetensors: cannot write it" in result.stderr and "step-000002" in result.stderr
    assert saved_steps(out) == [2]
    assert hb.train(out=out, resume=True, steps=3)["steps"] == 3


@pytest.mark.parametrize(("failures", "saved"), [(1, [1, 2]), (2, [1])])
def test_a_failed_write_names_the_checkpoint_that_a_resume_takes(
    tiny_model, tmp_path, monkeypatch, failures, saved
):
    train(tiny_model, tmp_path, steps=1)
    errors = [OSError(errno.ENOSPC, "No space left on device")] * failures
    copy_tokenizer = ModelFiles.copy_tokenizer

    def fail_at_first(files, destination):
        if errors:
            raise errors.pop()
        copy_tokenizer(files, destination)

    monkeypatch.setattr(ModelFiles, "copy_tokenizer", fail_at_first)
    with pytest.raises(hb.InputError, match=rf"No space left.*\n--resume continues from .*0{saved[-1]}$"):
        train(tiny_model, tmp_path, resume=True, save_every=1)
    assert saved_steps(tmp_path) == saved


@pytest.mark.parametrize("name", ["state.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(tiny_model, tmp_path, name):
    rows = train(tiny_model, tmp_path, save_every=2)
    expected, damaged = weights(tmp_path), tmp_path / "checkpoints" / "step-000004" / name
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)

    with pytest.raises(hb.InputError, match=rf"(?s){name}.*move it away to resume from step-000002"):
        train(tiny_model, tmp_path, resume=True)
    assert read_rows(tmp_path / "metrics.jsonl") == rows
    shutil.rmtree(damaged.parent)
    assert untimed(train(tiny_model, tmp_path, resume=True)) == untimed(rows)
    assert weights(tmp_path) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4]),
        ({"run.save_minutes": 1e-9, "run.keep_checkpoints": 3}, [2, 3, 4]),
        ({"run.save_every": 3}, [3, 4]),
    ],
)
def test_saves_by_time_or_steps_and_keeps_the_newest(tiny_model, tmp_path, settings, expected):
    train(tiny_model, tmp_path, set=settings)
    assert saved_steps(tmp_path) == expected


def test_saving_can_be_turned_off(tiny_model, tmp_path):
    train(tiny_model, tmp_path, save_every=1, set={"run.save_checkpoints": False, "run.save_model": False})
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.toml",
        "metrics.jsonl",
        "precision.json",
        "samples.jsonl",
        "summary.json",
    }
    with pytest.raises(hb.InputError, match="has finished and has no checkpoint"):
        train(tiny_model, tmp_path, resume=True, steps=8)


def test_a_finished_run_can_be_extended_but_not_changed_or_overwritten(tiny_model, tmp_path):
    out = tmp_path / "run"
    train(tiny_model, out, steps=2)
    for flags, message in [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "rl.seed was 0"),
        ({"resume": True, "data": PROMPTS[:5]}, "the number of prompts was 24"),
        ({"resume": True, "steps": 1}, "has taken 2 steps already"),
        ({"resume": True, "reward": None}, "reward.function was a Python object"),
    ]:
        with pytest.raises(hb.InputError, match=message):
            train(tiny_model, out, **flags)
    train(tiny_model, out, resume=True, reward=LOW_TOKENS)
    train(tiny_model, tmp_path / "whole")
    assert weights(out) == weights(tmp_path / "whole")


def test_two_runs_cannot_share_a_folder(tiny_model, tmp_path):
    with RunFolder(tmp_path), pytest.raises(hb.InputError, match="another run is using"):
        train(tiny_model, tmp_path, resume=True)


def test_too_little_disk_is_refused_at_the_start(tiny_model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**21)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(hb.InputError, match=r"turn off run\.save_checkpoints"):
        train(tiny_model, tmp_path)
    assert len(train(tiny_model, tmp_path, set={"run.save_checkpoints": False})) == 4
