"""Inputs that version 0.1 read otherwise than later ones, each with a run that it made of them.

    python tests/python/stored_readings.py

with that version installed, records `stored/readings.tar.xz`. Each case is a folder with a `model`, `data`,
a `run` of one step, and `read.json`, which has every row's prompt, label and tokens as they were read.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from support import END, make_model, write_rows

import halfbyte as hb

ARCHIVE = Path(__file__).with_name("stored") / "readings.tar.xz"
SHAPE = {
    "vocab_size": 272,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_experts": 2,
    "moe_intermediate_size": 32,
    "tie_word_embeddings": True,
}
TEMPLATE = (
    "{{ bos_token }}{{ critic_token }}{{ tools | tojson if tools }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
)
ROWS = [{"prompt": f"Question {number}:", "answer": str(number)} for number in range(4)]
USER = {"role": "user", "content": "Add."}
END_TEXT = "<|endoftext|>"


def ending(rows=ROWS, **last):
    """Only the last row shows the difference, and the run logs only the first."""
    return [*rows[:-1], rows[-1] | last]


def chats(*last):
    return ending([row | {"prompt": [USER | {"content": row["prompt"]}]} for row in ROWS], prompt=list(last))


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": each}} for each in arguments]
    return chats(USER, {"role": "assistant", "content": "", "tool_calls": calls}, USER)


def tools(properties):
    return [{"name": "add", "parameters": {"properties": properties}}]


TRAIN, CONFIG = "data/train.jsonl", "model/tokenizer_config.json"
CRITIC = {TRAIN: ending(prompt="Ask <|critic|>")}
SOLVED = [row | {"answer": rf"So $\boxed{{{row['answer']}}}$."} for row in ROWS]
ALPACA = [{"instruction": row["prompt"], "input": "x", "answer": row["answer"]} for row in ROWS]
FLOATS = [{"prompt": "?", "reward_model": {"ground_truth": value}} for value in (1, 0.5, 2, 0.1)]
FLOAT32 = pyarrow.schema({"prompt": "string", "reward_model": pyarrow.struct({"ground_truth": "float32"})})
LISTED = {str(END): {"content": END_TEXT, "special": True, "normalized": False, "lstrip": False}}

# The files of each case, and the words that resuming it must say.
CASES = {
    "plain": ({}, ""),
    "ordinary": (
        {
            TRAIN: ending(calling({"a": 1}), tools=tools({"a": {}})),
            "data/test.csv": "Title\nquestion;answer\n1+1; 2 \n",
            CONFIG: {"added_tokens_decoder": LISTED | {"257": {"content": "<|critic|>", "special": True}}},
        },
        "",
    ),
    "additional-tokens": (
        CRITIC | {CONFIG: {"additional_special_tokens": ["<|critic|>"]}},
        "(257, '<|critic|>')",
    ),
    "added-tokens-file": (
        CRITIC | {"model/added_tokens.json": {"<|critic|>": 257}},
        "1 row with other tokens",
    ),
    "unseen-token": ({CONFIG: {"pad_token": "<pad>"}}, 'add or change "<pad>"'),
    "token-flags": (
        {
            TRAIN: ending(prompt=f"a {END_TEXT}"),
            CONFIG: {"added_tokens_decoder": {str(END): LISTED[str(END)] | {"lstrip": True}}},
        },
        "1 row with other tokens",
    ),
    "split-tokens": (
        {TRAIN: ending(prompt=f"a{END_TEXT}"), CONFIG: {"split_special_tokens": True}},
        "1 row with other tokens",
    ),
    "token-map": (
        {CONFIG: {"bos_token": END_TEXT}, "model/special_tokens_map.json": {"bos_token": "^"}},
        "4 rows with other tokens",
    ),
    "named-token": (
        {CONFIG: {"extra_special_tokens": {"critic_token": END_TEXT}}},
        "4 rows with other tokens",
    ),
    "end-token": ({"model/special_tokens_map.json": {"eos_token": "!"}}, "were [256], and are now [0, 256]"),
    "tool-template": (
        {
            TRAIN: ending(tools=tools({})),
            CONFIG: {"chat_template": [{"name": "tool_use", "template": "Use {{ tools[0].name }}"}]},
        },
        "1 row with other tokens",
    ),
    "arguments-as-text": (
        {TRAIN: calling('{"a": 1}')},
        "1 row with other tokens (in data/train.jsonl line 4",
    ),
    "developer": ({TRAIN: chats({"role": "developer", "content": "Hm."}, USER)}, "1 row with other tokens"),
    "null-parameter": ({TRAIN: ending(tools=tools({"a": {}, "b": None}))}, "1 row with other tokens"),
    "order-of-keys": (
        {
            TRAIN: ending(
                [row | {"tools": tools({"a": 1, "b": 1})} for row in ROWS], tools=tools({"b": 1, "a": 1})
            )
        },
        "1 row with other tokens",
    ),
    "padded-calls": ({"data/train.parquet": calling({"a": 1}, {"b": 2})}, "1 row with another prompt"),
    "padded-tools": (
        {"data/train.parquet": ending([row | {"tools": [{"a": 1}]} for row in ROWS], tools=[{"b": 1}])},
        "4 rows with other tokens",
    ),
    "float32": (
        {"data/train.parquet": pyarrow.Table.from_pylist(FLOATS, FLOAT32)},
        "was 0.10000000149011612, and is now 0.1)",
    ),
    "context": ({TRAIN: ending(context="Once")}, r"and is now 'Once\n\nQuestion 3:'"),
    "alpaca": ({TRAIN: ending(ALPACA, input=0)}, "1 row with another prompt"),
    "sharegpt-as-text": (
        {TRAIN: ending(prompt='[{"from": "human", "value": "Hi"}]')},
        "1 row with another prompt",
    ),
    "blank-labels": ({TRAIN: [row | {"label": ""} for row in ROWS]}, "4 rows with another label"),
    "two-boxes": ({TRAIN: ending(SOLVED, answer=r"\boxed{1} and \boxed{6}")}, "was '6', and is now '1, 6'"),
    "quoted-spaces": ({"data/train.csv": 'prompt,answer\na,1\nb,2\n" c",3\n'}, "was 'c', and is now ' c'"),
    "other-cells": ({"data/train.csv": 'prompt,answer,hint\na,1,\nb,2," x"\n'}, "columns that rewards get"),
    "held-out": ({"data/test.jsonl": ending(context="Once")}, "the held-out data is read otherwise"),
    # These give another number of prompts, with which a run cannot go on.
    "split-column": (
        {TRAIN: ending([row | {"split": "train"} for row in ROWS], split="test")},
        "1 row now left out (first: data/train.jsonl line 4)",
    ),
    "two-spellings": (
        {"data/training.jsonl": ROWS, "data/testing.jsonl": ROWS[:2]},
        "2 rows now left out (first: data/testing.jsonl line 1)",
    ),
    "two-versions": (
        {"data/train.v1.jsonl": ROWS[:2], "data/train.v2.parquet": ROWS},
        "2 rows that it left out (first: data/train.v1.jsonl line 1)",
    ),
}


def write(path, content):
    if path.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(content) if isinstance(content, list) else content
        pyarrow.parquet.write_table(table, path)
    elif isinstance(content, list):
        write_rows(path, content)
    elif isinstance(content, dict):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    else:
        path.write_text(content)


def fill(folder, files):
    from halfbyte._data import DataSettings, load_dataset, tokenize
    from halfbyte._text import Tokenizer

    make_model(folder / "model", **SHAPE)
    (folder / "data").mkdir()
    rows = {} if any(name.startswith("data/train") for name in files) else {TRAIN: ROWS}
    for name, content in {"model/chat_template.jinja": TEMPLATE, **rows, **files}.items():
        write(folder / name, content)
    settings = {"rl.shuffle": False, "run.save_model": False, "eval.limit": 4}
    settings |= {"eval.source": "data"} if any("/test." in name for name in files) else {}
    with contextlib.chdir(folder):
        sizes = {"steps": 1, "prompts": 1, "group": 2, "max_tokens": 2, "lr": 0.0, "device": "cpu"}
        hb.train(model="model", data="data", reward=lambda response: 0.0, out="run", **sizes, set=settings)
        data = tokenize(load_dataset(DataSettings("data")), Tokenizer.load("model"), DataSettings("data"))
    read = [[row.prompt, row.label, ids] for row, ids in zip(data.rows, data.token_ids, strict=True)]
    (folder / "read.json").write_text(json.dumps(read))
    for located in [folder / "run" / "config.toml", folder / "run" / "summary.json"]:
        located.write_text(located.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name, (files, _) in CASES.items():
            fill(Path(temporary, name).resolve(), files)
        shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", temporary)
