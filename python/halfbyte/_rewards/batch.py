"""What reward functions are told of a prompt's rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from halfbyte._data import Row
from halfbyte._text import Message


@dataclass(frozen=True)
class Completion:
    text: str
    """The model's last turn."""

    tokens: list[int]
    """All that follow the prompt, those of tools and environments included."""

    truncated: bool = False
    transcript: str = ""
    """The text of all those tokens, if there were several turns."""

    loss_mask: list[int] | None = None
    messages: list[Message] | None = None
    """The turns as a chat, in an episode."""

    prompt: list[Message] | None = None
    """The chat that an environment made of the row's prompt."""

    environment: Any = None
    """From `environment_factory`. It stays in the training process."""


@dataclass(frozen=True)
class RunState:
    steps_taken: int = 0
    steps: int = 0
    epoch: float = 0.0
    max_tokens: int = 0
    group_size: int = 0
    model: str = ""
    system_prompt: str = ""


@dataclass(frozen=True)
class Batch:
    """Completions of one prompt: a whole group, or one of it."""

    row: Row
    completions: Sequence[Completion]
    prompt_tokens: Sequence[int] = ()
    prompt_text: str = ""
    """As the model saw it, after the chat template."""

    group_index: int = 0
    first: int = 0
    """The first completion's place in its group."""

    state: RunState = field(default_factory=RunState)
