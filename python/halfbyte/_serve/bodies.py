"""What a request may hold. A field that would change the answer and is not supported is refused by name."""

import json
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from halfbyte._serve.errors import ApiError

_Length = Annotated[int, Field(ge=1, le=2**30)]
_Top = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]

# Clients send these unasked. They are dropped when they have no effect.
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "tools": [],
    "min_tokens": 0,
    "length_penalty": 1,
    "use_beam_search": False,
    "bad_words": [],
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "response_format": {"type": "text"},
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class SamplingBody(_Strict):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    max_tokens: _Length | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=2**30)] = 0
    stop: Annotated[list[_Stop], Field(max_length=16)] = []
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0, le=2**30)]], Field(max_length=256)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=128)] | None = None
    tool_choice: Literal["auto", "none"] = "auto"

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(SamplingBody):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0, le=2**30)] | None = 16
    logprobs: _Top | None = None
    echo: bool = False


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


_TOOLS = TypeAdapter(list[_Tool])


class ChatBody(SamplingBody):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _checked(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """They stay as they were sent, since the template shows their keys in order."""
        _TOOLS.validate_python(tools)
        return tools


class WeightsBody(_Strict):
    path: Annotated[str, Field(min_length=1, max_length=4096)]
    version: int | None = None


Body = TypeVar("Body", bound=BaseModel)


async def read_bytes(request: Request, limit: int) -> bytearray:
    too_large = ApiError(413, f"the body is over {limit:,} bytes; raise --max-body-mb", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    return data


def parse(data: bytearray, kind: type[Body]) -> Body:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    given = {k: v for k, v in fields.items() if v is not None and k not in _LABELS and v != _NEUTRAL.get(k)}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = ".".join(map(str, first["loc"]))[:80]
        fault = "this is not supported; leave it out" if first["type"] == "extra_forbidden" else first["msg"]
        if name == "tool_choice":
            fault = 'a call cannot be forced; use "auto" or "none"'
        raise ApiError(400, f"{name}: {fault}", param=name) from None
