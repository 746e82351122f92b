import asyncio
import enum
import json
import shutil
import signal
import sqlite3
import threading
from importlib.resources import files
from typing import Literal

import pytest
from scripted import TOOL_TEMPLATE, scripted_model
from support import halfbyte, read_rows, train, write_rows

import halfbyte as hb
from halfbyte._text import Tokenizer
from halfbyte._text.replies import ReplyReader
from halfbyte._text.tool_calls import SYNTAXES, ToolCall
from halfbyte._tools.schemas import tool_schema

XML, GRANITE, QWEN, MISTRAL, LLAMA = SYNTAXES
ADD, NOTE = ToolCall("add", {"a": 1, "b": 2}), ToolCall("note", {"text": "</tool_call> 7"})
ADD_JSON, NOTE_JSON = (json.dumps({"name": c.name, "arguments": c.arguments}) for c in (ADD, NOTE))


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first,
            which is needed.
        b (int): The second.

    Returns:
        Their sum.
    """
    return a + b


def note(text: str):
    return text


SCHEMAS = [tool_schema(add), tool_schema(note)]


def tokenizer_with(tiny_model, folder, template, special=()):
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    config = {
        "additional_special_tokens": list(special),
        "bos_token": "<|endoftext|>",
        "eos_token": "<|endoftext|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def test_schemas_are_those_of_transformers():
    class Unit(enum.Enum):
        METRIC = "metric"

    def weather(
        city: str,
        days: list[int],
        at: tuple[float, float],
        unit: Unit,
        kind: Literal[1, "a"],
        extra: dict[str, bool] | None = None,
        when: int | str = 0,
    ) -> list[str]:
        """Looks up the weather.

        It may be wrong.

        Args:
            city: Where: a name (choices: ["Oslo", "Rome"])
            days: Which days.
            at: A place.
            unit: A unit.
            kind: A kind.
            extra: More.
            when: A time.
        """

    oracle = pytest.importorskip("transformers.utils").get_json_schema
    for function in (add, weather):
        assert json.dumps(tool_schema(function)) == json.dumps(oracle(function))


@pytest.mark.parametrize(
    ("name", "syntax", "special"),
    [
        ("qwen2_5", QWEN, []),
        ("qwen3", QWEN, ["<tool_call>", "</tool_call>"]),
        ("qwen3_coder", XML, []),
        ("qwen3_5_nothink", XML, []),
        ("llama3_1", LLAMA, []),
        ("llama3_2", LLAMA, []),
        ("mistral_medium_3_5", MISTRAL, ["[TOOL_CALLS]", "[ARGS]"]),
    ],
)
def test_a_call_is_read_as_the_familys_own_template_writes_it(tiny_model, tmp_path, name, syntax, special):
    template = (files(pytest.importorskip("trl")) / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = tokenizer_with(tiny_model, tmp_path, template, [*special, "<|im_end|>", "<|eot_id|>"])
    reader, arguments = ReplyReader(tokenizer), {"tools": SCHEMAS}
    assert reader.syntax is syntax

    asked = [{"role": "user", "content": "Go."}]
    for call in (ADD, ToolCall("note", {"text": "7"}), ToolCall("note", {"text": 'two\n"lines"'})):
        calls = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}}]
        answer = [{"role": "tool", "name": call.name, "content": "3"}]
        chat = [*asked, {"role": "assistant", "content": "", "tool_calls": calls}, *answer]
        prompt, whole = (tokenizer.encode_prompt(c, template_args=arguments) for c in (asked, chat))
        after = tokenizer.encode_turn(answer, last_token=0, template_args=arguments)
        assert whole[: len(prompt)] == prompt and whole[-len(after) :] == after
        parsed = reader.parse(whole[len(prompt) : -len(after)], reader.open_reasoning(prompt), SCHEMAS)
        assert (parsed.content, parsed.calls) == ("", [call])


@pytest.mark.parametrize(
    ("syntax", "text", "content"),
    [
        (QWEN, f"So.<tool_call>\n{ADD_JSON}\n</tool_call><tool_call>{NOTE_JSON}", "So."),
        (GRANITE, f"<|tool_call|>[{ADD_JSON}, {NOTE_JSON}]", ""),
        (GRANITE, f"So.<tool_call>[{ADD_JSON}, {NOTE_JSON}]", "So."),
        (GRANITE, f" [{ADD_JSON}, {NOTE_JSON}]", ""),
        (MISTRAL, f"[TOOL_CALLS] [{ADD_JSON}, {NOTE_JSON}]", ""),
        (
            MISTRAL,
            f"[TOOL_CALLS]add[ARGS]{json.dumps(ADD.arguments)}[TOOL_CALLS]note{json.dumps(NOTE.arguments)}",
            "",
        ),
        (LLAMA, f"<|python_tag|>{ADD_JSON}; {NOTE_JSON}".replace("arguments", "parameters"), ""),
    ],
)
def test_several_calls_in_a_turn(syntax, text, content):
    assert syntax.split(text, SCHEMAS) == (content, [ADD, NOTE])
    assert all(content.startswith(text[: syntax.certain_text(text[:end])]) for end in range(len(text)))


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (QWEN, "<tool_call>{'name': 'add'}</tool_call>"),
        (QWEN, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (QWEN, "<tool_call>" + "[" * 100_000),
        (XML, "<tool_call><function=add><parameter=a>1</function></tool_call>"),
        (GRANITE, "<|tool_call|>[]"),
        (MISTRAL, "[TOOL_CALLS]add[ARGS]{"),
        (LLAMA, '{"name": "add", "parameters": {'),
    ],
    ids=range(7),
)
def test_a_malformed_call_is_a_call_with_an_error(syntax, text):
    content, (call,) = syntax.split(text, SCHEMAS)
    assert content == "" and call.error.startswith("Malformed tool call")


def test_a_template_may_only_mention_its_syntax(tiny_model, tmp_path, caplog):
    """As Granite 3's does, which passes over a message's `tool_calls`."""
    template = "{{ tools | tojson }} Respond with MARK.{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = tokenizer_with(
        tiny_model, tmp_path, template.replace("MARK", "<|tool_call|>"), ["<|tool_call|>"]
    )
    assert ReplyReader(tokenizer).parse(
        tokenizer.encode(f"<|tool_call|>[{ADD_JSON}]"), "", SCHEMAS
    ).calls == [ADD]
    assert not caplog.messages
    with pytest.raises(hb.InputError, match="a syntax that Halfbyte does not read"):
        ReplyReader(tokenizer_with(tiny_model, tmp_path, template)).parse([1], "", SCHEMAS)


def test_json_that_is_an_answer_is_no_call():
    assert LLAMA.split('{"name": "Ada"}', SCHEMAS) == ('{"name": "Ada"}', [])


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_reasoning_is_known_from_the_prompt_and_the_tokens(tiny_model, tmp_path, special):
    tokenizer = tokenizer_with(tiny_model, tmp_path, TOOL_TEMPLATE, special)
    reader = ReplyReader(tokenizer)

    def reward(prompt, reply):
        opened = reader.open_reasoning(tokenizer.encode(prompt))
        return hb.rewards.math(reader.response(tokenizer.encode(reply), opened), 7)

    assert reward("Q<think>\n", r"\boxed{7}") == reward("Q<|endoftext|><think>So", r"\boxed{7}") == 0
    assert reward("Q", r"<think>\boxed{7}") == reward("Q<think>", r"\boxed{7}</think>No idea.") == 0
    assert reward("Q<think>", r"</think>\boxed{7}") == reward("Q<think>\n\n</think>\n", r"\boxed{7}") == 1
    assert reward("Use <think>.<|endoftext|>", r"\boxed{7}") == reward("Use <think> tags.", r"\boxed{7}") == 1
    thought = tokenizer.encode(f"<tool_call>{ADD_JSON}</tool_call></think>No.")
    assert reader.parse(thought, "<think>", SCHEMAS)[1:] == ("No.", [])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted"))


def play(model, out, prompts, **flags):
    """One step of greedy rollouts. Gives its metrics, and the record of each group."""
    data = [{"prompt": [{"role": "user", "content": prompt}], "answer": "3"} for prompt in prompts]
    settings = {"sampling.temperature": 0, "log.samples": 99, "rl.shuffle": False, **flags.pop("set", {})}
    flags = {"data": data, "reward": "exact", "steps": 1, "group": 2, "max_tokens": 300, "lr": 0, **flags}
    row, *_ = train(model, out, prompts=len(data) or 1, recipe="bf16", set=settings, **flags)
    return row, read_rows(out / "samples.jsonl")


def test_calls_and_their_errors_go_back_to_the_model(model, tmp_path, caplog):
    def fail():
        raise ValueError("no luck")

    def chats(completions, completion_ids, log_extra, **kwargs):
        log_extra("chat", map(json.dumps, completions))
        return list(map(len, completion_ids))

    row, groups = play(model, tmp_path, "ATFUM", tools=[add, fail], reward=["exact", chats])
    chats = [json.loads(group["reward/chat"][0]) for group in groups]
    assert [[message["content"] for message in chat if message["role"] == "tool"] for chat in chats] == [
        ["3"],
        ["3", "3"],
        ["{'error': 'no luck'}"],
        ["{'error': 'Tool unknown not found.'}"],
        ["{'error': 'Malformed tool call: Expecting value.'}"],
    ]
    assert chats[0][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert chats[0][-1] == {"role": "assistant", "content": "3"}
    assert (row["turns_mean"], row["tool_calls_mean"], row["tool_errors"], row["reward/exact"]) == (
        2,
        1.2,
        6,
        1,
    )
    assert row["reward/chats"] == pytest.approx(row["length_mean"])
    assert row["tokens_checked"] == row["tokens"] == sum(sum(group["lengths"]) for group in groups)
    assert row["tokens"] < 10 * row["length_mean"] and row["logprob_diff_max"] == 0
    assert caplog.text.count("ValueError: no luck") == 1


def test_async_calls_of_all_rollouts_run_together(model, tmp_path):
    everyone = asyncio.Barrier(4)

    async def add(a: int, b: int):
        await everyone.wait()
        return a + b

    row, _ = play(model, tmp_path, "T", tools=[add], set={"tools.timeout": 30})
    assert (row["tool_calls_mean"], row["tool_errors"]) == (2, 0)


def test_limits_on_turns_replies_and_time(model, tmp_path):
    released = threading.Event()

    def add(a: int, b: int):
        return "\ud800" + "x" * 10**7

    def fail():
        released.wait()

    settings = {"tools.max_reply_tokens": 40, "tools.timeout": 0.3}
    row, (long, late) = play(model, tmp_path / "replies", "AF", tools=[add, fail], set=settings)
    released.set()
    assert "\\ud800" + "x" * 34 + "\n[truncated]" in long["completions"][0]
    assert "no result within 0.3 s" in late["completions"][0] and row["reward"] == 1
    row, _ = play(model, tmp_path / "turns", "A", tools=[add], set={"tools.max_turns": 1})
    assert (row["turns_mean"], row["tool_calls_mean"], row["reward"]) == (1, 0, 0)
    row, _ = play(model, tmp_path / "tokens", "A", tools=[add])
    assert (row["turns_mean"], row["truncated_fraction"], row["reward"]) == (1, 1, 0)


def test_tools_can_run_on_the_main_thread(model, tmp_path):
    def add(a: int, b: int):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return a + b

    row, _ = play(model, tmp_path, "A", tools=[add], set={"tools.threads": 0})
    assert (row["tool_calls_mean"], row["tool_errors"]) == (1, 0)


class Ledger:
    """Its connection can be neither pickled nor used from another thread."""

    made = 0

    def __init__(self):
        Ledger.made += 1
        self.database = sqlite3.connect(":memory:")

    def reset(self, **kwargs):
        self.total = 0
        return "A"

    def add(self, a: int, b: int) -> int:
        (self.total,) = self.database.execute("select ? + ?", (a, b)).fetchone()
        return self.total

    async def get_reward(self):
        return self.total


def test_an_environment_factory_as_in_trl(model, tmp_path):
    def totals(environments, prompts, **kwargs):
        assert prompts[0] == [{"role": "user", "content": "A"}]
        return [e.database.execute("select ? * 10", (e.total,)).fetchone()[0] for e in environments]

    Ledger.made = 0
    row, _ = play(
        model,
        tmp_path,
        "",
        data=None,
        environment_factory=Ledger,
        reward=[totals, lambda response: 100],
        steps=3,
    )
    assert (row["reward/Ledger"], row["reward/totals"], row["reward"], Ledger.made) == (3, 30, 133, 2)


def test_each_row_chooses_among_several_environments(model, tmp_path):
    class Empty:
        def other(self): ...

        def reset(self, level):
            self.level = level
            return "A"

        def get_reward(self):
            return self.level

    data = [{"environment": "ledger", "level": 1}, {"Environment": "Empty ", "level": 7}]
    factories = {"ledger": Ledger, "empty": Empty}
    row, groups = play(model, tmp_path / "run", "AA", data=data, environment_factory=factories, reward=None)
    assert (row["reward/Ledger"], row["reward/Empty"], row["reward"]) == (3, 7, 5)
    assert [group["tool_errors"] for group in groups] == [[0, 0], [1, 1]]
    with pytest.raises(hb.InputError, match=r"row 1 has the \"environment\" None"):
        play(model, tmp_path / "other", "A", environment_factory=factories)


def test_from_the_command_line(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def add(a: int, b: int): return a + b\n"
        "class Shop:\n"
        "    def reset(self, **row): pass\n"
        "    def fail(self): return 'fine'\n"
        "    def get_reward(self): return 0.5\n"
    )
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": prompt, "answer": "3"} for prompt in "AF"])
    flags = ["--tools=mine.py:add", "--environment-factory=mine.py:Shop", "--reward=exact", "--temperature=0"]
    done = halfbyte(
        "eval",
        "--model",
        model,
        "--data",
        data,
        "--recipe=bf16",
        "--device=cpu",
        *flags,
        "--json",
        cwd=tmp_path,
    )
    result = json.loads(done.stdout)
    assert (result["reward"], result["tool_calls_mean"], result["tool_errors"], result["pass_reward"]) == (
        1.5,
        1,
        0,
        "exact",
    )


class Silent(Ledger):
    def reset(self, **kwargs):
        return None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tools": [add, add]}, "two tools are called add"),
        ({"tools": [tokenizer_with, "missing.py:f"]}, "no such tool file"),
        ({"tools": [add], "environment": Ledger}, "one or the other"),
        (
            {"environment_factory": Silent, "data": [{"level": "A", "answer": "3"}]},
            "has no prompt, and reset returned none",
        ),
        ({"environment_factory": dict}, "needs a method reset"),
    ],
)
def test_bad_tools_are_refused(model, tmp_path, flags, message):
    with pytest.raises(hb.InputError, match=message):
        play(model, tmp_path, "A", **flags)


def test_a_model_that_is_not_shown_tools_is_refused(tiny_model, tmp_path):
    with pytest.raises(hb.InputError, match="no chat template that shows it tools"):
        play(tiny_model, tmp_path, "A", tools=[add])
