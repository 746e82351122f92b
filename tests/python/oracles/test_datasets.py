"""Folders and tables mean what they mean to `datasets`, and what it would join in doubt is refused."""

import json

import pytest
from support import write_rows

from halfbyte._data import DataSettings, load_dataset, tokenize
from halfbyte._demo.model import write_description
from halfbyte._errors import InputError
from halfbyte._text import Tokenizer

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: hard
  data_files:
  - {split: train, path: [b/*.jsonl, "**/more.jsonl"]}
  - {split: test, path: a/one.jsonl}
- config_name: easy
  default: true
  data_dir: a
  data_files: two.jsonl
---
"""


def fill(folder, names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"prompt": name}])
    return folder


def prompts(source, **options):
    return [row.prompt for row in load_dataset(DataSettings(source, **options)).rows]


def check_splits(folder, subset=None):
    builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(folder / ".cache"))
    assert builder.config.data_files
    for split, files in builder.config.data_files.items():
        expected = sorted(file.removeprefix(f"{folder}/") for file in files)
        assert sorted(prompts(folder, split=str(split), subset=subset or "")) == expected


@pytest.mark.parametrize(
    "names",
    [
        "training.jsonl testing.jsonl",
        "train.jsonl dev.jsonl valid.jsonl eval.jsonl evaluation.jsonl notes.jsonl",
        "algebra_train.jsonl geometry_train.jsonl algebra_test.jsonl",
        "train_part1.jsonl train_part2.jsonl test1.jsonl",
        "train_a.jsonl train_b.jsonl",
        "train/a/0.jsonl train/b/dev_tools.jsonl test/0.jsonl",
        "latest.jsonl constraints.jsonl .hidden.jsonl __MACOSX/train.jsonl config.json",
        "data/train-00000-of-00001.jsonl data/extra-00000-of-00001-ab12.jsonl train.jsonl",
        "data/train_sft-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl",
    ],
)
def test_splits_are_found_by_their_names(tmp_path, names):
    check_splits(fill(tmp_path, names))


@pytest.mark.parametrize("subset", [None, "hard"])
def test_a_card_declares_subsets_and_splits(tmp_path, subset):
    (tmp_path / "README.md").write_text(CARD)
    check_splits(fill(tmp_path, "a/one.jsonl a/two.jsonl b/1.jsonl b/deep/2.jsonl c/more.jsonl"), subset)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("data/train_sft-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl", "several splits"),
        ("train_sft.jsonl train_gen.jsonl", "several splits"),
        ("train.jsonl train_test.jsonl", 'fits the splits "test" and "train"'),
        ("train/a.jsonl train/test.jsonl", "fits the splits"),
        ("data.jsonl held_out.jsonl", 'no "train" split'),
        ("data.jsonl TestSet.jsonl", 'no "train" split'),
    ],
)
def test_files_that_may_not_belong_together_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        prompts(fill(tmp_path, names))


def test_a_held_out_file_stays_out_whatever_its_folder_is_called(tmp_path):
    fill(tmp_path, "training_data/train_sft.jsonl training_data/test.jsonl")
    assert prompts(tmp_path) == prompts(tmp_path, split="train_sft") == ["training_data/train_sft.jsonl"]


def test_every_file_is_read_or_named(tmp_path):
    fill(tmp_path, "train.v1.jsonl train.v2.jsonl notes.jsonl train.xlsx")
    datasets.Dataset.from_list([{"prompt": "v2"}]).to_parquet(tmp_path / "train.v2.parquet")
    assert prompts(tmp_path) == ["train.v1.jsonl", "v2"]
    notes = load_dataset(DataSettings(tmp_path)).notes
    assert notes[1].endswith('not read: "notes.jsonl", "train.xlsx" and "train.v2.jsonl"')
    shards = fill(tmp_path / "shards", "train-00001-of-00003.jsonl")
    assert "only 1 of the split's 3 shards" in load_dataset(DataSettings(shards)).notes[1]


def test_what_save_to_disk_wrote_loads(tmp_path):
    train, test = (datasets.Dataset.from_dict({"prompt": list(text)}) for text in ("abc", "d"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "both").map(lambda row: {"prompt": "cached"})
    assert list((tmp_path / "both" / "train").glob("cache-*.arrow"))
    assert prompts(tmp_path / "both") == prompts(tmp_path / "both" / "train") == ["a", "b", "c"]
    assert prompts(tmp_path / "both", split="test") == ["d"]


def test_tools_give_the_same_prompt_from_any_source(tmp_path):
    def row(name, parameter):
        schema = {"type": "object", "properties": {parameter: {"type": "integer"}}}
        call = {"function": {"name": name, "arguments": {parameter: 1}}}
        chat = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "user", "content": "Q"}]
        return {"prompt": chat, "tools": [{"function": {"name": name, "parameters": schema}}]}

    write_description(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}")
    tokenizer, rows = Tokenizer(tmp_path), [row("add", "a"), row("negate", "b")]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    for source in (write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a.parquet", table):
        settings = DataSettings(source)
        texts = map(tokenizer.decode, tokenize(load_dataset(settings), tokenizer, settings).token_ids)
        assert list(texts) == [json.dumps(row["tools"]) + json.dumps(row["prompt"]) for row in rows]


def test_narrow_floats_in_memory_keep_their_digits():
    features = datasets.Features(prompt=datasets.Value("string"), label=datasets.Value("float32"))
    table = datasets.Dataset.from_dict({"prompt": ["a", "b"], "label": [0.1, None]}, features)
    for source in (table, table.to_pandas()):
        assert [row.label for row in load_dataset(DataSettings(source)).rows] == [0.1, None]
