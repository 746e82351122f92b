import bz2
import gzip
import json
import lzma
import tomllib
from datetime import datetime
from decimal import Decimal
from unittest.mock import ANY

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte._data import DataSettings, load_dataset, read_text
from halfbyte._errors import InputError
from halfbyte._text.answers import label_text

PAIRS = [("Sum 1, 2; then stop", "3"), ('Zoë says "hi"\nand\u2028more', "18446744073709551617")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question@answer\n"Sum 1, 2; then stop"@3\n"Zoë says ""hi""\nand\u2028more"@18446744073709551617\n'
CHAT = [{"role": "user", "content": "Q"}]


def load(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_dataset(DataSettings(str(folder / name), **options))


def pairs(dataset):
    return [(row.prompt, row.label) for row in dataset.rows]


SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-16, little-endian, with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}
FILES = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "no_extension": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "spelled.json": json.dumps({"Testing": ROWS[:1], "Training": {"data": ROWS}}),
    "pretty.jsonl": json.dumps(ROWS[0]) + "\n" + json.dumps(ROWS[1], indent=1),
    "pandas.json": json.dumps({key: {i: row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "split.json": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "titled.csv": "问题 🙂\n" + CSV.replace("@", ","),
    "commas.csv": CSV.replace("@", ","),
    "tabs.tsv": CSV.replace("@", "\t"),
    "EXCEL.CSV": "sep=;\nQuestion\nWeek 3, final;;\n"
    + CSV.replace("@answer", "; ANSWER ;").replace("@", ";"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_read_the_same_however_they_were_saved(tmp_path, save):
    for name, text in FILES.items():
        assert pairs(load(tmp_path, name, save(text))) == PAIRS, name
    (tmp_path / "run.toml").write_bytes(save('[data]\nsystem_prompt = """é\nb"""\n'))
    assert tomllib.loads(read_text(tmp_path / "run.toml")) == {"data": {"system_prompt": "é\nb"}}


@pytest.mark.parametrize(
    ("row", "prompt", "label"),
    [
        ({"prompt": CHAT, "reward_model": {"ground_truth": "#### 4"}, "answer": "no"}, CHAT, "#### 4"),
        ({"prompt": CHAT, "label": 0}, CHAT, 0),
        ({"prompt": repr(CHAT), "Ground Truth": "4"}, CHAT, "4"),
        ({"prompt": [{**CHAT[0], "tool_calls": None}]}, CHAT, None),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, CHAT, None),
        ({"messages": [*CHAT, {"role": "assistant", "content": "A"}]}, CHAT, "A"),
        ({"question": "Q", "answer": "2 + 2 = 4\n#### 4"}, "Q", "4"),
        ({"problem": "Q", "solution": r"So $\boxed{\frac{1}{2}}$."}, "Q", r"\frac{1}{2}"),
        ({"Problem": "Q", "Solution": "Long", "Answer": 25}, "Q", 25),
        ({"instruction": "Sort", "input": "b a"}, "Sort\n\nb a", None),
        ("Q", "Q", None),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"]}}, "C\n\nQ", ["A"]),
        ({"context": "C", "prompt": "Given C, Q"}, "Given C, Q", None),
        ({"instruction": "Sum up", "context": "C"}, "Sum up\n\nC", None),
        ({"system": "S", "prompt": "Q"}, [{"role": "system", "content": "S"}, *CHAT], None),
        ({"system": "", "prompt": "Q"}, "Q", None),
        (
            {"instruction": "Q", "history": [["Q", "A"]]},
            [*CHAT, {"role": "assistant", "content": "A"}, *CHAT],
            None,
        ),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT, "A"),
        ({"question": "x or y?", "choices": ["x", "y"], "answer": 1}, "x or y?\n\nA. x\nB. y", "B"),
        ({"question": "Q", "choices": "['1', '2']", "answer": "1"}, "Q\n\nA. 1\nB. 2", "1"),
        ({"question": "Q", "choices": ["1", "2"], "answer": 1}, "Q\n\nA. 1\nB. 2", "B"),
        ({"question": "Q", "options": ["x", "y"], "answer": 2}, "Q\n\nA. x\nB. y", "B"),
        ({"question": "Q", "options": ["A)x", "B)y"], "answer": "A"}, "Q\n\nA. x\nB. y", "A"),
        ({"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "y"}, "Q\n\nA. x\nB. y", "y"),
        ({"question": "Q", "choices": {"text": ["x"], "label": ["1"]}, "answerKey": "1"}, "Q\n\n1. x", "1"),
        ({"question": "Q", "A": "x", "B": "y", "C": 0, "answer": "C"}, "Q\n\nA. x\nB. y\nC. 0", "C"),
        ({"prompt": "Q (A) x (B) y", "choices": ["x", "y"], "answer": "A"}, "Q (A) x (B) y", "A"),
        ({"question": "Solve", "a": 1, "b": 2, "c": 1, "answer": 1}, "Solve", 1),
        ({"instruction": "Sort", "input": [2, 1]}, "Sort\n\n[2, 1]", None),
        ({"prompt": None, "question": "Q", "label": "", "answer": 2}, "Q", 2),
    ],
)
def test_usual_shapes_need_no_settings(row, prompt, label):
    assert pairs(load_dataset(DataSettings([row]))) == [(prompt, label)]


def test_settings_choose_columns_and_extend_prompts():
    rows = [{"prompt": "no", "q": CHAT, "meta": {"gold": 1}}]
    dataset = load_dataset(DataSettings(rows, prompt_column="q", label_column="meta.gold", prompt_suffix="!"))
    assert pairs(dataset) == [([{"role": "user", "content": "Q!"}], 1)]
    assert dataset.rows[0].columns == {"prompt": "no", "q": CHAT, "meta": {"gold": 1}}
    assert dataset.notes == [
        'the data: 1 row; prompts from "q", labels from "meta.gold"; not in the prompts: "prompt"'
    ]


def test_a_chosen_prompt_column_stands_alone_and_the_others_are_named():
    rows = [{"context": "C", "question": "Q", "hint": "H"}]
    assert (
        load_dataset(DataSettings(rows))
        .notes[0]
        .endswith('prompts from "question" and "context", no labels; not in the prompts: "hint"')
    )
    alone = load_dataset(DataSettings(rows, prompt_column="question"))
    assert pairs(alone) == [("Q", None)] and alone.notes[0].endswith('"context" and "hint"')


def test_a_split_column_keeps_held_out_rows_out():
    rows = [{"prompt": split, "split": split} for split in ("train", "Test", "dev", "other")]
    training = load_dataset(DataSettings(rows))
    assert [row.prompt for row in training.rows] == [
        "train",
        "other",
    ] and "2 rows left out" in training.notes[1]
    assert len(load_dataset(DataSettings(rows, split="all")).rows) == 4
    held_out = load_dataset(DataSettings(rows[1:]))
    assert len(held_out.rows) == 3 and '"Test" and "dev" are read' in held_out.notes[1]


@pytest.mark.parametrize("mark", [{"split": "test"}, {"Set": "Test"}, {"extra_info": {"split": "val"}}])
def test_held_out_rows_stay_out_where_only_they_are_marked(mark):
    assert pairs(load_dataset(DataSettings([{"prompt": "a"}, {"prompt": "b", **mark}]))) == [("a", None)]


@pytest.mark.parametrize(("train", "test"), [("mathTrain", "mathTest"), ("math_trn", "math_tst")])
def test_a_folders_held_out_file_is_known_however_it_is_spelled(tmp_path, train, test):
    for name in (train, test):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert pairs(load_dataset(DataSettings(tmp_path))) == [(train, None)]


def test_columnar_files_go_by_several_endings(tmp_path):
    labels = pyarrow.array([[0.1, 0.2]], pyarrow.list_(pyarrow.float32(), 2))
    table = pyarrow.table({"prompt": ["a"], "label": labels})
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet.gzip", compression="gzip")
    for path in tmp_path.iterdir():
        assert pairs(load_dataset(DataSettings(path))) == [("a", [0.1, 0.2])]


def test_a_label_that_was_stored_as_bytes_is_compared_as_text():
    assert label_text("½".encode()) == "½"


def test_a_markdown_tables_rule_is_no_row(tmp_path):
    assert pairs(load(tmp_path, "a.csv", "| question | answer |\n|:--|--:|\n| a | 1 |\n")) == [("a", "1")]


def test_blank_prompts_are_reported():
    notes = load_dataset(DataSettings(["a", " ", [{"role": "user", "content": ""}]])).notes
    assert notes[1] == "2 rows with a blank prompt (first: row 2)"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_mark_though_little_of_it_is_ascii(tmp_path, encoding):
    prompt = "请你仔细思考之后再回答" * 500
    assert pairs(load(tmp_path, "a.csv", f"题目\nprompt\n{prompt}\n".encode(encoding))) == [(prompt, None)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt,answer\n"if x:\n    ",1\n" y ",2\n', [("if x:\n    ", "1"), (" y ", "2")]),
        ("prompt,answer\n    return x,1\n y ,  2\n", [("    return x", "1"), ("y", "2")]),
        ('prompt , answer\n   x , "1, 2"\n', [("x", "1, 2")]),
        ('question,answer\n"See:\n| input | a | b |\n",5\n', [("See:\n| input | a | b |\n", "5")]),
        ('question\n"See:\n| input | a |"\nnext\n', [("See:\n| input | a |", None), ("next", None)]),
        ("question,answer\nFill | input | a | b |,5\n", [("Fill | input | a | b |", "5")]),
        ('question,answer\n"Hello, you\nthere",5\n', [("Hello, you\nthere", "5")]),
        ('question\tanswer\n"def f():\n\treturn"\t5\n', [("def f():\n\treturn", "5")]),
    ],
)
def test_cells_keep_what_their_author_wrote(tmp_path, text, expected):
    assert pairs(load(tmp_path, "a.csv", text)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("context-column.jsonl", [("Bob is 5.\n\nHow old is Bob?", ["5"])]),
        (
            "system-column.jsonl",
            [
                (
                    [{"role": "system", "content": "Answer in French"}, {"role": "user", "content": "hi"}],
                    "salut",
                )
            ],
        ),
        ("sharegpt.jsonl", [([{"role": "user", "content": "hi"}], "yo")]),
        ("indent.csv", [("def f(x):\n    ", "1"), ("    indented", "2")]),
        ("table-in-a-cell.csv", [("first", "1"), (ANY, "5"), ("last", "2")]),
        ("empty-label-column.jsonl", [("a", "2"), ("b", "3")]),
        ("float32-label.parquet", [(ANY, 0.1)]),
        ("far-timestamp.parquet", [(ANY, ANY)]),
    ],
)
def test_files_that_are_easy_to_misread(shared, name, expected):
    assert pairs(load_dataset(DataSettings(shared(f"faults/{name}")))) == expected


def test_nested_columns_keep_their_values(tmp_path):
    kind = pyarrow.struct({"ground_truth": pyarrow.list_(pyarrow.float32()), "at": pyarrow.timestamp("ms")})
    values = [{"ground_truth": [0.1, None], "at": 2**60}, None, {"ground_truth": None, "at": 0}]
    table = pyarrow.table({"prompt": ["a", "b", "c"], "reward_model": pyarrow.array(values, kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", table):
        assert [row.columns["reward_model"] for row in load_dataset(DataSettings(source)).rows] == [
            values[0],
            None,
            {"ground_truth": None, "at": datetime(1970, 1, 1)},
        ]


def test_labels_keep_every_digit(tmp_path):
    labels = ["18446744073709551617", "0.12345678901234567890123", "0.1"]
    text = "".join(f'{{"prompt": "Q", "label": {label}}}\n' for label in labels)
    assert [row.label for row in load(tmp_path, "a.jsonl", text).rows] == [2**64 + 1, Decimal(labels[1]), 0.1]

    for column in [pyarrow.array([2**53 + 1, None]), pyarrow.array([0.1, None], pyarrow.float32())]:
        pyarrow.parquet.write_table(
            pyarrow.table({"prompt": ["a", "b"], "label": column}), tmp_path / "a.parquet"
        )
        assert load_dataset(DataSettings(tmp_path / "a.parquet")).rows[0].label in (2**53 + 1, 0.1)


def test_doubtful_rows_are_reported():
    labelled = [("a", 1), ("a", "1"), ("b", 1), ("b", 2), ("c", ""), ("d", "1.84467E+19"), ("e", "12,5")]
    notes = load_dataset(DataSettings([{"prompt": p, "label": label} for p, label in labelled])).notes
    expected = [
        "7 rows",
        "2 rows with the prompt of an earlier row",
        '1 prompt with conflicting labels (first: row 3 has "1", row 4 has "2")',
        "1 row with no label (first: row 5)",
        "1 label probably rounded",
        'row 7 has "12,5"',
    ]
    assert all(part in note for part, note in zip(expected, notes, strict=True))


def test_lists_globs_and_folders(tmp_path):
    for name in ["train-1.jsonl", "train-0.jsonl", "test.jsonl"]:
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    (tmp_path / "train-0.csv").write_text("prompt\nthe same rows again\n")

    def prompts(source, **options):
        return [row.prompt for row in load_dataset(DataSettings(source, **options)).rows]

    assert prompts(tmp_path) == prompts(f"{tmp_path}/train*.jsonl") == ["train-0.jsonl", "train-1.jsonl"]
    assert prompts(tmp_path, split="test") == ["test.jsonl"]
    assert prompts([f"{tmp_path}/train-1.jsonl", f"{tmp_path}/te*.jsonl"]) == ["train-1.jsonl", "test.jsonl"]
    assert 'test.jsonl", which seems held out' in load_dataset(DataSettings(f"{tmp_path}/*.jsonl")).notes[1]
    assert prompts(["12/4", "Parse a.json"]) == ["12/4", "Parse a.json"]
    assert prompts(pyarrow.table({"prompt": ["a"]})) == prompts({"train": ["a"], "test": ["b"]}) == ["a"]
    with pytest.raises(InputError, match=r"typo\.jsonl: no such file"):
        prompts(["typo.jsonl"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"q": 1, "a": 2}',
            'line 1: no "prompt" column (found "q", "a"); set data.prompt_column',
        ),
        ("a.jsonl", '{"prompt": "a"}\n\n{"q": "b"}', 'line 3: no "prompt" column'),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b",}', "line 2: not valid JSON; remove the trailing comma"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON; the file ends"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "too alike"),
        ("a.jsonl", '{"prompt": null}', "the prompt is empty"),
        ("a.jsonl", '{"prompt": 7}', "a prompt is text"),
        ("a.jsonl", '{"prompt": [1, -100]}', "token id -100"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}', "message 1"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("a.json", "[" * 65 + "]" * 65, "more than 64 levels"),
        ("a.json", "[" * 10**6, "more than 64 levels"),
        ("a.json", json.dumps(["x" * (2**24 + 1)]), "the limit is 16,777,216"),
        ("a.csv", "prompt,label\nAdd 1, 2,3\n", "line 2: the header has 2 cells and this line has 3"),
        ("a.csv", 'prompt,label\na,1\n"b,2\nc,3\n', "line 3: unexpected end of data"),
        ("a.csv", "prompt,label,label\na,1,2\n", 'two columns are called "label"'),
        ("a.csv", "Title\nq;a\n1;2\n", 'found "q", "a"'),
        ("a.csv", "prompt\nCafé\n".encode("cp1252"), "line 2: byte 0xE9 is not UTF-8"),
        ("a.csv", "prompt,label\n", "has no rows"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.tsv", 'prompt\tlabel\n"Open\t5\nnext\t6\n12"\t7\n', "line 2: a double quote joins 3 lines"),
        ("a.csv", "prompt\n" + "x" * (2**24 + 1), "line 2: a cell is too long"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-20], "is a damaged archive"),
        ("a.json", json.dumps({"test": ROWS, "dev": ROWS}), "set data.split"),
        ("a.xlsx", "PK", "save it as"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, name, content)
    assert name in str(refusal.value) and message in str(refusal.value)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(name=st.sampled_from(list(FILES)), data=st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, data):
    content = FILES[name].encode()
    start = data.draw(st.integers(0, len(content)))
    junk = data.draw(st.binary(max_size=3) | st.text('[]{}",;:\n0', max_size=3).map(str.encode))
    damaged = content[:start] + junk + content[start + data.draw(st.integers(0, 40)) :]
    try:
        assert all(row.prompt for row in load(tmp_path_factory.getbasetemp(), name, damaged).rows)
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "count", "label", "note"),
    [
        ("dapo-math-17k.parquet", 17917, "34", "7 prompts with conflicting labels"),
        ("aime-2024.parquet", 960, "540", "930 rows with the prompt of an earlier row"),
        ("aime-2024.jsonl", 30, "540", 'labels from "label"'),
        ("gsm8k-train.jsonl", 7473, "72", 'after "####"'),
    ],
)
def test_published_datasets(shared, name, count, label, note):
    dataset = load_dataset(DataSettings(shared(f"data/{name}")))
    assert (len(dataset.rows), dataset.rows[0].label) == (count, label)
    assert note in dataset.notes[-1]
