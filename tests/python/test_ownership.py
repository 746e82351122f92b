"""Halfbyte deletes or overwrites only what it made. HALFBYTE_SEQUENCES lengthens the property test."""

import json
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from commands import command, signal_at_change
from quantized_folders import export
from stored_runs import ARCHIVES, SHAPE, take_third_step
from support import (
    LOW_TOKENS,
    PROMPTS,
    SMALL_FLAGS,
    make_adapter,
    make_model,
    read_rows,
    supervise,
    train,
    weights,
    write_rows,
)

import halfbyte as hb
from halfbyte._model import ModelFiles


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("smallest"), **SHAPE)


@pytest.fixture(scope="module")
def _finished(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(model, out, steps=2, save_every=1)
    return out


@pytest.fixture
def run(_finished, tmp_path):
    """A finished run of two steps, with a checkpoint of each."""
    return Path(shutil.copytree(_finished, tmp_path / "run"))


def contents(*paths):
    """Of files, links and whole folders."""
    entries = [entry for path in paths for entry in (path, *path.rglob("*"))]
    return {
        e: e.readlink() if e.is_symlink() else e.read_bytes()
        for e in entries
        if e.is_symlink() or e.is_file()
    }


def put(path, text="Someone else's."):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("resume", [False, True])
def test_only_a_folder_that_we_made_is_a_run(model, run, tmp_path, resume, is_copied):
    project = tmp_path / "project"
    shutil.copytree(run / "model" if is_copied else model, project / "model")
    put(project / "checkpoints" / "step-500" / "state.pt")
    config = put(
        project / "config.toml", (run / "config.toml").read_text() if is_copied else "[rl]\nsteps = 1\n"
    )
    before = contents(project)
    with pytest.raises(hb.InputError, match="not the folder of a training run") as refusal:
        train(project / "model", project, config=config, resume=resume)
    assert contents(project) == before and "--resume" not in str(refusal.value)


def test_a_run_does_not_take_its_own_files_for_inputs(model, run):
    before = contents(run)
    for start, data in [
        (run / "model", PROMPTS),
        (run / "checkpoints/step-000001", PROMPTS),
        (model, run / "samples.jsonl"),
    ]:
        with pytest.raises(hb.InputError, match="is an input, but the run writes over it"):
            train(start, run, data=data, resume=True)
    assert contents(run) == before


def test_nor_does_it_replace_the_base_of_its_teacher(model, tmp_path):
    run, flags = tmp_path / "run", {"data": PROMPTS, "prompts": 2, "max_tokens": 2}
    supervise("distill", model, run, teacher=model, steps=1, **flags)
    teacher = make_adapter(run / "model", tmp_path / "teacher")
    with pytest.raises(hb.InputError, match="model is an input, but the run writes over it"):
        supervise("distill", model, run, teacher=teacher, steps=2, resume=True, **flags)


@pytest.mark.parametrize("out", [".", "runs/first"])
def test_a_run_in_its_datas_folder_is_not_read_as_data(model, tmp_path, caplog, out):
    write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    flags = {"data": tmp_path, "set": {"eval.source": ["Held out"]}}
    train(model, tmp_path / out, steps=1, **flags)
    assert len(train(model, tmp_path / out, steps=2, resume=True, **flags)) == 2
    assert "no longer the same run" not in caplog.text


def test_a_learner_is_not_saved_over_a_runs_work(run):
    before, learner = contents(run), hb.Learner.load(run / "model", device="cpu")
    for place in ("model", "checkpoints/step-000002"):
        with pytest.raises(hb.InputError, match="is what a training run saved"):
            learner.save(run / place)
    assert contents(run) == before
    assert learner.save(run / "mine") == learner.save(run / "mine") == run / "mine"


def test_a_report_replaces_only_a_report(run):
    before = contents(run)
    refused = command(run, "report", ".", "--out", "config.toml")
    assert refused.returncode == 2 and "is not a report" in refused.stderr and contents(run) == before
    assert [command(run, "report", ".").returncode for _ in range(2)] == [0, 0]


def test_of_what_was_moved_away_and_linked_back_only_the_link_goes(model, run, tmp_path):
    moved = [run / "checkpoints" / "step-000001", run / "model", run / "metrics.jsonl"]
    (archive := tmp_path / "archive").mkdir()
    for path in moved:
        path.symlink_to(path.rename(archive / path.name))
    before = contents(archive)
    assert len(train(model, run, resume=True, steps=3)) == 3
    assert contents(archive) == before and not any(path.is_symlink() for path in moved)
    assert weights(run) != before[archive / "model" / "model.safetensors"]


def test_a_model_that_was_edited_is_kept_and_the_new_one_goes_beside_it(model, run, caplog):
    put(run / "model" / "tokenizer_config.json", "{}")
    before = contents(run / "model")
    summary = hb.train(out=run, resume=True, steps=3, data=PROMPTS, reward=LOW_TOKENS)
    assert summary["model"] == str(run / "model-2") and "model-2" in caplog.text
    assert contents(run / "model") == before and hb.Policy.load(summary["model"], device="cpu")


def test_a_run_of_the_first_release_loses_only_its_own_files(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVES / "lean-in-two-parts.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    notes = [put(tmp_path / "run" / folder / "notes.txt") for folder in ("model", "checkpoints/step-000002")]
    put(
        tmp_path / "run/config.toml",
        Path("run/config.toml").read_text().replace("keep_checkpoints = 2", "keep_checkpoints = 1"),
    )
    before, earlier = contents(*notes), weights(tmp_path / "run")
    take_third_step("run")
    assert contents(*notes) == before and weights(tmp_path / "run") != earlier
    assert list(notes[1].parent.iterdir()) == [notes[1]]


def test_a_finished_run_with_no_checkpoint_never_starts_again(model, run):
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    before = contents(run)
    with pytest.raises(hb.InputError, match="has no checkpoint"):
        train(model, run, resume=True)
    assert contents(run) == before


def test_a_checkpoint_on_a_disk_that_is_away_is_not_passed_over(model, run):
    shutil.rmtree(newest := run / "checkpoints" / "step-000002")
    newest.symlink_to("/no/such/disk")
    with pytest.raises(hb.InputError, match="step-000002 links to"):
        train(model, run, resume=True)


def test_an_export_can_be_retried_wherever_it_was_killed(model, tmp_path):
    arguments = ["export", "--model", model, "--format=hf", "--device=cpu", "--out"]
    assert command(tmp_path, *arguments, "whole").returncode == 0
    expected = {path.name: content for path, content in contents(tmp_path / "whole").items()}
    for count in (7, 13, 17):
        out = tmp_path / str(count)
        kill = partial(signal_at_change, count, signal.SIGKILL)
        assert command(tmp_path, *arguments, out, prepare=kill).returncode == -signal.SIGKILL
        assert command(tmp_path, *arguments, out).returncode == 0
        assert {path.name: content for path, content in contents(out).items()} == expected


def test_an_export_clears_the_first_releases_leftovers_and_nothing_else(model, tmp_path):
    put(tmp_path / "left" / "model.safetensors.partial")
    assert export(model, "hf", tmp_path / "left")["shards"] == 1
    for name in ("notes.partial", "model.safetensors"):
        with pytest.raises(hb.InputError, match="is in use"):
            export(model, "hf", put(tmp_path / f"with-{name}" / name).parent)


@pytest.mark.parametrize("ray", ["", "local"])
def test_too_little_disk_is_found_before_the_weights_load(tiny_model, tmp_path, monkeypatch, ray):
    usage = shutil.disk_usage(tmp_path)._replace(free=(tiny_model / "model.safetensors").stat().st_size * 3)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(ModelFiles, "open_engine", lambda *_, **__: pytest.fail("the weights were loaded"))
    with pytest.raises(hb.InputError, match="GiB free"):
        train(tiny_model, tmp_path, ray=ray)
    usage = usage._replace(free=1000)
    with pytest.raises(hb.InputError, match="GiB free"):
        export(tiny_model, "hf", tmp_path / "export")


def test_a_path_that_is_not_utf8_is_refused_before_anything_is_made(model, tmp_path):
    with pytest.raises(hb.InputError, match=r"run\.out .* is not UTF-8"):
        train(model, tmp_path / os.fsdecode(b"caf\xe9"))
    assert not list(tmp_path.iterdir())


# Beside what we write, within it, and under the names that we or other trainers use.
STRANGERS = """
    run/notes.txt run/model/README.md run/model/model.gguf run/model.partial/a run/summary.json.partial
    run/config.toml.partial run/eval/step-000002.jsonl.bak run/eval/step-000099.jsonl run/eval/notes.txt
    run/checkpoints/step-500/state.pt run/checkpoints/step-000500/manifest.json run/checkpoints/latest
    run/checkpoints/step-000001/notes.txt run/checkpoints/step-000002/config.json run/checkpoints/step-000003
    run/checkpoints/step-000004/state.safetensors run/model/config.json run/model/model.safetensors
    run/model/additional_chat_templates run/model export-0/notes.txt export-1.partial report.html
    report.html.partial
""".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(int(os.environ.get("HALFBYTE_SEQUENCES", 2))))
def test_no_sequence_of_commands_changes_a_strangers_file(model, tmp_path, seed):
    dice, run = random.Random(seed), tmp_path / "run"
    outside = tmp_path / "outside"
    shutil.copytree(model, outside / "model")
    data = write_rows(outside / "data.jsonl", PROMPTS)
    theirs = contents(outside)
    training = ["train", "--model", outside / "model", "--data", data, "--reward", LOW_TOKENS, *SMALL_FLAGS]
    training += [
        "--out=run",
        "--resume",
        "--save-every=1",
        "--set=run.keep_checkpoints=1",
        "--set=reward.workers=1",
    ]
    training += [f"--set=eval.source={data}", "--set=eval.limit=1", "--set=eval.every=2"]

    def add_strangers(names):
        for path in (tmp_path / name for name in names):
            if not os.path.lexists(path) and not any(parent in theirs for parent in path.parents):
                path.parent.mkdir(parents=True, exist_ok=True)
                target = dice.choice([None, None, data, outside / "model"])
                path.symlink_to(target) if target else put(path)
                theirs[path] = target or path.read_bytes()

    def check(*arguments, allowed, prepare=None):
        result = command(tmp_path, *arguments, prepare=prepare)
        assert result.returncode in allowed and "Traceback" not in result.stderr, result.stderr
        assert {path: contents(path)[path] for path in theirs} == theirs
        assert contents(outside).keys() <= theirs.keys()

    add_strangers(["run/notes.txt", "run/config.toml.partial", "run/model.partial/a"])
    check(*training, "--steps=1", allowed=[0])
    steps = 1
    for _ in range(6):
        add_strangers(dice.sample(STRANGERS, 3))
        number = dice.choice([None, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
        allowed = [0, -number] if number else [0]
        action = dice.choice(["train", "train", "train", "export", "report"])
        count = dice.randrange(1, {"train": 70, "export": 20, "report": 4}[action])
        prepare = partial(signal_at_change, count, number) if number else None
        if action == "train":
            steps += dice.randrange(3)
            check(*training, f"--steps={steps}", allowed=allowed, prepare=prepare)
        elif action == "export":
            source, out = (
                dice.choice([run / "model", outside / "model"]),
                dice.choice(["export-0", "export-1", "run"]),
            )
            check(
                "export",
                "--model",
                source,
                "--format=hf",
                "--out",
                out,
                allowed=[2, *allowed],
                prepare=prepare,
            )
        else:
            out = dice.choice(["report.html", "run/notes.txt", "run/config.toml", "run/report.html"])
            check("report", "run", "--out", out, allowed=[2, *allowed], prepare=prepare)

    # And no work was lost on the way: it ends as the same run does when it is left in peace.
    check(*training, f"--steps={steps + 1}", allowed=[0])
    check(*training, f"--steps={steps + 1}", "--out=whole", allowed=[0])
    assert read_rows(run / "samples.jsonl") == read_rows(tmp_path / "whole" / "samples.jsonl")
    saved = tmp_path / json.loads((run / "summary.json").read_text())["model"]
    assert (saved / "model.safetensors").read_bytes() == weights(tmp_path / "whole")
