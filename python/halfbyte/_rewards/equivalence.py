"""Decides whether two answers are the same mathematical value.

Plain numbers and words, which most answers are, are compared here and exactly. The rest goes to math-verify,
less the forms that it reads too generously: under RL, a policy finds every way to be paid for a hedge.
"""

import re
import unicodedata
from decimal import Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from halfbyte._rewards.symbolic import symbolically_equal

MAX_ANSWER_LENGTH = 1000

# Differences of appearance only, in the order in which they are removed.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d),\\! *(?=\d{3})", ","),
        (r"\\?\$|\\[()]|\\(?:left|right|displaystyle)(?![a-z])|\\!|`", ""),
        (r"\^ ?(?:\\circ|\{\\circ\})|°", ""),
        (r"(?:(?<!\\)\\[,;: ]|\\q?quad|~|\s)+", " "),
        (r"\{,\}", ","),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
        (r"_\{(\d+)\}", r"_\1"),
        (r"\\(?:mathrm|text) ?\{ ?([ei])\}", r"\1"),
        (r"\\mathbf ?\{([a-z])\}", r" \1"),
    )
]
_TO_ASCII = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}  # Minus; full width.
_TO_ASCII |= {0xD7: r"\times ", 0xB7: r"\cdot "}
_SUPERSCRIPT = re.compile("[\u207b\u2070\xb9\xb2\xb3\u2074-\u2079]+")
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol) ?\{([^{}]*)\}")

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d{1,3}(?: \d{3})+|\d+)(?:\.\d*)?|\.\d+"
_UNIT = r"(?:[a-zA-Z]{3,}|[cmk]m|[km]g|m[lL]|ft|in|lb|oz|hr|sq)(?:[ /][a-zA-Z]+){0,3}"  # "2 xy" has none.
_NUMBER = re.compile(
    rf"(?:(?P<variable>[a-zA-Z]) ?= ?)?(?P<sign>[+-]?) ?(?P<digits>{_DIGITS})"
    r"(?:[eE](?P<e>[+-]?\d{1,3})| ?(?:\\times|\\cdot|[*x]) ?10 ?\^ ?[{(]? ?(?P<power>[+-]?\d{1,3}) ?[})]?)?"
    rf"(?: ?\\?(?P<percent>%)| (?P<unit>{_UNIT})(?: ?\^\{{?[23]\}}?)?)?",
    re.ASCII,
)
_SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
# Text beside a value that changes or hedges it, and so is no unit.
_QUALIFIER = re.compile(
    r"\d|\b(?:or|and|not|to|than|least|most|maybe|plus|minus|over|factorial)\b|^ ?(?:squared|cubed)|"
    rf"\b(?:halve|third|fourth|fifth|tenth|{'|'.join(_SCALES)})(?:th)?s?\b",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[a-zA-Z]{3,}(?: [a-zA-Z]+)*")
# math-verify reads "3 4" as 7, and "52_8" as 52.
_MISREAD = re.compile(r"(?<![\w^])\d+ \d|\d_\d")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
_TIME = re.compile(
    r"(?P<hour>[01]?\d|2[0-4])(?: ?: ?(?P<rest>[0-5]\d(?::[0-5]\d)?))? ?(?:(?P<half>[ap])\.? ?m\.?)?",
    re.IGNORECASE,
)
_CHOICE = re.compile(r"(?:\( ?([A-J]) ?\)|([A-Ja-j])\)|([A-J])(?:[.:](?= )|$))[ .:]*(?![+*/^_=])(.*)")
_ANOTHER_CHOICE = re.compile(
    r"(?<![\w(\\])\(?[A-Ja-j]\)|\b[A-J][.:] |(?:^|\bor |\band |, ?|/ ?)[A-J]\b(?! [a-z])|^(?:or|and)\b"
)
_VALUE_IN_SENTENCE = re.compile(
    r"(?P<before>(?:[a-zA-Z][a-zA-Z',-]*:? ){2,})\**"
    rf"(?P<value>\$[^$]+\$|\\\(.+\\\)|-?\\?\$?(?:{_DIGITS})(?:/\d+)?)\**"
    rf"(?P<scale> ?%| (?:percent|{'|'.join(_SCALES)})\b)?(?P<after>(?:,? [a-zA-Z][a-zA-Z'-]+)*)[.!]?"
)
# Words before a value that make the answer another.
_OPERATION = re.compile(
    r"n't\b|\b(?:not|never|cannot|no|or|either|maybe|perhaps|possibly)\b|\b(?:of|root|twice|half|double|negative|minus|"
    r"plus|times|than|least|most|over|under|above|below|to|from|by|except|but|exceeds|log|sqrt) $",
    re.IGNORECASE,
)


class _Number(NamedTuple):
    value: Fraction
    variable: str | None
    is_percentage: bool
    has_exponent: bool

    def matches(self, other: "_Number") -> bool:
        """25% matches both 25 and 0.25."""
        if self.variable and other.variable and self.variable != other.variable:
            return False
        shares = {number.value / (100 if number.is_percentage else 1) for number in (self, other)}
        return self.value == other.value or len(shares) == 1


@lru_cache(maxsize=4096)
def equivalent(answer: str, truth: str) -> bool:
    if max(len(answer), len(truth)) > MAX_ANSWER_LENGTH:
        return answer == truth
    answer, truth = _tidy(answer), _tidy(truth)
    plain_answer, plain_truth = _unstyled(answer), _unstyled(truth)
    if plain_answer == plain_truth:
        return bool(plain_answer)
    if (verdict := _same_choice(plain_answer, plain_truth)) is not None:
        return verdict
    if (verdict := _same_time(plain_answer, plain_truth)) is not None:
        return verdict
    if (answer_number := _number(plain_answer)) and (truth_number := _number(plain_truth)):
        return answer_number.matches(truth_number)
    if _WORDS.fullmatch(plain_answer) and _WORDS.fullmatch(plain_truth):
        return plain_answer.casefold() == plain_truth.casefold()  # As products, "east" would equal "seat".

    if "=" in answer and "=" not in truth:
        # math-verify looks at the last side alone, which would let "3 = 4 = 5" pass for 5.
        *others, last = answer.split("=")
        constants = [side for side in others if not _VARIABLE.search(side) and re.search(r"\d", side)]
        if constants:
            return all(equivalent(side, truth) for side in [*constants, last])
    spelled = _spelled_out(answer), _spelled_out(truth)
    if spelled != (answer, truth) and equivalent(*spelled):  # If not, 2e-1 may still hold Euler's number.
        return True
    answer, truth = _for_parser(answer, truth), _for_parser(truth, answer)
    if _MISREAD.search(answer) or _MISREAD.search(truth):
        return answer.replace(", ", ",") == truth.replace(", ", ",")
    return symbolically_equal(answer, truth)


def value_in_sentence(text: str) -> str:
    """The one value in a sentence such as "She has $12$ apples left", or else the text as it is."""
    found = _VALUE_IN_SENTENCE.fullmatch(text) if len(text) <= MAX_ANSWER_LENGTH else None
    if not found or _OPERATION.search(found["before"]) or _QUALIFIER.search(found["after"]):
        return text
    return found["value"] + (found["scale"] or "")


def _same_choice(answer: str, truth: str) -> bool | None:
    """For "B", "(B)" and "B) 40". None unless one is a choice with its text, or both are choices."""
    choices = [_CHOICE.fullmatch(text) for text in (answer, truth)]
    letters = [(c[1] or c[2] or c[3]).upper() if c else "" for c in choices]
    texts = [c[4] if c else text for c, text in zip(choices, (answer, truth), strict=True)]
    if any(letter and _ANOTHER_CHOICE.search(text) for letter, text in zip(letters, texts, strict=True)):
        return False if "" in texts else None
    if all(letters):
        are_numbers = all(map(_number, texts))
        return letters[0] == letters[1] and (not are_numbers or equivalent(*texts))
    return True if any(letters) and all(texts) and equivalent(*texts) else None


def _same_time(answer: str, truth: str) -> bool | None:
    """None unless they are times of day, which math-verify would take for ratios."""
    first, second = _TIME.fullmatch(answer), _TIME.fullmatch(truth)
    if not first or not second:
        return False if any(time and time["half"] and time["rest"] for time in (first, second)) else None
    if not (first["half"] or second["half"] or (first["rest"] and second["rest"])):
        return None

    def hours(time: re.Match[str], other: re.Match[str]) -> set[int]:
        """One that does not say which half of the day it means matches either."""
        hour = int(time["hour"])
        if time["half"]:
            return {hour % 12 + 12 * (time["half"].lower() == "p")}
        return {hour % 12, hour % 12 + 12} if other["half"] and 0 < hour <= 12 else {hour % 24}

    return (first["rest"] or "00") == (second["rest"] or "00") and bool(
        hours(first, second) & hours(second, first)
    )


def _tidy(text: str) -> str:
    text = _SUPERSCRIPT.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)
    text = text.translate(_TO_ASCII)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(" *").removesuffix(".")


