"""Finds the final answer in a model's response or a dataset's worked solution, in time linear in the text."""

import re
from decimal import Decimal
from typing import Any, Self

_SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]{1,40}\|>|</s>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^\s$]+")
_ANSWER_LABEL = re.compile(r"(?<![a-z])answer[*_ ]{0,4}[:\uff1a]|答案[:\uff1a]|<answer>", re.IGNORECASE)
_ANSWER_PHRASE = re.compile(r"\banswer is\b:?", re.IGNORECASE)
_FIRST_LINE = re.compile(r"[\s*_}]*(?:(?:\$\$|\\\[)\s*)?(.*)")
_END_OF_ANSWER = re.compile(r"</answer>|\.\s+(?=[A-Z])|\\\]")
_VALUE_SIGN = re.compile(r"[\d$\\]")
_LAYOUT = re.compile(r"\\(?:q?quad|text[a-z]*|mathrm|mbox|[][(),;:! \\])|[${}*~&]")
_NAME_BEFORE = re.compile(r"(?<![\w\\])[a-zA-Z](?:_\s?\{?\w{1,2}\}?)? *= *\Z")
_JOINER = re.compile(r"(?:(?:for|in) (?:part )?\(?\w\)? ?)?[,;/]? ?(?:and(?: also)?|和)?", re.IGNORECASE)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b|或", re.IGNORECASE)
_CORRECTION = re.compile(
    r"\b(?:no|not|wait|rather|actually|instead|sorry|mean|correct|approx|round)", re.IGNORECASE
)
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} [a-zA-Z]{2,}")

REASONING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("Here is my thought process:", "Here is my response:"),
)


class Response(str):
    """A response whose text does not show all its reasoning: the prompt opened it, or special tokens mark it.

    It is the text that any reward expects, and brings the whole to the built-in ones, even through a user's.
    """

    marked: str

    def __new__(cls, text: str, marked: str = "") -> Self:
        self = super().__new__(cls, text)
        self.marked = marked
        return self

    def strip(self, characters: str | None = None, /) -> str:
        return super().strip(characters) if characters else Response(super().strip(), self.marked)


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and what follows it. Unfinished reasoning lasts to the end."""
    reasoning = ""
    for start, end in REASONING_MARKS:
        before, _, text = text.rpartition(end)
        text, _, unfinished = text.partition(start)
        reasoning += before.replace(start, "") + unfinished
    return reasoning, text


def visible_text(response: str) -> str:
    """The response without its reasoning and special tokens."""
    _, text = split_reasoning(getattr(response, "marked", "") or str.__str__(response))
    return _SPECIAL_TOKEN.sub("", text).strip()


def final_answer(response: str) -> str | None:
    """The last answer that the response marks as one, or None."""
    return ", ".join(final_answer_parts(response)) or None


def final_answer_parts(response: str) -> list[str]:
    """The same, with one part for each of several boxes in a row."""
    text = visible_text(response)
    box = _last(_BOX, text)
    after_box = text[box.end() :] if box else text
    stated = _line_after(_ANSWER_LABEL, after_box) or hash_answer(after_box)
    if stated and (inner := _line_after(_ANSWER_PHRASE, stated)) and (not box or _VALUE_SIGN.search(inner)):
        stated = inner
    # A later "Answer:" overrules the box, unless it only puts the result into words.
    if box and (not stated or _PROSE.search(stated)):
        return _last_boxes(text)
    return list(filter(None, [stated or _line_after(_ANSWER_PHRASE, text)]))


def boxed_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, together with those right before it."""
    return ", ".join(_last_boxes(text)) or None


def last_box(text: str) -> str | None:
    """What the last \\boxed{} alone holds."""
    box = _last(_BOX, text)
    return _argument(text, box.end(), len(text))[0] if box else None


def hash_answer(text: str) -> str | None:
    """GSM8K's "#### 72". Only the last line counts, since Markdown headings look the same."""
    _, found, answer = text.rstrip().rpartition("\n")[2].rpartition("####")
    return (answer.strip() or None) if found else None


def label_text(label: Any) -> str:
    """A label as text, with every digit of a number and no exponent."""
    if isinstance(label, float | Decimal) and abs(Decimal(str(label)).adjusted()) < 1000:
        return format(Decimal(str(label)), "f")
    # Older writers of Parquet store text as bytes.
    return (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)


def _last_boxes(text: str) -> list[str]:
    """Boxes with only "and", "or" or a comma between them are one answer. Other words start a new one."""
    parts: list[tuple[str, str]] = []
    limit = len(text)
    for box in reversed([*_BOX.finditer(text)]):
        content, end = _argument(text, box.end(), limit)
        if content is None or (parts and not _joins(text[end:limit])):
            break
        name = _NAME_BEFORE.search(text[max(0, box.start() - 16) : box.start()])
        parts.append((name[0] if name and "=" not in content else "", content))
        limit = box.start()
    if len({name.replace(" ", "") for name, _ in parts}) > 1 and all(name for name, _ in parts):
        return [name + content for name, content in reversed(parts)]
    return list(dict.fromkeys(content for _, content in reversed(parts)))


def _joins(gap: str) -> bool:
    words = " ".join(_LAYOUT.sub(" ", gap).split()) if len(gap) < 200 else "?"
    is_hedge = len(words) < 40 and _HEDGE.search(words) and not _CORRECTION.search(words)
    return bool(is_hedge or _JOINER.fullmatch(_NAME_BEFORE.sub("", words).strip()))


def _argument(text: str, start: int, limit: int) -> tuple[str | None, int]:
    """The LaTeX argument at `start`, or None if it is empty or cut off; and where it ends."""
    if not text.startswith("{", start):
        bare = _BARE_ARGUMENT.match(text, start, limit)
        return (bare[0].rstrip("."), bare.end()) if bare else (None, start)
    depth = 0
    for brace in _BRACE.finditer(text, start, limit):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None, brace.end()
    return None, start


def _line_after(marker: re.Pattern[str], text: str) -> str | None:
    found = _last(marker, text)
    line = _FIRST_LINE.match(text, found.end()) if found else None
    if line is None:
        return None
    return _END_OF_ANSWER.split(line[1], maxsplit=1)[0].rstrip(" \t\r*_.。") or None
