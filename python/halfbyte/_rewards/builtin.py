"""The rewards that have names. Each returns None for a response in which it finds no answer."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from halfbyte._data.gym import import_gym
from halfbyte._errors import InputError
from halfbyte._rewards.equivalence import equivalent, value_in_sentence
from halfbyte._text.answers import (
    boxed_answer,
    final_answer,
    final_answer_parts,
    hash_answer,
    label_text,
    visible_text,
)


def math(response: str, ground_truth: Any) -> float | None:
    truths = [
        boxed_answer(text) or hash_answer(text) or final_answer(text) or text for text in _texts(ground_truth)
    ]
    parts = final_answer_parts(response)
    if not parts:
        return None
    return float(any(_is_right(parts, truth) for truth in truths))


def exact(response: str, ground_truth: Any) -> float | None:
    truths, text = _texts(ground_truth), visible_text(response)
    is_whole = response.strip() in truths and text  # A label may hold the reasoning too.
    if is_whole or text in truths or final_answer(response) in truths:
        return 1.0
    return 0.0 if text else None


def reasoning_gym(response: str, *, question: str, answer: Any, metadata: Mapping[str, Any]) -> float | None:
    """Each reasoning-gym task has its own scorer, which may give partial credit."""
    given = final_answer(response) or visible_text(response)
    if "</answer>" in response:  # Grids and programs take several lines.
        given = visible_text(response).rpartition("</answer>")[0].rpartition("<answer>")[2].strip()
    if not given:
        return None
    entry = {"question": question, "answer": answer, "metadata": metadata}
    return float(_gym_scorer(metadata["source_dataset"])(given, entry))


BUILTINS: dict[str, Callable[..., float | None]] = {
    "math": math,
    "exact": exact,
    "reasoning-gym": reasoning_gym,
}


def _is_right(parts: list[str], truth: str) -> bool:
    """Several boxes are one list, or else each says the same in another form."""
    if len(parts) > 1:
        return equivalent(", ".join(parts), truth) or all(equivalent(part, truth) for part in parts)
    return equivalent(value_in_sentence(parts[0]), value_in_sentence(truth)) or equivalent(parts[0], truth)


@cache
def _gym_scorer(task: str) -> Any:
    return import_gym().get_score_answer_fn(task)


def _texts(ground_truth: Any) -> list[str]:
    if ground_truth is None:
        raise InputError("there is no ground truth to compare with; set data.label_column")
    alternatives = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    return [label_text(alternative) for alternative in alternatives]
