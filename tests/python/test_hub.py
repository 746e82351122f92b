import fnmatch
import hashlib
import json

import huggingface_hub.constants
import pytest

import halfbyte as hb
from halfbyte._data import DataSettings, load_dataset
from halfbyte._demo.model import CONFIG
from halfbyte._errors import InputError
from halfbyte._hub import base_of, resolve_model, resolve_model_or_adapter

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = ["config.json", "model.safetensors.index.json", "tokenizer.json"]


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """The files of a repository on a pretend hub, which downloads into `tmp_path`."""
    files = {}

    def download(_name, file, **_):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(files[file])
        return str(tmp_path / file)

    def snapshot(name, allow_patterns, **_):
        for pattern in allow_patterns:
            for file in fnmatch.filter(files, pattern):
                download(name, file)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(files))
    return files


@pytest.mark.parametrize(("weights", "expected"), [(True, SMALL + SHARDS), (False, SMALL)])
def test_only_the_needed_files_are_downloaded(repository, weights, expected):
    unneeded = ["consolidated.safetensors", "onnx/model.safetensors", "pytorch_model.bin", "modeling.py"]
    repository.update(dict.fromkeys(SMALL + SHARDS + unneeded, "{}"))
    repository["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(SHARDS))})
    folder = resolve_model("owner/model", weights=weights)
    assert {path.name for path in folder.iterdir()} == set(expected)


@pytest.mark.parametrize("config", [{}, {"quantization_config": {}}])
def test_a_lone_quantized_file_is_fetched_to_learn_its_recipe(repository, config):
    repository.update({"config.json": json.dumps(config), "model.safetensors": ""})
    assert (resolve_model("owner/model", weights=False) / "model.safetensors").exists() == bool(config)


def test_one_whole_file_outranks_a_stale_index_as_in_a_folder(repository):
    repository.update({"config.json": "{}", "model.safetensors": "whole"})
    repository["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(SHARDS))})
    assert (resolve_model("owner/model") / "model.safetensors").read_text() == "whole"


def test_every_template_and_the_named_code_are_downloaded(repository):
    repository["config.json"] = json.dumps({"auto_map": {"AutoModel": "lab.Model", "AutoConfig": "a/b--c.D"}})
    needed = {"model.safetensors": "", "lab.py": "from .parts import x", "parts.py": "from . import lab"}
    repository.update({**needed, "additional_chat_templates/grounded.jinja": "", "train.py": ""})
    folder = resolve_model("owner/model")
    assert {path.name for path in folder.rglob("*.*")} == {"config.json", "grounded.jinja", *needed}


def test_an_adapter_is_downloaded_whole_and_names_its_base(repository):
    config = json.dumps({"base_model_name_or_path": "owner/base", "revision": "v2"})
    wanted = {"adapter_config.json": config, "adapter_model.safetensors": "", "tokenizer.json": "{}"}
    repository |= wanted | {"optimizer.pt": ""}
    folder = resolve_model_or_adapter("owner/adapter")
    assert {path.name for path in folder.iterdir()} == set(wanted)
    assert base_of(folder) == "owner/base@v2"


@pytest.mark.parametrize(
    ("changes", "name"),
    [({"model_type": "qwen4"}, "qwen4"), ({"quantization_config": {"quant_method": "awq"}}, "awq")],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(repository, tmp_path, changes, name):
    repository.update({"config.json": json.dumps(CONFIG | changes), "model.safetensors": ""})
    with pytest.raises(InputError, match=f"owner/model/config.json.*{name}"):
        resolve_model("owner/model")
    assert not (tmp_path / "model.safetensors").exists()


def test_so_is_a_kv_format_that_the_model_cannot_have(repository, tmp_path):
    windowed = CONFIG | {"use_sliding_window": True, "sliding_window": 8}
    repository.update({"config.json": json.dumps(windowed), "model.safetensors": ""})
    with pytest.raises(InputError, match="sliding window"):
        hb.Policy.load("owner/model", set={"recipe.kv_format": "int8"})
    assert not (tmp_path / "model.safetensors").exists()


def test_a_model_without_safetensors_is_refused(repository):
    repository.update({"config.json": "{}", "pytorch_model.bin": ""})
    with pytest.raises(InputError, match="only weights saved as safetensors"):
        resolve_model("owner/model")


def test_a_failed_download_names_the_model_and_the_cause(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    with pytest.raises(InputError, match=r"owner/model is not a path here.*no route"):
        resolve_model("owner/model")


def test_local_paths(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    assert resolve_model(tmp_path / "model") == tmp_path / "model"
    assert resolve_model(tmp_path / "model" / "config.json", weights=False) == tmp_path / "model"
    for path, message in [
        ("", "did you mean"),
        ("model/config.json", "is a file"),
        ("typo", "no such folder"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_model(tmp_path / path)


def test_a_hub_dataset_gives_one_split_of_one_subset(repository, tmp_path):
    for file in ["main/train-0.jsonl", "main/train-1.jsonl", "main/test-0.jsonl", "socratic/train-0.jsonl"]:
        repository[file] = json.dumps({"question": file})
    with pytest.raises(InputError, match=r"data.subset to one of \['main', 'socratic'\]"):
        load_dataset(DataSettings("owner/sums"))
    with pytest.raises(InputError, match=r"data.split to one of \['train', 'test'\]"):
        load_dataset(DataSettings("owner/sums", split="dev"))

    rows = load_dataset(DataSettings("owner/sums", subset="main")).rows
    assert [row.prompt for row in rows] == ["main/train-0.jsonl", "main/train-1.jsonl"]
    assert len(list(tmp_path.rglob("*.jsonl"))) == 2


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Puts revisions into the client's real cache, and has every request fail as if the hub were down."""

    def unreachable(*_, **__):
        raise huggingface_hub.errors.OfflineModeIsEnabled("no route")

    def add(repository, revision, files):
        commit = hashlib.sha1(revision.encode()).hexdigest()
        for name, text in {
            f"refs/{revision}": commit,
            **{f"snapshots/{commit}/{k}": v for k, v in files.items()},
        }.items():
            (tmp_path / repository / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / repository / name).write_text(text)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    for request in ("repo_info", "list_repo_tree"):
        monkeypatch.setattr(huggingface_hub.HfApi, request, unreachable)
    return add


def test_the_cache_serves_any_revision_of_a_dataset_while_the_hub_is_down(cache, caplog):
    for revision in ("main", "v1"):
        cache("datasets--owner--sums", revision, {"train.jsonl": json.dumps({"prompt": revision})})

    def prompt(source, **options):
        return load_dataset(DataSettings(source, **options)).rows[0].prompt

    assert prompt("owner/sums") == "main" and "in the cache" in caplog.text
    assert prompt("owner/sums@v1") == prompt(["owner/sums@v1"]) == prompt("owner/sums", revision="v1") == "v1"
    with pytest.raises(InputError, match=r"data\.revision another"):
        prompt("owner/sums@v1", revision="main")
    with pytest.raises(InputError, match="no route"):
        prompt("owner/sums@v2")


def test_a_models_revision_can_be_pinned(cache):
    for revision in ("main", "v1"):
        cache("models--owner--model", revision, {"config.json": "{}", "model.safetensors": revision})
    folders = (
        resolve_model("owner/model"),
        resolve_model("owner/model@v1"),
        resolve_model("owner/model", revision="v1"),
    )
    assert [(folder / "model.safetensors").read_text() for folder in folders] == ["main", "v1", "v1"]
