"""A model's tokenizer and chat template, read from its folder."""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from halfbyte._errors import InputError
from halfbyte._text import harmony
from halfbyte._text.files import optional_json_object
from halfbyte._text.prompts import (
    Message,
    Prompt,
    PromptTooLong,
    checked_messages,
    checked_prompt,
    checked_text,
    is_token_ids,
)
from halfbyte._text.tokenizer_files import TokenizerFiles
from halfbyte._text.watch import PromptWatch

if TYPE_CHECKING:
    from halfbyte._text.template import ChatTemplate

# The library needs some 200 bytes for each character that it is given, so it is given few at a time.
_CHARACTERS_AT_ONCE = 2**16
# More than the tokens that cutting a text in two can add.
_TOKENS_PER_CUT = 32
# Far more than any text has on average.
_CHARACTERS_PER_TOKEN = 32

# A byte-level vocabulary writes visible bytes as themselves, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF_SYMBOL = {chr(b): b for b in _VISIBLE} | {chr(256 + place): b for place, b in enumerate(_HIDDEN)}


class Tokenizer:
    """Turns prompts into token ids, and completions into text."""

    size: int
    """One more than the largest token id. A model's head may have further rows, as padding."""

    eos_token_ids: tuple[int, ...]
    """The tokens that end a turn, by the tokenizer's config and the model's generation config."""

    special_tokens: Mapping[int, str]
    """Those that decoding drops."""

    max_prompt_tokens: int | None = None
    """A prompt far beyond this raises `PromptTooLong` untokenized. The exact check is the caller's."""

    _most_characters: int | None = None

    def __init__(self, folder: Path) -> None:
        files = TokenizerFiles(folder)
        self._backend = files.backend()
        self._template: ChatTemplate | None = None
        if sources := files.templates():
            from halfbyte._text import template

            self._template = template.ChatTemplate(sources, files.special_tokens, str(folder))
        self._bos = self._backend.token_to_id(files.special_tokens.get("bos_token", ""))
        self.added_tokens = added = dict(self._backend.get_added_tokens_decoder())
        self.splits_special_tokens = bool(self._backend.encode_special_tokens)
        self.special_tokens = {index: token.content for index, token in added.items() if token.special}
        self._watch = PromptWatch(self._template, self.special_tokens.values())
        self.size = max(self._backend.get_vocab().values(), default=-1) + 1

        listed = optional_json_object(folder / "generation_config.json").get("eos_token_id")
        # Not every copy of gpt-oss lists the token that ends a call.
        is_harmony = harmony.is_spoken_with(self.special_tokens.values())
        ends = [*files.eos_tokens, *(harmony.TURN_ENDS if is_harmony else ())]
        self.eos_token_ids = listed_ids([self._backend.token_to_id(end) for end in ends], listed)
        # Its template closes a past turn with another token than the model does.
        past_end = self._backend.token_to_id(harmony.MESSAGE_END) if is_harmony else None
        self._closing_ids = listed_ids(list(self.eos_token_ids), past_end)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Tokenizer | None:
        """The tokenizer in a model's folder, or None if it has none."""
        folder = Path(folder)
        if (folder / "tokenizer.json").is_file():
            return cls(folder)
        if (folder / "tokenizer.model").is_file() or (folder / "vocab.json").is_file():
            raise InputError(
                f"{folder} has a tokenizer but no tokenizer.json; write one with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        return None

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def without_chat_template(self) -> Tokenizer:
        """The same tokenizer for prompts that are already formatted."""
        plain = copy.copy(self)
        plain._template = None
        return plain

    def limited_to(self, max_prompt_tokens: int | None) -> Tokenizer:
        limited = copy.copy(self)
        limited.max_prompt_tokens = max_prompt_tokens
        return limited

    def cutting_after(self, tokens: int) -> Tokenizer:
        """For prompts of any length, of which only about that many tokens are wanted. It gives more."""
        cutting = self.limited_to(None)
        cutting._most_characters = _CHARACTERS_AT_ONCE + tokens * _CHARACTERS_PER_TOKEN
        return cutting

    def also_ending_at(self, token: int) -> Tokenizer:
        extended = copy.copy(self)
        extended.eos_token_ids = listed_ids(list(self.eos_token_ids), token)
        extended._closing_ids = listed_ids(list(self._closing_ids), token)
        return extended

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone, with no special tokens added."""
        return list(self._backend.encode(checked_text(text), add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """Ids that the tokenizer lacks, such as a head's padding rows, give no text."""
        known = [token for token in ids if 0 <= token < self.size]
        text = str(self._backend.decode(known, skip_special_tokens=skip_special))
        if "\ufffd" not in text or not self._fallback_bytes:
            return text
        shown = [token for token in known if not (skip_special and token in self.special_tokens)]
        return str(
            self._backend.decode(list(self._whole_characters(shown)), skip_special_tokens=skip_special)
        )

    def decode_keeping(self, ids: Iterable[int], kept: Container[int]) -> str:
        """Drops the special tokens that are not among `kept`."""
        return self.decode((t for t in ids if t in kept or t not in self.special_tokens), skip_special=False)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be only part of a character."""
        first, both = (self.decode([token] * count, skip_special=False) for count in (1, 2))
        if "\ufffd" not in first:
            return both[len(first) :].encode()  # SentencePiece drops the first token's leading space.
        if token in self._fallback_bytes:
            return bytes([self._fallback_bytes[token]])
        piece = self._backend.id_to_token(token) or ""
        if all(symbol in _BYTE_OF_SYMBOL for symbol in piece):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return first.encode()

    def encode_prompt(
        self, prompt: Prompt, *, system: str | None = None, template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens that the model continues.

        Text becomes one user turn when there is a chat template, and token ids pass through.
        `system` opens every chat that has no system message of its own.
        """
        return self.encode_prompts([prompt], system=system, template_args=template_args)[0]

    def encode_prompts(
        self,
        prompts: Iterable[Prompt],
        *,
        system: str | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[list[int]]:
        """`encode_prompt` for many prompts, on all cores."""
        checked = [checked_prompt(prompt) for prompt in prompts]
        texts = [self._render(p, system, template_args or {}) for p in checked if not is_token_ids(p)]
        encodings = iter(self.encode_rendered(texts))
        return [cast(list[int], prompt) if is_token_ids(prompt) else next(encodings) for prompt in checked]

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """For texts that start where a prompt starts, and have been through the template if there is one."""
        return [self._with_one_bos(ids) for ids in self._encode_texts(texts)]

    def render_reply(
        self, chat: Sequence[Message], system: str | None, template_args: Mapping[str, Any]
    ) -> tuple[str, str]:
        """The prompt for the assistant's turn that ends `chat`, and that turn."""
        *history, last = _with_system(chat, system)
        if self._template:
            context, reply = self._template.last_reply([*history, last], template_args)
        elif last.get("tool_calls"):
            raise InputError("tool calls need a chat template; save one in the model's folder")
        else:
            context, reply = _plain_text(history), last["content"]
        self.check_length(checked_text(context + reply))
        self._watch.check(history, template_args, context, is_templated=self._template is not None)
        self._watch.check_reply([*history, last], template_args, is_templated=self._template is not None)
        return context, reply

    def render_chat(self, chat: Sequence[Message], template_args: Mapping[str, Any]) -> str:
        """What the template makes of a chat, to learn its ways. Empty if there is none."""
        return self._template.prompt(chat, template_args) if self._template else ""

    def encode_turn(
        self, messages: Sequence[Message], *, last_token: int, template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens to append to a model's turn, so as to add `messages` and open its next turn.

        The model's own tokens are never encoded again. Its turn is closed here unless `last_token` did so.
        """
        messages = checked_messages(messages)
        if self._template is None:
            return self.encode(_plain_text(messages))
        self._watch.check_turn(messages, template_args or {})
        ids = self.encode(self._template.after_reply(messages, template_args or {}))
        closing = next((index for index, token in enumerate(ids) if token in self.added_tokens), None)
        if closing is not None:
            both_end = last_token in self.eos_token_ids and ids[closing] in self._closing_ids
            if last_token == ids[closing] or both_end:
                return ids[closing + 1 :]
        return ids

    def _render(self, prompt: Prompt, system: str | None, arguments: Mapping[str, Any]) -> str:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = _with_system(cast(list[Message], chat), system)
        text = self._template.prompt(chat, arguments) if self._template else _plain_text(chat)
        self.check_length(checked_text(text))
        self._watch.check(chat, arguments, text, is_templated=self._template is not None)
        return text[: self._most_characters]

    def check_length(self, text: str) -> None:
        """Counts a long text's tokens piece by piece, and stops as soon as they are surely too many."""
        limit, count = self.max_prompt_tokens, 0
        if limit is None or len(text) <= max(limit, _CHARACTERS_AT_ONCE):
            return
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            count += len(self.encode(text[start : start + _CHARACTERS_AT_ONCE])) - _TOKENS_PER_CUT
            if count > limit:
                raise PromptTooLong(
                    f"the prompt has {len(text):,} characters, far beyond the context of {limit:,} tokens"
                )

    def _encode_texts(self, texts: Sequence[str]) -> Iterator[list[int]]:
        start, size = 0, 0
        for end, text in enumerate(texts, 1):
            size += len(text)
            if size >= 4 * _CHARACTERS_AT_ONCE or end == len(texts):
                # A template writes its own special tokens.
                batch = self._backend.encode_batch_fast(
                    texts[start:end], add_special_tokens=not self._template
                )
                yield from (encoding.ids for encoding in batch)
                start, size = end, 0

    @cached_property
    def _fallback_bytes(self) -> dict[int, int]:
        """The byte of each token such as <0x0A>, by which SentencePiece spells what it has no piece for."""
        tokens = {self._backend.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
        return {token: byte for token, byte in tokens.items() if token is not None}

    def _whole_characters(self, ids: Sequence[int]) -> Iterator[int]:
        """Spells broken characters as U+FFFD. The library would wipe the whole run of bytes around one."""
        token_of = {byte: token for token, byte in self._fallback_bytes.items()}
        for is_bytes, run in groupby(ids, self._fallback_bytes.__contains__):
            if is_bytes:
                text = bytes(self._fallback_bytes[token] for token in run).decode(errors="replace")
                yield from (token_of[byte] for byte in text.encode() if byte in token_of)
            else:
                yield from run

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        return ids[1:] if ids[:2] == [self._bos, self._bos] else ids


def _with_system(chat: Sequence[Message], system: str | None) -> list[Message]:
    needs_one = system and chat[0]["role"] not in ("system", "developer")
    return [{"role": "system", "content": system}, *chat] if needs_one else list(chat)


def _plain_text(chat: Sequence[Message]) -> str:
    return "\n\n".join(message["content"] for message in chat)


def listed_ids(*entries: Any) -> tuple[int, ...]:
    """The distinct ids in entries such as "eos_token_id", each of which may be one id, a list or None."""
    values = [value for entry in entries for value in (entry if isinstance(entry, list) else [entry])]
    return tuple(dict.fromkeys(int(v) for v in values if isinstance(v, int | float) and v % 1 == 0))
