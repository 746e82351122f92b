"""Text comes out the same however the tokens were grouped on their way."""

from types import SimpleNamespace

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from support import write_byte_fallback_tokenizer

from halfbyte._serve.choices import Choice
from halfbyte._text import Tokenizer


def decode(tokens):
    """Bytes, with the first space dropped as SentencePiece drops it."""
    return bytes(tokens).decode(errors="replace").removeprefix(" ")


def deltas(text, stops, size, before=b"", decode=decode):
    choice, tokens, taken = Choice(decode, stops, list(before)), list(text), []
    for first in range(0, len(tokens), size):
        part = tokens[first : first + size]
        finish = "length" if first + size >= len(tokens) else ""
        columns = {"tokens": part, "log_probs": part, "versions": part, "alternatives": []}
        taken.append(choice.take(SimpleNamespace(**columns, finish=finish, prompt_scores=[])))
        if taken[-1].finish:
            break
    return taken


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize(
    ("text", "stops", "expected", "tokens", "finish"),
    [
        ("a €5 b 🙂".encode(), [], "a €5 b 🙂", 13, "length"),
        (b"ok \xe2\x82", [], "ok \ufffd", 5, "length"),
        ("one€€two".encode(), ["€€"], "one", 9, "stop"),
        (b"aaab tail", ["aab"], "a", 4, "stop"),
        (b"x abc", ["bc", "abc"], "x ", 5, "stop"),
        (b"almost ST", ["STOP"], "almost ST", 9, "length"),
    ],
)
def test_stop_strings_and_split_characters(text, stops, expected, tokens, finish, size):
    taken = deltas(text, stops, size)
    assert "".join(delta.text for delta in taken) == expected
    assert (sum(len(delta.log_probs) for delta in taken), taken[-1].finish) == (tokens, finish)


@pytest.mark.parametrize("size", [1, 100])
def test_a_continuation_keeps_its_leading_space(size):
    assert "".join(delta.text for delta in deltas(b" world", [], size, before=b"Hello")) == " world"


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize("prompt", ["a 🙂\n", "a 🙂", "a"])
def test_under_byte_fallback_only_the_cut_character_is_lost(tmp_path, prompt, size):
    write_byte_fallback_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    taken = deltas(tokenizer.encode(" añ€🚀")[:-1], [], size, tokenizer.encode(prompt), tokenizer.decode)
    assert "".join(delta.text for delta in taken) == " añ€\ufffd"
