"""The JSON of completions and of chat completions, whole and in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from halfbyte import _core
from halfbyte._serve.bodies import SamplingBody
from halfbyte._serve.calls import CallFinder, HarmonyFinder
from halfbyte._serve.choices import Delta

Json = dict[str, Any]


def _shown(token: bytes) -> str:
    """OpenAI's notation for a token that holds only part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


@dataclass
class Shape(ABC):
    """Words one request's reply. Deltas go through it once each, in order."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """What a whole reply is called, and what a chunk is."""

    body: SamplingBody
    model: str
    prompts: list[list[int]]
    top: int | None
    """How many alternatives go with each log-prob; None for no log-probs."""

    spell: Callable[[int], bytes]
    prompt_top: int | None = None
    """Likewise for the prompts' tokens."""

    _prompt_scores: dict[tuple[int, ...], list[_core.PromptScore]] = field(default_factory=dict)
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _created: int = field(default_factory=lambda: int(time.time()))
    _version: int = 0
    _tokens: Counter[int] = field(default_factory=Counter)
    _characters: Counter[int] = field(default_factory=Counter)

    def choice(self, index: int, delta: Delta) -> Json:
        is_first = index not in self._tokens
        self._version = max(self._version, delta.versions[-1])
        if delta.prompt_scores:  # They come once for the samples of a prompt.
            self._prompt_scores[tuple(self._prompt_of(index))] = delta.prompt_scores
        if self.body.max_tokens == 0:
            delta = Delta(finish="length")
        self._tokens[index] += len(delta.tokens)
        choice = {
            "index": index,
            "logprobs": None if self.top is None else self._log_probs(index, delta),
            "finish_reason": delta.finish or None,
            **self._content(index, delta, is_first),
        }
        if self.body.return_token_ids:
            choice |= {"token_ids": delta.tokens, "weight_versions": delta.versions}
            if is_first:
                choice["prompt_token_ids"] = self._prompt_of(index)
        return choice

    def reply(self, choices: list[Json], *, with_usage: bool) -> Json:
        reply = {
            "id": f"{self.prefix}-{self._id}",
            "object": self.objects[self.body.stream],
            "created": self._created,
            "model": self.model,
            "weight_version": self._version,
            "choices": choices,
        }
        if with_usage:
            asked, drawn = sum(map(len, self.prompts)), self._tokens.total()
            reply["usage"] = {
                "prompt_tokens": asked,
                "completion_tokens": drawn,
                "total_tokens": asked + drawn,
            }
        return reply

    def _prompt_of(self, index: int) -> list[int]:
        return self.prompts[index // self.body.n]

    def _scored_prompt(self, index: int) -> list[tuple[int, _core.PromptScore]]:
        """From its second token on."""
        prompt = self._prompt_of(index)
        return list(zip(prompt[1:], self._prompt_scores.get(tuple(prompt), []), strict=True))

    def _prompt_log_probs(self, index: int) -> list[Json | None]:
        """In vLLM's form: for each position, the prompt's own token and the likeliest, by id."""
        positions: list[Json | None] = [None]
        for token, score in self._scored_prompt(index):
            likeliest = enumerate(score.alternatives[: self.body.prompt_logprobs], 1)
            positions.append(
                {
                    str(each): {"logprob": log_prob, "rank": rank, "decoded_token": _shown(self.spell(each))}
                    for rank, (each, log_prob) in [(score.rank, (token, score.log_prob)), *likeliest]
                }
            )
        return positions

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.body.return_tokens_as_token_ids else _shown(self.spell(token))

    @abstractmethod
    def _content(self, index: int, delta: Delta, is_first: bool) -> Json: ...

    @abstractmethod
    def _log_probs(self, index: int, delta: Delta) -> Json: ...


@dataclass
class CompletionShape(Shape):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    echoes: list[str] = field(default_factory=list)
    """With `echo`, each prompt's text."""

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        echo = self.echoes[index // self.body.n] if self.echoes and is_first else ""
        content: Json = {"text": echo + delta.text}
        if self.body.prompt_logprobs is not None:
            content["prompt_logprobs"] = self._prompt_log_probs(index)
        return content

    def _log_probs(self, index: int, delta: Delta) -> Json:
        rows: list[tuple[int, float | None, list[tuple[int, float]]]] = []
        if self.echoes:
            rows.append((self._prompt_of(index)[0], None, []))
            rows += [(t, s.log_prob, s.alternatives[: self.top]) for t, s in self._scored_prompt(index)]
        rows += _rows(delta)
        offsets = []
        for token, _, _ in rows:
            offsets.append(self._characters[index])
            # The characters that start in it.
            self._characters[index] += sum(byte >> 6 != 0b10 for byte in self.spell(token))
        return {
            "tokens": [self._name(token) for token, _, _ in rows],
            "token_logprobs": [log_prob for _, log_prob, _ in rows],
            "top_logprobs": [None if p is None else self._by_name(t, p, others) for t, p, others in rows],
            "text_offset": offsets,
        }

    def _by_name(
        self, token: int, log_prob: float, alternatives: list[tuple[int, float]]
    ) -> dict[str, float]:
        """The token itself is always among them. Of others that are spelled alike, the likeliest stands."""
        named: dict[str, float] = {}
        for other, other_log_prob in alternatives:
            named.setdefault(self._name(other), other_log_prob)
        return named | {self._name(token): log_prob}


@dataclass
class ChatShape(Shape):
    prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    call_finders: list[CallFinder | HarmonyFinder] = field(default_factory=list)
    """One for each sample, if the model may call tools or writes Harmony."""

    _has_replied: bool = False

    def reply(self, choices: list[Json], *, with_usage: bool) -> Json:
        reply = super().reply(choices, with_usage=with_usage)
        if self.body.return_token_ids and not self._has_replied:
            reply["prompt_token_ids"] = self.prompts[0]
        if self.body.prompt_logprobs is not None:
            reply["prompt_logprobs"] = self._prompt_log_probs(0)
        self._has_replied = True
        return reply

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        text, calls = delta.text, list[Json]()
        finder = self.call_finders[index] if self.call_finders else None
        if finder:
            text, calls = finder.take(text, is_last=bool(delta.finish))
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text}
        if isinstance(finder, HarmonyFinder) and (reasoning := finder.take_reasoning()):
            message["reasoning_content"] = reasoning
        content: Json = {"delta" if self.body.stream else "message": message}
        if calls:
            numbered = [{"index": number, **call} for number, call in enumerate(calls)]
            message |= {"content": text or None, "tool_calls": numbered if self.body.stream else calls}
            content["finish_reason"] = "tool_calls" if delta.finish == "stop" else delta.finish
        return content

    def _log_probs(self, index: int, delta: Delta) -> Json:
        return {
            "content": [
                self._entry(token, log_prob) | {"top_logprobs": [self._entry(*other) for other in others]}
                for token, log_prob, others in _rows(delta)
            ]
        }

    def _entry(self, token: int, log_prob: float) -> Json:
        return {"token": self._name(token), "logprob": log_prob, "bytes": list(self.spell(token))}


def _rows(delta: Delta) -> list[tuple[int, float, list[tuple[int, float]]]]:
    return list(
        zip(delta.tokens, delta.log_probs, delta.alternatives or [[]] * len(delta.tokens), strict=True)
    )
