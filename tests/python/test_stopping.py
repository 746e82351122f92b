"""However a run is stopped, its work is saved; and a resumed run is the same run, or says what changed."""

import hashlib
import json
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from commands import command
from stored_runs import ARCHIVES, REWARDS, SHAPE, take_third_step
from support import LOW_TOKENS, PROMPTS, SMALL_FLAGS, make_model, read_rows, train, write_rows

from halfbyte import _console
from halfbyte._model import ModelFiles
from halfbyte._training.exchange import Exchange
from halfbyte._training.folder import RunFolder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("smallest"), **SHAPE)


@pytest.fixture
def arguments(model, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", PROMPTS)
    inputs = ["--model", model, "--data", data, "--reward", LOW_TOKENS, "--set=reward.workers=1"]
    return ["train", *inputs, *SMALL_FLAGS, "--steps=50", "--out=run"]


def saved_steps(out):
    return [int(saved.path.name.removeprefix("step-")) for saved in RunFolder(out).saved_checkpoints()]


def after_two_steps(act, set_attribute=setattr):
    step, pending = Exchange.step, [act]

    def step_or_act(exchange):
        if pending and len(list(RunFolder("run").metrics.rows())) >= 2:
            pending.pop()()
        return step(exchange)

    set_attribute(Exchange, "step", step_or_act)


def lose_the_log_and_signal(number):
    """As when Ctrl-C ends `tee` too. A line of progress is due at each step."""
    reader, writer = os.pipe()
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    os.close(reader)
    _console._SECONDS_BETWEEN_LINES = 0
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_dead_log_never_stops_a_save(arguments, tmp_path, number):
    prepare = partial(after_two_steps, partial(lose_the_log_and_signal, number))
    assert command(tmp_path, *arguments, prepare=prepare).returncode == (
        130 if number == signal.SIGINT else -number
    )
    assert saved_steps(tmp_path / "run") == [len(read_rows(tmp_path / "run" / "metrics.jsonl"))]


def work_for_ever_under_two_interrupts(*_, **__):
    """Stands in for a long call of the engine, which Python's handlers cannot break into."""

    def press_twice():
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        while "second Ctrl-C" not in Path("/proc/self/fd/2").read_text():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_twice, daemon=True).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 6400)


def hang_while_loading():
    ModelFiles.open_engine = work_for_ever_under_two_interrupts


def test_a_second_interrupt_ends_a_load(arguments, tmp_path):
    assert command(tmp_path, *arguments, prepare=hang_while_loading).returncode == 130


def test_a_second_interrupt_ends_an_update_and_leaves_the_last_checkpoint_whole(arguments, tmp_path):
    prepare = partial(after_two_steps, work_for_ever_under_two_interrupts)
    result = command(tmp_path, *arguments, "--save-every=1", prepare=prepare)
    assert result.returncode == 130 and "as soon as the last step is saved" in result.stderr
    assert "resuming from" in command(tmp_path, *arguments, "--resume", "--steps=3").stderr


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_any_error_between_updates_saves_the_last_step(model, tmp_path, monkeypatch, error):
    def fail():
        raise error

    monkeypatch.chdir(tmp_path)
    after_two_steps(fail, monkeypatch.setattr)
    with pytest.raises(error):
        train(model, tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [2]


def changes(caplog):
    said = [message for message in caplog.messages if "no longer the same run" in message]
    caplog.clear()
    return "\n".join(said)


def test_a_resumed_run_names_each_input_that_changed(model, tmp_path, caplog):
    start, data = Path(shutil.copytree(model, tmp_path / "start")), tmp_path / "data.jsonl"
    (tmp_path / "rewards.py").write_text(REWARDS)
    flags = {"data": data, "reward": f"{tmp_path}/rewards.py:varied", "resume": True, "steps": 1}

    def resumed(rows):
        write_rows(data, rows)
        train(start, tmp_path / "run", **flags, set={"reward.workers": 1})
        return changes(caplog)

    assert resumed(PROMPTS) == resumed([dict(reversed(row.items())) for row in PROMPTS]) == ""
    said = resumed(PROMPTS[::-1])
    assert "in another order" in said and "\n" not in said
    assert "other prompts" in resumed([{**PROMPTS[0], "prompt": "New"}, *PROMPTS[1:]])
    make_model(start, **SHAPE, initializer_range=0.2)
    (start / "chat_template.jinja").write_text("Say: {{ messages[0].content }}")
    (tmp_path / "rewards.py").write_text(REWARDS + "\n")
    said = resumed([{**PROMPTS[0], "answer": "new"}, *PROMPTS[1:]])
    for words in ("other labels", "other tokens", "changed in its weights", "rewards.py has been edited"):
        assert words in said


def test_a_resumed_run_names_a_changed_teacher_and_changed_replies(model, tmp_path):
    teacher = Path(shutil.copytree(model, tmp_path / "teacher"))
    flags = ["--model", model, "--data=data.jsonl", "--steps=1", "--prompts=2", "--device=cpu", "--resume"]
    for deviation, reply in [(0.1, "Yes"), (0.2, "No")]:
        make_model(teacher, **SHAPE, initializer_range=deviation)
        write_rows(tmp_path / "data.jsonl", [{"prompt": "Well?", "completion": reply}] * 2)
        distilled = command(tmp_path, "distill", *flags, "--teacher=teacher", "--max-tokens=2", "--out=a")
        tuned = command(tmp_path, "sft", *flags, "--out=b")
    assert "the teacher has changed" in distilled.stderr and "other demonstrations" in tuned.stderr


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (PROMPTS, ""),
        (PROMPTS[::-1], "the data has changed: the prompt of"),
        ([*PROMPTS[:-1], {**PROMPTS[-1], "system": "Be brief"}], "1 row with another prompt"),
    ],
)
def test_a_run_of_the_first_release_says_what_differs(tmp_path, monkeypatch, caplog, rows, words):
    shutil.unpack_archive(ARCHIVES / "whole.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", rows)
    take_third_step("run")
    said = changes(caplog)
    assert words in said and bool(words) == bool(said)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["steps"] == 3
