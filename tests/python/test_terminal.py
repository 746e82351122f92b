"""Users' text stays text in the terminal, and only results go to standard output."""

import io
import json
import re
import subprocess
import sys

import pytest
from commands import command
from support import PROMPTS, SMALL_FLAGS, read_rows, write_rows

from halfbyte import _console

CHATTY = """
import os
print("loading")

class Chatty:
    def reset(self, row):
        os.system("echo from a child")
        return None

    def step(self, reply):
        print("stepping")
        return None, len(reply.tokens), True
"""


@pytest.mark.parametrize("flags", [["train", *SMALL_FLAGS, "--steps=1"], ["eval", "--max-tokens=2"]])
def test_what_an_environment_prints_goes_to_standard_error(tiny_model, tmp_path, flags):
    (tmp_path / "chatty.py").write_text(CHATTY)
    inputs = ["--model", tiny_model, "--data", write_rows(tmp_path / "data.jsonl", PROMPTS[:2])]
    result = command(tmp_path, *flags, *inputs, "--environment=chatty.py:Chatty", "--json")
    assert json.loads(result.stdout)["format_version"] == 1
    assert all(words in result.stderr for words in ("loading", "from a child", "stepping"))


def test_a_run_needs_no_standard_streams(tiny_model, tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    arguments = ["--model", tiny_model, "--data", write_rows(tmp_path / "data.jsonl", PROMPTS), *SMALL_FLAGS]
    closing = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "halfbyte", "train"]
    subprocess.run(
        [*closing, *arguments, "--environment=chatty.py:Chatty", "--out=run"], cwd=tmp_path, check=True
    )
    assert len(read_rows(tmp_path / "run" / "metrics.jsonl")) == 4


def test_no_escape_code_reaches_the_terminal(tiny_model, tmp_path, shared):
    out, data = "run\x1b[2J", shared("faults/escapes.jsonl")
    arguments = ["train", "--model", tiny_model, "--data", data, "--reward=exact", *SMALL_FLAGS, "--out", out]
    trained, refused = (command(tmp_path, *arguments, "--steps=1") for _ in range(2))
    assert (trained.returncode, refused.returncode) == (0, 2)
    for text in (trained.stdout, trained.stderr, refused.stderr):
        assert "\\x1b[2J" in text and "\x1b" not in text


def test_only_what_a_terminal_would_obey_is_spelled_out():
    assert _console.printable("é 日本\t👩\u200d🔧\n") == "é 日本\t👩\u200d🔧\n"
    assert _console.printable("\x07\r\x9b\u202e\udce9") == r"\x07\r\x9b\u202e\udce9"


def test_a_narrow_terminal_shows_the_step_the_time_and_every_figure(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    with _console.Progress("step", 1000) as progress:
        progress.relabel("12,345 replies")
        for step in (1, 123):
            progress.update(step, "reward/[/bold] 0.500  " * 6 + "1,234 tok/s")
        _console.Progress._display.refresh()
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", screen.getvalue()).splitlines()
    assert any(re.search(r"step \(12,345 replies\).* 123/1000 +[\d:]+$", line) for line in lines)
    assert "1,234 tok/s" in lines[-1] + lines[-2] and max(map(len, lines)) <= 80