def _unstyled(text: str) -> str:
    return " ".join(_STYLED.sub(r" \1 ", text).split())


def _number(text: str) -> _Number | None:
    """Reads text like "x = -1,200.5 square feet" or "5 million"."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    exponent = match["e"] or match["power"]
    value = Fraction(match["sign"] + re.sub("[, ]", "", match["digits"])) * Fraction(10) ** int(exponent or 0)
    words = (match["unit"] or "").lower().split()
    while words and words[0] in _SCALES:
        value *= _SCALES[words.pop(0)]
    if _QUALIFIER.search(" ".join(words)):
        return None
    return _Number(value, match["variable"], bool(match["percent"]) or words == ["percent"], bool(exponent))


def _spelled_out(text: str) -> str:
    """A number that has an exponent, with all its digits."""
    number = _number(_unstyled(text))
    if not number or not number.has_exponent or number.is_percentage:
        return text
    with localcontext(prec=2 * MAX_ANSWER_LENGTH):
        return format(Decimal(number.value.numerator) / number.value.denominator, "f")


def _for_parser(text: str, other: str) -> str:
    """Trailing text is dropped as a unit, so text that is none is unwrapped for the parser to see."""

    def unwrapped(styled: re.Match[str]) -> str:
        word = styled[1].strip()
        is_others_variable = len(word) == 1 and re.search(rf"(?<![a-zA-Z]){re.escape(word)}$", other)
        return f" {word} " if is_others_variable or _QUALIFIER.search(styled[1]) else styled[0]

    text = _STYLED.sub(unwrapped, text).strip()
    number = _number(_unstyled(text))
    if number and not number.is_percentage and number.value.denominator == 1 and not number.has_exponent:
        return str(number.value)
    return text
