"""Turns one sample's tokens into text, and ends it at a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from halfbyte import _core

Decode = Callable[[list[int]], str]

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 4


@dataclass
class Delta:
    """A run of a sample's tokens, and the text that became certain with them."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)
    finish: str = ""
    prompt_scores: list[_core.PromptScore] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.log_probs += later.log_probs
        self.versions += later.versions
        self.alternatives += later.alternatives
        self.finish = later.finish
        self.prompt_scores += later.prompt_scores


class Choice:
    """`before` are the tokens that the text continues, which can decide whether it starts with a space."""

    def __init__(
        self, decode: Decode, stops: Sequence[str], before: list[int], stop_tokens: Sequence[int] = ()
    ) -> None:
        self._decode, self._stops, self._stop_tokens = decode, stops, stop_tokens
        self._set_context(before[-_CONTEXT_TOKENS:])
        if self._context_text.endswith(_BROKEN):
            self._set_context([])
        self._undecoded: list[int] = []
        self._held = ""

    def take(self, piece: _core.Piece) -> Delta:
        """A stop string drops the tokens after it, so the result is the same however they were grouped."""
        tokens, finish, count = piece.tokens, piece.finish, 0
        at_once = 1 if self._stops else len(tokens)
        while count < len(tokens):
            count += at_once
            is_last = bool(finish) and count == len(tokens)
            self._held += self._text_of(tokens[count - at_once : count], is_last)
            if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
                self._held, finish = self._held[: min(found)], "stop"
                break
        certain = len(self._held) - (0 if finish else self._start_of_stop())
        text, self._held = self._held[:certain], self._held[certain:]
        columns = piece.log_probs[:count], piece.versions[:count], piece.alternatives[:count]
        return Delta(text, tokens[:count], *columns, finish, piece.prompt_scores)

    def _text_of(self, tokens: list[int], is_last: bool) -> str:
        """Waits for the rest of a character that spans several tokens."""
        self._undecoded += [token for token in tokens if token not in self._stop_tokens]
        text = self._decode(self._context + self._undecoded)[len(self._context_text) :]
        if is_last:
            return text
        if text.endswith(_BROKEN):
            return ""
        if text or not self._context_text:
            self._set_context(self._undecoded)
        self._undecoded = []
        return text

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)

    def _start_of_stop(self) -> int:
        """The length of the longest end of the text that a stop string starts with."""
        held = self._held
        return max((n for s in self._stops for n in range(1, len(s)) if held.endswith(s[:n])), default=0)
