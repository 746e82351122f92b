"""Puts together the prompts that well-known kinds of dataset spread over several columns."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from halfbyte._data.columns import fold, is_blank
from halfbyte._data.row import Row
from halfbyte._errors import InputError
from halfbyte._text.prompts import checked_prompt, is_token_ids

_CONTEXT_COLUMNS = ("context", "passage", "paragraph", "article", "story", "body")
_CHOICE_COLUMNS = ("choices", "options")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_ONE_CHOICE = re.compile(r"(?:(?i:option|choice)[ _-]?[a-jA-J]|[A-J])")
_SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}
_QUOTED_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_KEYS_OF_A_MESSAGE = (("role", "content|tool_calls"), ("from", "value"))


def as_prompt(value: Any) -> Any:
    """A cell as a prompt. It may hold a chat that was saved as a string, or one in ShareGPT's words."""
    if isinstance(value, str) and _is_quoted_chat(value):
        text, value = value, _parsed(value)
        if value is text:
            raise InputError("the prompt starts like a list of messages but does not parse; write it as JSON")
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = [_from_sharegpt(message) for message in value]
    return checked_prompt(value)


def _is_quoted_chat(text: str) -> bool:
    """Other JSON may start as a chat does, such as [{"from": "Paris", "to": "Rome"}]."""
    return bool(_QUOTED_CHAT.match(text)) and any(
        all(re.search(rf"""["'](?:{key})["']\s*:""", text) for key in keys) for keys in _KEYS_OF_A_MESSAGE
    )


