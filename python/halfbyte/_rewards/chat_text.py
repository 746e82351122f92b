"""Text that can also be read as the chat that it stands for.

Halfbyte sends a text prompt through the chat template, where TRL would need a chat for that; and slime hands
its rewards a chat after the template. So a reward may fairly expect either form, and gets both in one value.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from halfbyte._text import Message
from halfbyte._text.answers import Response


class ChatText(Response):
    """`text[0]` is the first character, and `text[0]["content"]` the first message's content."""

    messages: Sequence[Message]

    def __new__(cls, text: str, messages: Sequence[Message] = ()) -> Self:
        self = super().__new__(cls, text, getattr(text, "marked", ""))
        self.messages = messages
        return self

    def __getitem__(self, index: Any) -> str:
        if isinstance(index, int) and -len(self.messages) <= index < len(self.messages):
            return _Character(str.__str__(self)[index:][:1], self.messages[index])
        return super().__getitem__(index)


class TemplatedChat(ChatText):
    """A loop over it gives the messages."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.messages)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.messages)


class _Character(str):
    message: Message

    def __new__(cls, character: str, message: Message | None = None) -> Self:
        self = super().__new__(cls, character)
        self.message = message or {}
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
