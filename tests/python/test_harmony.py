"""gpt-oss's replies: rewards see the final channel, and calls go to tools."""

import json
import shutil
from importlib.resources import files

import pytest

from halfbyte._serve.calls import HarmonyFinder
from halfbyte._text import Tokenizer, harmony
from halfbyte._text.answers import final_answer
from halfbyte._text.replies import ReplyReader
from halfbyte._text.tool_calls import ToolCall

THOUGHT = "<|channel|>analysis<|message|>Maybe \\boxed{1}.<|end|><|start|>assistant"
ANSWER = THOUGHT + "<|channel|>final<|message|>It is \\boxed{2}.<|return|>"
CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>'
PREAMBLE = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant"
ADD = ToolCall("add", {"a": 1})
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]


@pytest.fixture(scope="module")
def tokenizer(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("harmony"), dirs_exist_ok=True)
    template = files(pytest.importorskip("trl")) / "chat_templates" / "gptoss.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text())
    config = {"additional_special_tokens": harmony.MARKS, "eos_token": "<|return|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("reply", "seen", "answer"),
    [
        (ANSWER, "It is \\boxed{2}.", "2"),
        (PREAMBLE + ANSWER, "It is \\boxed{2}.", "2"),
        (THOUGHT, "", None),
        ("<|channel|>analysis<|message|>Cut at \\boxed{1}", "", None),
        (THOUGHT + "<|channel|>fin", "", None),
        (THOUGHT + CALL, "", None),
        (" is \\boxed{3}<|return|>", " is \\boxed{3}", "3"),
    ],
)
def test_a_reward_sees_the_final_channel(tokenizer, reply, seen, answer):
    response = ReplyReader(tokenizer).response(tokenizer.encode(reply), "")
    assert (response, final_answer(response)) == (seen, answer)


def test_a_call_is_read_and_answered_as_the_template_writes_it(tokenizer):
    reader, arguments = ReplyReader(tokenizer), {"tools": TOOLS}
    reader.check_calls()
    asked, result = [{"role": "user", "content": "Go."}], [{"role": "tool", "name": "add", "content": "3"}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": ADD.arguments}}]
    chat = [*asked, {"role": "assistant", "content": "Hm.", "tool_calls": calls}, *result]
    prompt, whole = (tokenizer.encode_prompt(c, template_args=arguments) for c in (asked, chat))
    (end,) = tokenizer.encode(harmony.CALL_END)
    after = tokenizer.encode_turn(result, last_token=end, template_args=arguments)
    assert whole[: len(prompt)] == prompt and whole[-len(after) - 1 :] == [end, *after]
    assert reader.parse(whole[len(prompt) : -len(after)], "", TOOLS) == ("Hm.", "", [ADD])


def test_a_call_ends_a_turn_though_no_config_says_so(tokenizer):
    assert tokenizer.eos_token_ids == tuple(tokenizer.encode("<|return|><|call|>"))


def test_a_finished_reply_is_not_closed_again(tokenizer):
    def after(last):
        turn = tokenizer.encode_turn(
            [{"role": "user", "content": "Go."}], last_token=tokenizer.encode(last)[0]
        )
        return tokenizer.decode(turn, skip_special=False)

    assert after("<|return|>").startswith("<|start|>user")
    assert after("a") == "<|end|>" + after("<|return|>")


def test_reasoning_that_a_client_sends_back_is_shown_before_its_call(tokenizer):
    calls = [{"type": "function", "function": {"name": "add", "arguments": "{}"}}]
    chat = [
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Yes?", "tool_calls": []},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "3"},
    ]
    assert "analysis<|message|>Hm.<|end|>" in tokenizer.render_chat(chat, {"tools": TOOLS})


@pytest.mark.parametrize("body", ["{", "[1]"])
def test_a_malformed_call_is_a_call_with_an_error(body):
    (call,) = harmony.read_reply(CALL.replace('{"a": 1}', body)).calls
    assert call.name == "add" and call.error.startswith("Malformed")


@pytest.mark.parametrize(
    ("reply", "content", "names"),
    [
        (ANSWER, "It is \\boxed{2}.", []),
        (THOUGHT + PREAMBLE + CALL, "Adding.", ["add"]),
        (" to=functions.add<|channel|>commentary json<|message|>{}<|call|>", "", ["add"]),
    ],
)
def test_a_server_streams_the_content_and_the_reasoning_apart(tokenizer, reply, content, names):
    reader, finder, tokens = ReplyReader(tokenizer), HarmonyFinder(None), tokenizer.encode(reply)
    taken = [
        (*finder.take(reader.decode([token]), place == len(tokens)), finder.take_reasoning())
        for place, token in enumerate(tokens, 1)
    ]
    assert "".join(text for text, _, _ in taken) == content
    assert "".join(thought for _, _, thought in taken) == ("Maybe \\boxed{1}." if THOUGHT in reply else "")
    assert [call["function"]["name"] for call in taken[-1][1]] == names
