"""A run of version 0.1 resumes with its data read as then, or says what differs."""

import json
import shutil

import pytest
from stored_readings import ARCHIVE, CASES

import halfbyte as hb
from halfbyte._config import load_config
from halfbyte._training.folder import RunFolder
from halfbyte._training.inputs import load_inputs
from halfbyte._version_0_1.differences import differences, read
from halfbyte._version_0_1.tokenizer import FormerTokenizer


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readings")
    shutil.unpack_archive(ARCHIVE, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_each_difference_is_named(cases, monkeypatch, name):
    monkeypatch.chdir(cases / name)
    config = load_config("run/config.toml", {"reward": "exact"})
    then = read(config.data, 0, FormerTokenizer(cases / name / "model"))
    recorded = json.loads((cases / name / "read.json").read_text())
    assert [[row.prompt, row.label, ids] for row, ids in then] == recorded
    said = "\n".join(differences(config, load_inputs(config), RunFolder("run").samples))
    _, words = CASES[name]
    assert words in said and bool(said) == bool(words) and "has changed" not in said


def resume(settings=()):
    return hb.train(out="run", resume=True, steps=2, reward=lambda response: 0.0, set=settings)


def test_other_tokens_are_a_warning(cases, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(cases / "additional-tokens", tmp_path / "copy"))
    assert resume()["steps"] == 2
    assert "no longer the same run: the training data is read otherwise" in caplog.text


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("split-column", ["data/train.jsonl"]),
        ("two-spellings", ["data/testing.jsonl", "data/training.jsonl"]),
    ],
)
def test_a_run_with_other_rows_is_told_how_to_go_on(cases, tmp_path, monkeypatch, caplog, name, files):
    monkeypatch.chdir(shutil.copytree(cases / name, tmp_path / "copy"))
    with pytest.raises(hb.InputError, match="the number of prompts"):
        resume()
    assert 'list their files in the source, and set its split to "all"' in caplog.text
    caplog.clear()
    assert resume({"data.source": files, "data.split": "all"})["steps"] == 2
    assert "no longer the same run" not in caplog.text
