"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from halfbyte._config import Config, native_settings
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._serve import metrics
from halfbyte._serve.bodies import ChatBody, CompletionBody, WeightsBody, parse, read_bytes
from halfbyte._serve.bridge import Bridge
from halfbyte._serve.calls import CallFinder, HarmonyFinder
from halfbyte._serve.choices import Choice, Decode
from halfbyte._serve.errors import ApiError, json_response
from halfbyte._serve.gate import Gate
from halfbyte._serve.options import ServeOptions
from halfbyte._serve.prompts import encode_chat, encode_prompt, listed_prompts
from halfbyte._serve.reply import Reply
from halfbyte._serve.shapes import ChatShape, CompletionShape, Shape
from halfbyte._serve.weights import folder_within
from halfbyte._text import PromptTooLong
from halfbyte._text.replies import ReplyReader

# A larger body is read and tokenized on another thread, so that it holds up no one else.
_LARGEST_INLINE_BODY = 8192


class Routes:
    def __init__(self, config: Config, files: ModelFiles, bridge: Bridge, options: ServeOptions) -> None:
        self._config, self._files, self._bridge, self._options = config, files, bridge, options
        self._metrics = metrics.Metrics()
        self._reader = ReplyReader(files.tokenizer)
        self._started = int(time.time())
        self._spell = lru_cache(maxsize=2**16)(self._spell_token)

    def app(self) -> ASGIApp:
        app = FastAPI(openapi_url=None)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._figures)
        app.add_route("/v1/models", self._models)
        app.add_route("/v1/models/{name:path}", self._model)
        app.add_route("/v1/completions", self._complete, ["POST"])
        app.add_route("/v1/chat/completions", self._chat, ["POST"])
        app.add_route("/v1/weights", self._load_weights, ["POST"])
        for kind in (ApiError, InputError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _explain)
        return Gate(app, self._options.api_key, self._metrics)

    async def _health(self, request: Request) -> Response:
        return json_response({"status": "ok", "weight_version": self._bridge.service.status()["version"]})

    async def _figures(self, request: Request) -> Response:
        return Response(self._metrics.render(self._bridge.service.status()), media_type=metrics.CONTENT_TYPE)

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def _complete(self, request: Request) -> Response:
        shape = await self._read(request, self._completion_shape)
        return self._start(shape, shape.prompts)

    async def _chat(self, request: Request) -> Response:
        return self._start(await self._read(request, self._chat_shape), [[]])

    async def _load_weights(self, request: Request) -> Response:
        root = self._options.weights_root
        if root is None:
            raise ApiError(404, "this route is off; start the server with --weights-root", "not_found")
        body = parse(await read_bytes(request, self._options.max_body_bytes), WeightsBody)
        version = await self._bridge.load_weights(folder_within(root, body.path), body.version)
        return json_response({"weight_version": version})

    async def _read(self, request: Request, interpret: Callable[[bytearray], Shape]) -> Shape:
        data = await read_bytes(request, self._options.max_body_bytes)
        return (
            interpret(data) if len(data) <= _LARGEST_INLINE_BODY else await asyncio.to_thread(interpret, data)
        )

    def _completion_shape(self, data: bytearray) -> Shape:
        body = parse(data, CompletionBody)
        self._check_model(body.model)
        prompts = listed_prompts(body.prompt)
        self._check_samples(len(prompts) * body.n)
        encoded = [encode_prompt(prompt, self._files) for prompt in prompts]
        tops = [
            top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None
        ]
        if body.max_tokens == 0 and not body.echo and not tops:
            raise ApiError(400, "max_tokens: 0 needs echo or prompt_logprobs", param="max_tokens")
        echoes = [
            prompt if isinstance(prompt, str) else self._files.decode(tokens)
            for prompt, tokens in zip(prompts, encoded, strict=True)
            if body.echo
        ]
        name = self._options.name
        return CompletionShape(
            body, name, encoded, body.logprobs, self._spell, max(tops, default=None), echoes=echoes
        )

    def _chat_shape(self, data: bytearray) -> Shape:
        body = parse(data, ChatBody)
        self._check_model(body.model)
        self._check_samples(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        body.max_tokens = body.max_completion_tokens or body.max_tokens
        prompt = encode_chat(body, self._files, self._config.data)
        top = body.top_logprobs if body.logprobs else None
        finders: list[CallFinder | HarmonyFinder] = []
        may_call, most = body.tools and body.tool_choice == "auto", None if body.parallel_tool_calls else 1
        if self._reader.is_harmony:
            finders = [HarmonyFinder(most if may_call else 0) for _ in range(body.n)]
        elif body.tools and may_call:
            opened = self._reader.open_reasoning(prompt)
            finders = [CallFinder(self._reader.syntax, body.tools, opened, most) for _ in range(body.n)]
        name = self._options.name
        return ChatShape(body, name, [prompt], top, self._spell, body.prompt_logprobs, call_finders=finders)

    def _start(self, shape: Shape, continued: list[list[int]]) -> Reply:
        """`continued` has, for each prompt, the tokens whose text the answer carries on."""
        body = shape.body
        if body.stream and shape.prompt_top is not None:
            raise ApiError(400, "a prompt's log-probs cannot be streamed; leave out stream", param="stream")
        sampling = {
            "max_tokens": self._length_limit(max(map(len, shape.prompts)), body.max_tokens),
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": max(body.top_k, 0),
            "ignore_eos": body.ignore_eos,
            "stop_token_ids": body.stop_token_ids,
        }
        decode = self._decoder(shape)
        choices = [
            Choice(decode, body.stop, c, body.stop_token_ids) for c in continued for _ in range(body.n)
        ]
        generation = self._bridge.submit(
            [prompt for prompt in shape.prompts for _ in range(body.n)],
            native_settings({"sampling": sampling}).sampling,
            secrets.randbits(63) if body.seed is None else body.seed,
            shape.top or 0,
            incremental=body.stream or bool(body.stop),
            prompt_top=shape.prompt_top,
        )
        self._metrics.prompt_tokens.inc(sum(map(len, shape.prompts)))
        return Reply(generation, choices, shape)

    def _decoder(self, shape: Shape) -> Decode:
        """Keeps the special tokens that stop strings and tool calls are found by."""
        tokenizer, stops = self._files.tokenizer, shape.body.stop
        finds_calls = isinstance(shape, ChatShape) and shape.call_finders
        if tokenizer is None or not (stops or finds_calls):
            return self._files.decode
        kept = {
            token for token, text in tokenizer.special_tokens.items() if any(text in stop for stop in stops)
        }
        return partial(
            tokenizer.decode_keeping, kept=kept | (self._reader.special_marks if finds_calls else set())
        )

    def _length_limit(self, prompt: int, wanted: int | None) -> int:
        context = self._bridge.service.context
        if prompt + (wanted or 1) > context:
            message = (
                f"the prompt has {prompt:,} tokens, and {wanted or 1:,} more would go beyond the context of "
                f"{context:,}; shorten the prompt, or lower max_tokens"
            )
            raise ApiError(400, message, "context_length_exceeded")
        return context - prompt if wanted is None else max(wanted, 1)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._options.name):
            message = f"the model here is {self._options.name!r}, not {name!r:.200}"
            raise ApiError(404, message, "model_not_found", "model")

    def _check_samples(self, count: int) -> None:
        if count > self._options.max_queue:
            message = (
                f"{count:,} samples are more than the queue's {self._options.max_queue:,}; ask for fewer"
            )
            raise ApiError(400, message, param="n")

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._options.name,
            "object": "model",
            "created": self._started,
            "owned_by": "halfbyte",
            "max_model_len": self._bridge.service.context,
        }

    def _spell_token(self, token: int) -> bytes:
        tokenizer = self._files.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b"token_id:%d" % token


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client closed the connection")
    elif isinstance(error, PromptTooLong):
        error = ApiError(400, str(error), "context_length_exceeded")
    return (error if isinstance(error, ApiError) else ApiError(400, str(error))).response()
