"""`halfbyte sft` and `halfbyte distill`."""

import csv
import json
import os
import shlex
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import (
    PROMPTS,
    make_model,
    read_rows,
    supervise,
    train,
    untimed,
    weights,
    with_template,
    write_byte_fallback_tokenizer,
    write_rows,
)

import halfbyte as hb
from halfbyte._data import DataSettings, load_dataset
from halfbyte._data.demonstrations import tokenize_demonstrations
from halfbyte._report.page import render_page
from halfbyte._report.runs import find_settings
from halfbyte._text import Tokenizer
from halfbyte._text.turns import demonstrations

PAIRS = [{"prompt": f"Say {n}:", "completion": f"It is {n}.\n#### {n}"} for n in range(10)]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "adder",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]
CALL = {"type": "function", "id": "123456789", "function": {"name": "adder", "arguments": {"a": 41}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def family(tiny_model, folder, name, end):
    template = (files(pytest.importorskip("trl")) / "chat_templates" / f"{name}.jinja").read_text()
    return Tokenizer(with_template(tiny_model, folder, template, end))


def taught(tokenizer, messages, **arguments):
    """The text of each turn in the loss, with the text that it follows; and the number of sequences."""
    sequences = demonstrations(tokenizer, messages, "", arguments)
    texts = [
        [tokenizer.decode(part, skip_special=False) for part in (tokens[:first], tokens[first:end])]
        for tokens, ranges in sequences
        for first, end in ranges
    ]
    return texts, len(sequences)


@pytest.mark.parametrize(
    ("name", "end", "sequences"),
    [
        ("smollm2", "<|im_end|>", 1),
        ("llama3_1", "<|eot_id|>", 1),
        ("llama3_1_v2", "<|eot_id|>", 1),  # It always opens another turn.
        ("gemma3", "<end_of_turn>", 1),
        ("phi3", "<|end|>", 1),
        ("mistral", "</s>", 1),
        ("qwen3", "<|im_end|>", 2),
        ("qwen3_5_think", "<|im_end|>", 2),
        ("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>", 2),
    ],
)
def test_each_turn_is_taught_after_the_prompt_that_the_model_would_get(
    tiny_model, tmp_path, name, end, sequences
):
    tokenizer = family(tiny_model, tmp_path, name, end)
    replies = ["<think>\nHmm.\n</think>\n\nFirst.", "<think>\nWell.\n</think>\n\nSecond."]
    messages = [
        {"role": "system", "content": "Be brief."},
        *chat("One?", replies[0], "Two?", replies[1], "Bye"),
    ]
    turns, count = taught(tokenizer, messages)
    assert count == sequences
    for (before, text), place, reply in zip(turns, (2, 4), replies, strict=True):
        assert before == tokenizer.decode(tokenizer.encode_prompt(messages[:place]), skip_special=False)
        assert (before + text).endswith(reply + end) and len(text) <= len(f" {reply}{end}")


@pytest.mark.parametrize(
    ("name", "end"), [("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>")]
)
def test_calls_are_in_the_loss_and_tools_results_are_not(tiny_model, tmp_path, name, end):
    result = {"role": "tool", "name": "adder", "content": "RESULT"}
    messages = [
        *chat("Add."),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        result,
        chat("", "Done.")[1],
    ]
    (before, call), (later, answer) = taught(family(tiny_model, tmp_path, name, end), messages, tools=TOOLS)[
        0
    ]
    assert "Adds." in before and "adder" in call and "41" in call and call.endswith(end)
    assert "RESULT" in later and "RESULT" not in call + answer and answer.endswith(f"Done.{end}")


def test_a_turn_without_reasoning_is_not_taught_as_reasoning(tiny_model, tmp_path):
    ((before, text),), _ = taught(
        family(tiny_model, tmp_path, "nemotron_3_nano", "<|im_end|>"), chat("Q", "A")
    )
    assert before.endswith("<think></think>") and text == "A<|im_end|>"


def test_a_template_may_move_the_system_prompt_to_the_latest_question(tiny_model, tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
        "{{ m.content }}]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    tokenizer = Tokenizer(with_template(tiny_model, tmp_path, template, "</s>"))
    turns = taught(tokenizer, [{"role": "system", "content": "S"}, *chat("1", "one", "2", "two")])
    assert turns == ([["[S1]", " one</s>"], ["[1] one</s>[S2]", " two</s>"]], 2)


@pytest.mark.parametrize(
    "template", ["", "{% for m in messages %}{{ m.content }}{{ eos_token }}.{% endfor %}"]
)
def test_a_reply_may_quote_the_end_token_or_end_with_it(tiny_model, tmp_path, template):
    tokenizer = Tokenizer(with_template(tiny_model, tmp_path, template, "</s>"))
    tokenizer = tokenizer if template else tokenizer.without_chat_template()
    for reply, expected in (("Type </s> here", "Type </s> here</s>"), ("Done</s>", "Done</s>")):
        assert taught(tokenizer, chat("Q", reply))[0][0][1] == expected


def test_a_template_that_cannot_show_a_call_is_refused(tiny_model, tmp_path):
    messages = [*chat("Add."), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    with pytest.raises(hb.InputError, match="leaves out the assistant's tool calls"):
        taught(family(tiny_model, tmp_path, "smollm2", "<|im_end|>"), messages)
    messages[-1]["tool_calls"] *= 2
    with pytest.raises(hb.InputError, match="leaves out the assistant's tool calls"):
        taught(family(tiny_model, tmp_path, "gptoss", "<|return|>"), messages)


@pytest.mark.parametrize(("name", "end"), [("qwen3_8", "<|im_end|>"), ("gptoss", "<|return|>")])
def test_reasoning_in_the_text_is_taught_as_reasoning(tiny_model, tmp_path, name, end):
    tokenizer, apart = family(tiny_model, tmp_path, name, end), chat("Q", "A")
    apart[1]["reasoning_content"] = "Hm."
    assert taught(tokenizer, chat("Q", "<think>\nHm.\n</think>\n\nA")) == taught(tokenizer, apart)


def test_begun_turns_labels_and_sharegpts_calls_are_read_as_in_train(tiny_model, tmp_path):
    tokenizer = family(tiny_model, tmp_path, "qwen2_5", "<|im_end|>")

    def text_of(row, **settings):
        settings = DataSettings(source=[row], **settings)
        data = tokenize_demonstrations(
            load_dataset(settings, with_completions=True), tokenizer, settings, 999, 999
        )
        ((tokens, ((first, end),)),) = data.of_row(0)
        return "|".join(tokenizer.decode(part) for part in (tokens[:first], tokens[first:end]))

    assert text_of({"prompt": chat("Q", "It is"), "completion": " 4"}).endswith("assistant\nIt is| 4")
    relabelled = text_of({"messages": chat("Q", "Wrong"), "better": "4"}, label_column="better")
    assert relabelled == text_of({"prompt": "Q", "completion": "4"})
    turns = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ]
    calling = [*chat("Q"), {"role": "assistant", "tool_calls": [CALL]}]
    assert text_of({"conversations": turns}) == text_of({"messages": calling})


def test_a_token_that_would_straddle_the_prompts_end_does_not(tmp_path):
    write_byte_fallback_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("b a")[-1] == 2
    assert demonstrations(tokenizer, chat("b ", "a"), "", {}) == [([*tokenizer.encode("b "), 1], [(2, 3)])]


def test_every_format_and_shape_gives_the_same_run(tiny_model, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [("Instruction", "Output"), *(row.values() for row in PAIRS)]
        )
    chats = [{"prompt": "unused", "messages": chat(*row.values())} for row in PAIRS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    tokenizer = Tokenizer(tiny_model)
    sources = [
        write_rows(tmp_path / "a.jsonl", PAIRS),
        tmp_path / "a.csv",
        tmp_path / "a.parquet",
        [{"question": row["prompt"], "answer": row["completion"]} for row in PAIRS],
        [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in chats],
        [
            {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": c}]}
            for p, c in map(dict.values, PAIRS)
        ],
        [
            {"prompt": tokenizer.encode(p), "completion": [*tokenizer.encode(c), 256]}
            for p, c in map(dict.values, PAIRS)
        ],
    ]
    runs = [
        untimed(supervise("sft", tiny_model, tmp_path / str(n), data=data, prompts=4))
        for n, data in enumerate(sources)
    ]
    assert all(run == runs[0] for run in runs)
    assert len(runs[0]) == 3 and runs[0][-1]["epoch"] == 1
    assert sum(row["tokens"] for row in runs[0]) == sum(len(row["completion"]) + 1 for row in PAIRS)


def test_packed_rows_have_the_losses_that_they_have_alone(tiny_model, tmp_path, device):
    rows = supervise("sft", tiny_model, tmp_path, data=PAIRS, device=device, set={"eval.source": PAIRS})
    learner = hb.Learner.load(tiny_model, device=device)
    alone = [-learner.score([row["prompt"]], [row["completion"]])[0].astype(float) for row in PAIRS]
    assert [row["loss"] for row in read_rows(tmp_path / "eval" / "step-000000.jsonl")] == pytest.approx(
        [each.mean() for each in alone], rel=1e-12
    )
    assert rows[0]["loss"] == pytest.approx(np.concatenate(alone).mean(), rel=1e-12)


def test_rows_that_are_left_out_are_counted(tiny_model, tmp_path, caplog):
    long, bare = {"prompt": "Go on", "completion": "on " * 30}, {"prompt": "No reply", "completion": " "}
    rows = supervise("sft", tiny_model, tmp_path, data=[*PAIRS[:2], long, long, bare], max_tokens=40)
    assert rows[0]["tokens"] == 32
    assert "2 rows too long, and left out: over 40 tokens, by --max-tokens (longest: " in caplog.text
    assert "1 row with no completion" in caplog.text
    assert json.loads((tmp_path / "summary.json").read_text())["rows_too_long"] == 2


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("sft", {"data": ["only a prompt"]}, 'no row is left.*"completion" column'),
        ("sft", {"data": [{"prompt": [1], "completion": [999]}]}, "row 1 has the token id 999"),
        ("sft", {"data": [{"prompt": "text", "completion": [1]}]}, "row 1: give both"),
        ("sft", {"data": [{"prompt": "text", "completion": {"a": 1}}]}, "row 1: its completion"),
        ("sft", {"set": {"reward.function": "exact"}}, "no use for reward.function"),
        ("sft", {"set": {"algorithm.kl_beta": 0.1}}, "no use for algorithm.kl_beta"),
        ("sft", {"set": {"algorithm.updates_per_batch": 2}}, "no use for algorithm.updates_per_batch"),
        ("distill", {"set": {"algorithm.replay_weights": True}}, "no use for algorithm.replay_weights"),
        ("distill", {}, "no teacher was given"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny_model, tmp_path, method, flags, message):
    with pytest.raises(hb.InputError, match=message):
        supervise(method, tiny_model, tmp_path / "run", **{"data": PAIRS, **flags})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["sft", "distill"])
def test_a_run_learns_resumes_and_is_reported(tiny_model, tmp_path, device, method, request):
    settings = {"eval.source": [{"prompt": "Say 77:", "completion": "It is 77."}]}
    flags = {"data": PAIRS, "prompts": 4, "lr": 2e-3, "device": device, "set": settings}
    if method == "distill":  # A deeper teacher, whose head has more padding.
        teacher = make_model(
            tmp_path / "teacher", num_hidden_layers=5, vocab_size=264, initializer_range=0.02
        )
        flags |= {"teacher": teacher, "max_tokens": 12, "group": 2}
    whole = supervise(method, tiny_model, tmp_path / "whole", steps=14, **flags)
    supervise(method, tiny_model, tmp_path / "cut", steps=4, **flags)
    with pytest.raises(hb.InputError, match=f"use `halfbyte {method}`"):
        train(tiny_model, tmp_path / "cut", resume=True)
    assert untimed(
        supervise(method, tiny_model, tmp_path / "cut", steps=14, resume=True, **flags)
    ) == untimed(whole)
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")

    summary = json.loads((tmp_path / "whole" / "summary.json").read_text())
    assert summary["eval_after"] < 0.7 * summary["eval_before"]
    assert summary["logprob_diff_max"] == (0 if method == "distill" else None)
    documented = (request.config.rootpath / "docs" / "metrics.md").read_text()
    names = [*whole[0], *summary, *read_rows(tmp_path / "whole" / "eval.jsonl")[0]]
    assert [name for name in names if f"`{name}`" not in documented and name != "format_version"] == []
    page = render_page(find_settings([tmp_path / "whole"]))
    assert "Held-out loss" in page and "Held-out reward" not in page


def test_a_student_comes_closer_to_its_own_unquantized_weights(tiny_model, tmp_path):
    flags = {"teacher": tiny_model, "data": PROMPTS, "prompts": 24, "max_tokens": 16, "lr": 2e-4}
    assert (
        supervise("distill", tiny_model, tmp_path / "same", recipe="bf16", steps=1, **flags)[0]["loss"] == 0
    )
    held_out = {
        "eval.source": [f"Question {n}:" for n in range(30, 94)],
        "recipe.activation_scope": "none",
        "optimizer.decay": "linear",
    }
    supervise("distill", tiny_model, tmp_path / "own", steps=30, set=held_out, **flags)
    before, after = (row["loss"] for row in read_rows(tmp_path / "own" / "eval.jsonl"))
    assert 0 < after < before


def test_a_teacher_with_another_tokenizer_is_refused_by_name(tiny_model, tmp_path):
    teacher = with_template(tiny_model, tmp_path / "stranger", "")
    write_byte_fallback_tokenizer(teacher)
    with pytest.raises(
        hb.InputError, match=r"stranger, has another tokenizer than the student, .*token 0, '!'"
    ):
        supervise("distill", tiny_model, tmp_path / "run", teacher=teacher, data=PROMPTS)


def test_the_example_of_sft_and_then_rl(tiny_model, tmp_path, request):
    command = tmp_path / "halfbyte"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m halfbyte "$@"\n')
    command.chmod(0o755)
    rows = [{"question": f"Say {n}:", "answer": f"#### {n % 2}"} for n in range(12)]
    data = [
        write_rows(tmp_path / name, part) for name, part in (("a.jsonl", rows[:8]), ("b.jsonl", rows[8:]))
    ]
    flags = ["--steps=25", "--prompts=4", "--max-tokens=20", "--lr=3e-3", "--device=cpu"]
    script = request.config.rootpath / "examples" / "sft_then_rl.sh"
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [script, tiny_model, *data, tmp_path, *flags], env=os.environ | path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Held-out loss" in done.stdout and "Held-out reward" in done.stdout
    assert read_rows(tmp_path / "rl" / "metrics.jsonl")[0]["reward"] > 0.1