class Assembler:
    """Adds the other parts of a question to the rows of one table."""

    def __init__(self, prompt_column: str, others: Sequence[str]) -> None:
        keys = {fold(key): key for key in others}

        def among(*names: str) -> list[str]:
            return [keys[name] for name in names if name in keys]

        # In Alpaca's and Dolly's shapes, the other column holds what the instruction is about.
        is_instruction = fold(prompt_column) == "instruction"
        self._before = [] if is_instruction else among(*_CONTEXT_COLUMNS)
        self._after = among("input", *_CONTEXT_COLUMNS) if is_instruction else []
        self._choices = among(*_CHOICE_COLUMNS)[:1]
        lettered = {str(key)[-1].upper(): key for key in others if _ONE_CHOICE.fullmatch(str(key))}
        self._lettered = dict(sorted(lettered.items())) if {"A", "B", "C"} <= lettered.keys() else {}
        self._system, self._history = among(*_SYSTEM_COLUMNS)[:1], among("history")
        self.used: dict[str, None] = {}
        """The columns that have given something, in order."""

    def whole(self, row: Row) -> Row:
        prompt: Any = row.prompt
        if is_token_ids(prompt):
            return row
        if isinstance(prompt, str):
            before = [text for text in self._texts(row, self._before) if text.strip() not in prompt]
            prompt = "\n\n".join([*before, prompt, *self._texts(row, self._after), *self._choice_lines(row)])
        opening = self._earlier_turns(row) if isinstance(prompt, str) else []
        if isinstance(prompt, str) or prompt[0]["role"] not in ("system", "developer"):
            opening[:0] = [{"role": "system", "content": text} for text in self._texts(row, self._system)]
        if opening:
            prompt = opening + ([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        return row if prompt == row.prompt else replace(row, prompt=checked_prompt(prompt))

    def with_letters(self, rows: Sequence[Row]) -> tuple[list[Row], int] | None:
        """Where labels count the choices, as MMLU's do: the rows with letters, and the first number."""
        if not self.used.keys() & {*self._choices, *self._lettered.values()}:
            return None
        choices = [self._choices_of(row) for row in rows]
        if all(row.label in own.values() for row, own in zip(rows, choices, strict=True)):
            return None  # They are the choices themselves.
        for first in (0, 1):
            letters = [
                {str(n): letter for n, letter in enumerate(own, first) if not letter.isdecimal()}.get(
                    str(row.label)
                )
                for row, own in zip(rows, choices, strict=True)
            ]
            if all(letter or row.label is None for row, letter in zip(rows, letters, strict=True)):
                return [replace(row, label=letter) for row, letter in zip(rows, letters, strict=True)], first
        return None

    def _texts(self, row: Row, columns: Sequence[str]) -> list[str]:
        texts = []
        for column in columns:
            value = row.columns.get(column)
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "\n\n".join(value)
            is_text = _is_scalar(value) or (
                fold(column) == "input" and isinstance(value, list | dict) and value
            )
            if is_text and not is_blank(value):
                self.used[column] = None
                texts.append(str(value))
        return texts

    def _earlier_turns(self, row: Row) -> list[dict[str, str]]:
        """LLaMA-Factory's "history": pairs of a question and its answer."""
        pairs = _parsed(row.columns.get(self._history[0])) if self._history else None
        if (
            not pairs
            or not isinstance(pairs, list)
            or not all(isinstance(p, list) and len(p) == 2 for p in pairs)
        ):
            return []
        self.used[self._history[0]] = None
        return [
            {"role": r, "content": text}
            for p in pairs
            for r, text in zip(("user", "assistant"), p, strict=True)
        ]

    def _choice_lines(self, row: Row) -> list[str]:
        choices = self._choices_of(row)
        # A ready-made prompt lists them already, though a question may well mention them: "cat or dog?".
        if not choices or all(
            re.search(rf"\b{re.escape(letter)}\W{{1,4}}{re.escape(text)}", str(row.prompt))
            for letter, text in choices.items()
        ):
            return []
        self.used |= dict.fromkeys(self._choices or self._lettered.values())
        return ["\n".join(f"{letter}. {text}" for letter, text in choices.items())]

    def _choices_of(self, row: Row) -> dict[str, str]:
        """The text of each choice, by its letter."""
        if not self._choices:
            given: Any = {letter: row.columns.get(column) for letter, column in self._lettered.items()}
        else:
            given = _parsed(row.columns.get(self._choices[0]))
        if isinstance(given, Mapping) and all(isinstance(given.get(key), list) for key in ("label", "text")):
            given = dict(zip(given["label"], given["text"], strict=False))  # As in ARC.
        elif isinstance(given, list) and all(isinstance(c, Mapping) and "text" in c for c in given):
            given = {
                c.get("label", letter): c["text"] for letter, c in zip(ascii_uppercase, given, strict=False)
            }
        elif isinstance(given, list) and len(given) <= len(ascii_uppercase):
            given = dict(zip(ascii_uppercase, given, strict=False))
            bare = {letter: re.sub(rf"^\(?{letter}[).:]\s*", "", str(text)) for letter, text in given.items()}
            given = bare if all(bare[letter] != str(text) for letter, text in given.items()) else given
        if not isinstance(given, Mapping):
            return {}
        choices = {str(letter): text for letter, text in given.items() if not is_blank(text)}
        is_sound = all(len(letter) <= 2 and _is_scalar(text) for letter, text in choices.items())
        return {letter: str(text) for letter, text in choices.items()} if is_sound else {}


def without_padding(value: Any) -> Any:
    """Drops the nulls by which a columnar source gives all objects the same keys. Templates print them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [without_padding(item) for item in value]
    return value


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Mapping | list | tuple | bytes) and not getattr(value, "ndim", 0)


def _parsed(value: Any) -> Any:
    """A list or an object saved as a string, in JSON or, as pandas writes CSV, in Python's notation."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        is_numpys = re.match(r"""\[['"].*?['"]\s+['"]""", value)  # Python reads ['a' 'b'] as one string.
        parsers: list[Callable[[str], Any]] = [json.loads] if is_numpys else [json.loads, ast.literal_eval]
        for parse in parsers:
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value.tolist() if hasattr(value, "tolist") else value


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or "role" in message or not {"from", "value"} <= message.keys():
        return message
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    role = str(message["from"])
    if role == "function_call":  # LLaMA-Factory's: the JSON of one call, or of a list of them.
        calls = _parsed(message["value"])
        calls = calls if isinstance(calls, list) else [calls]
        if calls and all(isinstance(call, Mapping) and "name" in call for call in calls):
            wrapped = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": "", "tool_calls": wrapped, **rest}
    return {"role": _SHAREGPT_ROLES.get(role.lower(), role), "content": message["value"], **rest}
