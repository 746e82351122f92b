"""One episode of several turns, played on its own thread. docs/environments.md has the protocols."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from halfbyte._data import DataSettings
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._rewards import Completion
from halfbyte._text import Message, Prompt, Tokenizer
from halfbyte._text.replies import ReplyReader
from halfbyte._training.exchange import Group
from halfbyte._user_code import EventLoop, HostThread


@dataclass(frozen=True)
class Reply:
    """One turn of the model."""

    text: str
    """Without special tokens."""

    tokens: list[int]
    truncated: bool
    """Whether the length limit cut it short."""


@dataclass(frozen=True)
class Stage:
    """What all episodes share."""

    files: ModelFiles
    data: DataSettings
    reader: ReplyReader
    host: HostThread
    loop: EventLoop
    max_tokens: int
    """The longest response, in training or in evaluation."""


@dataclass
class Seat:
    """One player's side of an episode."""

    sample: int
    reply: Reply | None = None
    """The latest."""

    open_reasoning: str = ""
    """The mark with which the tokens before that reply opened its reasoning."""

    messages: list[Message] = field(default_factory=list)
    """All that follows the prompt."""

    scores: dict[str, float] = field(default_factory=dict)
    """The reward that the environment gave, by its name."""


class Episode(ABC):
    """Player p's rollout is sample `first + p` of the group."""

    def __init__(self, stage: Stage, group: Group, first: int, players: int) -> None:
        self.group = group
        self.seats = [Seat(first + player) for player in range(players)]
        self._stage = stage
        self._replies: queue.SimpleQueue[tuple[int, Reply | InputError | None]] = queue.SimpleQueue()
        self._is_cancelled = False

    @abstractmethod
    def play(self) -> None: ...

    def release(self) -> None:  # noqa: B027
        """Nothing will look at the episode's environment again."""

    def completion(self, seat: Seat) -> Completion:
        sample = self.group.samples[seat.sample]
        text = seat.reply.text if seat.reply else ""
        return Completion(text, sample.tokens, sample.truncated, sample.text, sample.loss_mask, seat.messages)

    def take_turn(self, sample: int, tokens: list[int], truncated: bool) -> None:
        player, reader = sample - self.seats[0].sample, self._stage.reader
        decoded = reader.decode(tokens)
        self.group.samples[sample].add(decoded, tokens, is_drawn=True)
        self.group.samples[sample].truncated = truncated
        text = reader.response(tokens, self.seats[player].open_reasoning, decoded)
        self._replies.put((player, Reply(text, list(tokens), truncated)))

    def cancel(self) -> None:
        self._is_cancelled = True
        for player in range(len(self.seats)):
            self._replies.put((player, None))

    def _ask(self, requests: Mapping[int, list[int]]) -> dict[int, Reply] | None:
        """Shows players these tokens. Gives their replies, or None if one has no room for a turn."""
        if self._is_cancelled:
            raise CancelledError
        for player, tokens in requests.items():
            self._stage.host.post(partial(self._request_turn, player, tokens))
        answers = dict(self._replies.get() for _ in requests)
        if self._is_cancelled:
            raise CancelledError
        replies = {}
        for player, answer in sorted(answers.items()):
            if isinstance(answer, InputError):
                raise answer
            if answer is None:
                return None
            replies[player] = self.seats[player].reply = answer
        return replies

    def _request_turn(self, player: int, tokens: list[int]) -> None:
        group, seat = self.group, self.seats[player]
        sample = group.samples[seat.sample]
        try:
            if not sample.turns:
                group.loop.begin(group.ticket, seat.sample, tokens, role=player)
                sample.opening = "" if tokens == group.prompt else self._opening(tokens)
            elif group.loop.extend(group.ticket, seat.sample, tokens):
                sample.add(self._stage.files.decode_reply(tokens), tokens, is_drawn=False)
            else:
                sample.truncated = True
                self._replies.put((player, None))
                return
            seat.open_reasoning = self._stage.reader.open_reasoning(tokens)
        except InputError as error:
            self._replies.put((player, error))

    def _opening(self, tokens: list[int]) -> str:
        """How a rollout's record opens when its prompt is not the row's own."""
        return self._stage.files.decode(tokens)

    def _encode_prompt(self, prompt: Prompt, template_args: Mapping[str, Any]) -> list[int]:
        return self._tokenizer().encode_prompt(
            prompt, system=self._stage.data.system_prompt, template_args=template_args
        )

    def _encode_turn(
        self, messages: Sequence[Message], reply: Reply, template_args: Mapping[str, Any]
    ) -> list[int]:
        """Only what follows a reply is encoded. The model's own tokens stay as it drew them."""
        return self._tokenizer().encode_turn(
            messages, last_token=reply.tokens[-1], template_args=template_args
        )

    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._stage.files.need_tokenizer()
        return tokenizer if self._stage.data.use_chat_template else tokenizer.without_chat_template()
