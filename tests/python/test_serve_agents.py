"""What agents, judges and other trainers ask of `halfbyte serve`."""

import json
import math

import pytest
from scripted import TOOL_TEMPLATE, scripted_model
from servers import KEY, LEGACY_ROUTE, openai, serving
from support import END, make_model, train

import halfbyte as hb

pytestmark = LEGACY_ROUTE

TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with serving(scripted_model(tmp_path_factory.mktemp("scripted")), "--device=cpu") as server:
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("served"))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--device=cpu") as server:
        yield server


@pytest.fixture(scope="module")
def policy(model):
    return hb.Policy.load(model, device="cpu")


def chat(server, messages, stream=False, **options):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    options = {"model": "tiny", "messages": messages, "temperature": 0, "tools": TOOLS, **options}
    if not stream:
        return server.client.chat.completions.create(**options).choices[0]
    with server.client.chat.completions.stream(**options) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(scripted, stream):
    choice = chat(scripted, "T", stream, tool_choice="auto")
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason, len({call.id for call in calls})) == (
        "Two.",
        "tool_calls",
        2,
    )
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("add", {"a": 1, "b": 2})
    ] * 2
    assert not chat(scripted, "A", stream).message.content
    assert len(chat(scripted, "T", stream, parallel_tool_calls=False).message.tool_calls) == 1

    replies = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in calls]
    last = chat(scripted, [{"role": "user", "content": "T"}, choice.message.to_dict(), *replies], stream)
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("3", None, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_taken_as_a_call_stays_text(scripted, stream):
    assert chat(scripted, "M", stream).message.content == '<tool_call>{"name": }</tool_call>'
    assert chat(scripted, "U", stream, tool_choice="none").message.content.startswith("<tool_call>")


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tools": [{"type": "function"}]}], ids=str)
def test_bad_tools_are_refused_by_name(scripted, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))):
        chat(scripted, "A", **options)


def test_stop_tokens_and_special_tokens_in_stops(scripted):
    whole = scripted.complete(
        "S", temperature=0, stop_token_ids=[], min_tokens=0, tool_choice="auto"
    ).choices[0]
    cut = scripted.complete("S", temperature=0, stop_token_ids=[whole.token_ids[1]]).choices[0]
    assert (cut.text, cut.token_ids, cut.finish_reason) == ("one ", whole.token_ids[:2], "stop")
    cut = scripted.complete("S", temperature=0, ignore_eos=True, stop="<|endoftext|>").choices[0]
    assert (cut.text, cut.token_ids, cut.finish_reason) == (whole.text, whole.token_ids, "stop")
    assert whole.token_ids[-1] == END


@pytest.mark.parametrize("count", [0, 1])
def test_the_drawn_token_is_among_the_top_logprobs(server, count):
    logprobs = server.complete(logprobs=count, seed=0, ignore_eos=True).choices[0].logprobs
    rows = zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    assert all(top[token] == log_prob for token, log_prob, top in rows)
    assert max(map(len, logprobs.top_logprobs)) == count + 1


def test_a_prompts_logprobs_are_the_samplers(server):
    drawn = server.complete([5], logprobs=3, seed=1, temperature=0.7, ignore_eos=True).choices[0]
    options = {"echo": True, "max_tokens": 0, "logprobs": 3, "temperature": 0.7, "n": 2}
    for echoed in server.complete([5, *drawn.token_ids], **options).choices:
        assert echoed.logprobs.token_logprobs == [None, *drawn.logprobs.token_logprobs]
        assert echoed.logprobs.top_logprobs == [None, *drawn.logprobs.top_logprobs]
    assert server.complete("Hello", echo=True, max_tokens=0).choices[0].text == "Hello"

    reply = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=1,
        extra_body={"prompt_logprobs": 128, "return_token_ids": True},
    )
    for token, position in zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True):
        ranked = sorted(position.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in ranked[:128]] == [*range(1, 129)]
        assert (position[str(token)]["rank"] > 128) == (len(position) == 129)


def test_trls_vllm_client(server, policy, monkeypatch):
    module = pytest.importorskip("trl.generation.vllm_client")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(module, "is_vllm_available", lambda: True)  # Only its weight sync needs vLLM.
    monkeypatch.setattr("requests.sessions.default_headers", lambda: {"Authorization": f"Bearer {KEY}"})
    client = module.VLLMClient(server.url)

    texts = client.generate([[1, 2], [3]], n=2, max_tokens=4, logprobs=0)
    chats = client.chat([[{"role": "user", "content": "Hi"}]], n=2, max_tokens=4, logprobs=0, tools=TOOLS)
    assert texts["prompt_ids"] == [[1, 2], [3]] and policy._files.decode(chats["prompt_ids"][0]).startswith(
        "add "
    )
    for result in (texts, chats):
        prompts = [prompt for prompt in result["prompt_ids"] for _ in range(2)]
        scores = policy.score(prompts, result["completion_ids"])
        assert result["logprobs"] == [score[:, None].tolist() for score in scores]

    scored = client.get_sequence_logprobs([[1, 2, 3, 4]], [2], top_logprobs=100)
    assert scored["actual_logprobs"] == [policy.score([[1, 2]], [[3, 4]])[0][:, None].tolist()]
    assert all(len(top) == 100 and math.isfinite(top[-1]) for top in scored["logprobs"][0])


def test_the_example_judge(scripted, tiny_model, tmp_path, monkeypatch, request):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    before = scripted.metrics()["prompt_tokens_total"]
    judge = f"{request.config.rootpath}/examples/judge.py:judge"
    (row,) = train(
        tiny_model, tmp_path, reward=judge, steps=1, set={"reward.args.base_url": f"{scripted.url}/v1"}
    )
    assert row["rewards_failed"] == 0 and row["reward/judge"] > 0.99 and row["reward/judge_confidence"] > 0.9
    assert scripted.metrics()["prompt_tokens_total"] > before + 8 * 100
