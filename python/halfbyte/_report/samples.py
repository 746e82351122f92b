"""Prepares the groups of samples.jsonl to be read. Texts are shortened so that all steps fit in one page."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

_CHARACTERS_FOR_A_RUN = 4_000_000
_SHORTEST_TEXT, _LONGEST_TEXT = 200, 4000


@dataclass(frozen=True)
class ShownRollout:
    reward: Any
    details: dict[str, Any]
    """The parts of its reward, its turns and so on."""

    text: str


@dataclass(frozen=True)
class ShownGroup:
    prompt: str
    truth: str | None
    rollouts: list[ShownRollout]


def groups_by_step(
    rows: Iterable[Mapping[str, Any]], rollouts: int, whole_steps: Collection[int]
) -> dict[int, list[ShownGroup]]:
    """`rollouts` is about how many the rows hold. Those of `whole_steps` are not shortened."""
    limit = min(max(_CHARACTERS_FOR_A_RUN // max(rollouts, 1), _SHORTEST_TEXT), _LONGEST_TEXT)
    steps: dict[int, list[ShownGroup]] = {}
    for row in rows:
        steps.setdefault(row["step"], []).append(_shown(row, None if row["step"] in whole_steps else limit))
    return steps


def show_value(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
    )


def _shown(row: Mapping[str, Any], limit: int | None) -> ShownGroup:
    lists = {name: value for name, value in row.items() if isinstance(value, list)}
    parts = [name for name in lists if name.startswith("reward/")]
    names = [*(parts if len(parts) > 1 else []), "turns", "tool_calls", "tool_errors", "truncated"]
    rollouts = []
    for index, (reward, text) in enumerate(
        zip(lists.get("rewards", repeat("")), lists.get("completions", []), strict=False)
    ):
        values = {name: lists[name][index] for name in names if index < len(lists.get(name, []))}
        details = {
            name.removeprefix("reward/"): _text(value, limit) if isinstance(value, str) else value
            for name, value in values.items()
            if value is not None and value is not False
        }
        rollouts.append(ShownRollout(reward, details, _text(text, limit)))
    truth = None if row.get("ground_truth") is None else _text(row["ground_truth"], limit)
    return ShownGroup(_text(row.get("prompt"), limit), truth, rollouts)


def _text(value: Any, limit: int | None) -> str:
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        value = "\n\n".join(
            f"{message.get('role')}: {show_value(message.get('content'))}" for message in value
        )
    text = show_value(value)
    if limit is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
