"""SFT teaches what the data's author meant, and the model that it saves stops where it was taught to."""

import csv
import json
from datetime import date
from decimal import Decimal
from unittest import mock

import pytest
from stored_runs import SHAPE
from support import END, make_model, supervise, train, with_template

import halfbyte as hb
from halfbyte._config import load_config
from halfbyte._data import DataSettings, load_dataset
from halfbyte._data.demonstrations import tokenize_demonstrations
from halfbyte._export import export
from halfbyte._text import Tokenizer, turns

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<|im_end|>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
QUESTION = {"role": "user", "content": "Q"}
CALLS = [{"function": {"name": "f", "arguments": {"a": None}}}]


def reply(text="A", **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Like Qwen2.5's base models, it has a template whose end of a turn is not its end token."""
    folder = tmp_path_factory.mktemp("base")
    with_template(make_model(folder / "plain", **SHAPE | {"vocab_size": 264}), folder / "chat", TEMPLATE)
    tokens = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|im_end|>"]}
    (folder / "chat" / "tokenizer_config.json").write_text(json.dumps(tokens))
    return folder / "chat"


def taught(model, source):
    tokenizer, settings = Tokenizer(model), DataSettings(source)
    dataset = load_dataset(settings, with_completions=True)
    data = tokenize_demonstrations(dataset, tokenizer, settings, 200, 200)
    sequences = [each for row in data.sequences for each in row]
    return [tokenizer.decode(tokens[first:end]) for tokens, ranges in sequences for first, end in ranges]


@pytest.mark.parametrize("lora", [None, 2])
def test_what_is_saved_stops_at_the_token_that_was_taught(base, tmp_path, lora):
    run = tmp_path / "run"
    flags = {"data": [{"prompt": "Q", "completion": "A"}], "lora": lora, "recipe": "bf16"}
    supervise("sft", base, run, steps=1, **flags)
    supervise("sft", base, run, steps=2, resume=True, **flags)
    config = load_config(None, {"model": run / "model", "device": "cpu"})
    export(config, "hf", tmp_path / "export", limit=0, shard_bytes=2**30)
    for saved in (run / "model", run / "checkpoints" / "step-000002", tmp_path / "export"):
        assert json.loads((saved / "generation_config.json").read_text())["eos_token_id"] == [END, END + 1]
        assert Tokenizer(saved).eos_token_ids == (END, END + 1)


@pytest.mark.parametrize("off", [{"weight": "0"}, {"step_loss_mask": 0}, {"loss": False}, {"train": False}])
def test_a_turn_that_is_switched_off_is_not_taught(base, off):
    messages = [QUESTION, reply("Wrong", **off), QUESTION, reply(weight="1")]
    assert taught(base, [{"messages": messages}]) == ["A"]


def test_a_turn_is_taught_whole_or_not_at_all(base):
    with pytest.raises(hb.InputError, match=r'row 1: a turn has the "weight" 0\.5; it must be 0 or 1'):
        taught(base, [{"messages": [QUESTION, reply(weight=0.5)]}])


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ({"reasoning_content": "Hm.", "reasoning": "Hm."}, None),
        ({"thinking": "Hm."}, "thinking"),
        ({"tool_calls": CALLS}, "content"),
        ({"function_call": CALLS[0]["function"]}, "function_call"),
    ],
)
def test_no_part_of_a_reply_goes_untaught_and_unsaid(base, caplog, fields, lost):
    taught(base, [{"messages": [QUESTION, reply(**fields)]}])
    assert f'the "{lost}" of a reply is not taught' in caplog.text if lost else not caplog.text


@pytest.mark.parametrize(
    ("completion", "text"),
    [
        ('[{"from": "Paris", "to": "Rome"}]', None),
        ('[{"role": "CEO", "name": "Ann"}]', None),
        (json.dumps([reply()]), "A"),
        (Decimal("0.12345678901234567891"), "0.12345678901234567891"),
        (date(2020, 1, 2), "2020-01-02"),
        ([reply("", tool_calls=CALLS)], '{"name": "f", "arguments": {"a": null}}'),
    ],
)
def test_a_completion_is_taught_as_it_was_written(base, completion, text):
    assert taught(base, [{"prompt": "Q", "completion": completion}]) == [text or completion]


def test_a_completion_in_csv_keeps_its_indentation(base, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), ("def f():", "    return 1")])
    assert taught(base, str(tmp_path / "a.csv")) == ["    return 1"]


def test_sharegpts_assistant_has_several_names(base):
    names = ("human", "chatgpt", "human", "gpt")
    assert taught(base, [{"conversations": [{"from": n, "value": n} for n in names]}]) == ["chatgpt", "gpt"]


def test_a_chat_that_is_too_long_is_not_encoded_turn_by_turn(base):
    rows = [{"messages": [QUESTION, reply()] * count} for count in (1, 500)]
    with mock.patch.object(turns, "encode_reply", wraps=turns.encode_reply) as encode:
        assert taught(base, rows) == ["A"]
    assert encode.call_count == 2


def test_the_rest_of_a_begun_turn_is_bounded_before_it_is_tokenized(base):
    with pytest.raises(hb.InputError, match="row 1 has too many to count"):
        taught(base, [{"prompt": [QUESTION, reply()], "completion": "a" * 70_000}])


def test_a_held_out_prompt_is_known_in_another_shape(base, tmp_path, caplog):
    held_out = {"eval.source": [{"prompt": "Q", "completion": "B"}, {"prompt": "R", "completion": "B"}]}
    supervise("sft", base, tmp_path / "sft", data=[{"messages": [QUESTION, reply()]}], set=held_out)
    train(base, tmp_path / "rl", data=[{"prompt": [QUESTION]}], steps=1, set=held_out)
    assert caplog.text.count("1 of the 2 held-out prompts are in the training data too") == 2
