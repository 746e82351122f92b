"""`halfbyte serve`, through OpenAI's own client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
from servers import KEY, LEGACY_ROUTE, openai, serving

import halfbyte as hb

pytestmark = LEGACY_ROUTE

CONTEXT = 2**16
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<{{ speaker or 'assistant' }}>"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": CONTEXT - 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = support.make_model(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model, device):
    flags = ["--max-queue=256", "--max-body-mb=0.2", f"--set=engine.kv_tokens={CONTEXT}"]
    with serving(model, "--device", device, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def policy(model, device):
    """It continues a text as it stands, as the completions route does."""
    return hb.Policy.load(model, device=device, set={"data.use_chat_template": False})


def test_the_model_is_listed(server):
    assert [(card.id, card.max_model_len) for card in server.client.models.list()] == [("tiny", CONTEXT)]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="other"):
        server.client.chat.completions.create(model="other", messages=CHAT)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}]
)
def test_completions_are_those_of_the_policy(server, policy, sampling):
    reply = server.complete(["Hello", "Bye"], n=2, seed=5, max_tokens=200, logprobs=0, **sampling)
    expected = policy.generate(["Hello", "Hello", "Bye", "Bye"], 200, seed=5, **sampling)
    for index, (choice, completion) in enumerate(zip(reply.choices, expected, strict=True)):
        assert (choice.index, choice.token_ids, choice.text) == (index, completion.tokens, completion.text)
        assert choice.logprobs.token_logprobs == completion.logprobs.tolist()
        assert choice.finish_reason == ("length" if completion.truncated else "stop")
    drawn = sum(len(completion.tokens) for completion in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, drawn)
    by_ids = server.complete(reply.choices[2].prompt_token_ids, seed=5, max_tokens=200, **sampling)
    assert by_ids.choices[0].token_ids == expected[2].tokens


def test_requests_without_a_seed_differ(server):
    assert len({tuple(server.complete(ignore_eos=True).choices[0].token_ids) for _ in range(3)}) == 3


def test_a_chat_goes_through_the_template(server, policy):
    extra = {"chat_template_kwargs": {"speaker": "poet"}}
    reply = server.client.chat.completions.create(
        model="tiny", messages=CHAT, seed=1, max_completion_tokens=20, logprobs=True, extra_body=extra
    )
    [expected] = policy.generate(["<system>Be brief.<user>Hi<poet>"], 20, seed=1)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [entry.logprob for entry in choice.logprobs.content] == expected.logprobs.tolist()


def test_top_logprobs_are_the_likeliest_tokens(server, policy):
    reply = server.client.chat.completions.create(
        model="tiny", messages=CHAT[1:], n=3, max_tokens=2, temperature=0.5, logprobs=True, top_logprobs=4,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )  # fmt: skip
    for choice in reply.choices:
        context = choice.prompt_token_ids + choice.token_ids[:1]
        every = np.concatenate(policy.score([context] * 257, [[token] for token in range(257)], 0.5))
        top = [other.logprob for other in choice.logprobs.content[1].top_logprobs]
        assert top == pytest.approx(np.sort(every)[::-1][:4], abs=1e-5)


def test_parts_of_characters_keep_their_own_logprobs_and_bytes(server):
    options = {"model": "tiny", "max_tokens": 40, "seed": 1}
    steps = server.client.completions.create(prompt="a", logprobs=20, **options).choices[0].logprobs
    assert all(len(top) in (20, 21) for top in steps.top_logprobs)  # With the drawn token.
    assert any(token.startswith("bytes:\\x") for token in steps.tokens)
    chat = server.client.chat.completions.create(messages=CHAT, logprobs=True, **options).choices[0]
    spelled = b"".join(bytes(entry.bytes) for entry in chat.logprobs.content)
    assert spelled.removesuffix(b"<|endoftext|>").decode(errors="replace") == chat.message.content


def test_a_stream_adds_up_to_the_whole_reply(server):
    options = {"model": "tiny", "messages": CHAT, "n": 3, "seed": 2, "max_tokens": 300, "logprobs": True}
    whole = server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert chunks[-1].usage == whole.usage
    for index, choice in enumerate(whole.choices):
        own = [c for chunk in chunks for c in chunk.choices if c.index == index]
        assert joined.choices[index].message.content == choice.message.content
        assert [entry for c in own for entry in c.logprobs.content] == choice.logprobs.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_frees_the_sample(server, stream):
    text = server.complete(seed=3, max_tokens=200, ignore_eos=True).choices[0].text
    start = next(n for n in range(20, 200) if text[n : n + 3].isascii() and text.find(text[n : n + 3]) == n)
    reply = server.complete(seed=3, stop=["never this", text[start : start + 3]], stream=stream, **ENDLESS)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text[:start], "stop")
    count = sum(len(choice.token_ids) for choice in choices)
    assert server.complete(seed=3, max_tokens=count, ignore_eos=True).choices[0].text == text[: start + 3]
    server.wait_until(lambda metrics: metrics["samples"] == 0)


def test_200_clients_get_the_answers_that_they_would_get_alone(server, policy):
    def ask(seed):
        reply = server.complete(f"Client {seed}", seed=seed, max_tokens=12, logprobs=0, stream=seed % 2 == 0)
        choices = [chunk.choices[0] for chunk in reply] if seed % 2 == 0 else reply.choices
        return [value for choice in choices for value in choice.logprobs.token_logprobs]

    with ThreadPoolExecutor(200) as pool:
        answers = list(pool.map(ask, range(200)))
    assert answers == [policy.generate([f"Client {n}"], 12, seed=n)[0].logprobs.tolist() for n in range(200)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_leave(server, stream):
    body = json.dumps({"prompt": ["a", "b"], "n": 128, "stream": stream, **ENDLESS})
    head = f"Host: here\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        server.wait_until(lambda metrics: metrics["samples"] == 256 and metrics["kv_pages_in_use"] > 0)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.complete()
    metrics = server.wait_until(lambda metrics: metrics["samples"] == 0)
    assert metrics["kv_pages_in_use"] == 0
    assert metrics["requests_total 429"] > 0
    assert server.complete().choices


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("completions", "{", 400, "not valid JSON"),
        ("completions", "[" * 100_000, 400, "not valid JSON"),
        ("completions", [], 400, "JSON object"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": [257]}, 400, "257"),
        ("completions", {"prompt": [2**40]}, 400, "token ids"),
        ("completions", {"prompt": "\ud800"}, 400, "surrogate"),
        ("completions", {"prompt": "a" * CONTEXT}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a", "max_tokens": CONTEXT}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a" * 90_000}, 400, "far beyond the context"),
        ("chat/completions", {"messages": [{"role": "\ud800", "content": "a"}]}, 400, "surrogate"),
        ("completions", {"prompt": "a" * 200_000}, 413, "--max-body-mb"),
        ("completions", {"prompt": ["a"] * 3, "n": 100}, 400, "queue"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "a", "temperature": 1e-30}, 400, "temperature"),
        ("completions", {"prompt": "a", "stop": [""]}, 400, "stop"),
        (
            "completions",
            {"prompt": "a", "presence_penalty": 1},
            400,
            "presence_penalty: this is not supported",
        ),
        ("completions", {"prompt": "a", "presence_penalty": 0.0, "user": "me", "stop": None}, 200, "choices"),
        ("chat/completions", {"messages": [{"content": "a"}]}, 400, "role"),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "top_logprobs"),
        ("weights", {"path": "."}, 404, "--weights-root"),
        ("embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_proper_error(server, route, body, status, words):
    reply = server.http.post(f"/v1/{route}", content=body if isinstance(body, str) else json.dumps(body))
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert status == 200 or reply.json()["error"]["message"]


def test_a_body_of_unstated_length_is_cut_off_too(server):
    assert server.http.post("/v1/completions", content=iter([b" " * 50_000] * 5)).status_code == 413


def test_only_the_health_route_needs_no_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    statuses = [
        server.http.get(route, headers={"Authorization": ""}).status_code for route in ("/health", "/metrics")
    ]
    assert statuses == [200, 401]


def test_the_metrics_count(server):
    before = server.wait_until(lambda metrics: metrics["samples"] == 0)
    server.complete("Hello", n=2, max_tokens=7, ignore_eos=True)
    names = (
        "prompt_tokens_total",
        "generated_tokens_total",
        "requests_total 200",
        "request_seconds_bucket +Inf",
    )
    after = server.metrics()
    assert [after[name] - before.get(name, 0) for name in names] == [5, 14, 1, 1]


def test_a_port_in_use_is_named(server, model):
    done = support.halfbyte("serve", "--model", model, "--port", server.http.base_url.port)
    assert (done.returncode, "--port" in done.stderr) == (2, True)
