"""Calls a reward function as the stack that it was written for does, and checks what it returns."""

import math
import reprlib
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from halfbyte._errors import InputError
from halfbyte._rewards import slime
from halfbyte._rewards.batch import Batch, Completion
from halfbyte._rewards.chat_text import ChatText
from halfbyte._rewards.loading import load_function, users_traceback
from halfbyte._rewards.settings import Reward, name_of
from halfbyte._rewards.signature import Convention, Signature
from halfbyte._user_code import CallTimeout


class Failure(NamedTuple):
    message: str
    timed_out: bool = False


@dataclass(frozen=True)
class Score:
    value: float | None
    """None is a built-in's "no answer" and TRL's "does not apply"."""

    logged: dict[str, float | str] = field(default_factory=dict)
    """What else the function logged or returned."""


Outcome = Score | Failure
"""One function's verdict on one completion."""


class RewardFunction:
    def __init__(self, reward: Reward, extra: Mapping[str, Any]) -> None:
        self.function = load_function(reward) if isinstance(reward, str) else reward
        self.extra = extra
        self.signature = Signature.of(name_of(reward), self.function, extra)


class Call:
    """One call of a function. `start` gives its result, or what to await for it, and `finish` reads that."""

    def __init__(self, reward: RewardFunction, batch: Batch) -> None:
        self._reward, self._signature, self._batch = reward, reward.signature, batch
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def start(self) -> Any:
        leading: list[Any] = []
        offered: dict[str, Any] = {}
        match self._signature.convention:
            case Convention.PLAIN:
                leading, offered = self._plain()
            case Convention.TRL:
                offered = self._trl()
            case Convention.VERL:
                offered = self._verl(self._batch.completions[0]) | self._asked_by_name()
            case Convention.VERL_BATCH:
                each = [self._verl(completion) for completion in self._batch.completions]
                offered = {f"{name}s": [values[name] for values in each] for name in each[0]}
            case Convention.SLIME | Convention.SLIME_GROUP:
                samples = slime.samples(self._batch)
                arguments = slime.arguments(self._batch, self._reward.extra)
                leading = [arguments, samples if self._signature.takes_group else samples[0]]
        offered |= self._reward.extra
        for parameter in self._signature.parameters[: len(leading)]:
            offered.pop(parameter.name, None)
        keywords = {name: value for name, value in offered.items() if self._signature.takes(name)}
        return self._reward.function(*leading, **keywords)

    def finish(self, result: Any) -> list[Outcome]:
        size, values = len(self._batch.completions), [result]
        if self._signature.takes_group:
            values = result.tolist() if hasattr(result, "tolist") else result
            is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
            if not is_list or len(values := list(values)) != size:
                raise InputError(f"it returned {reprlib.repr(values)}; return a list of {size} numbers")
        means = {name: statistics.fmean(logged) for name, logged in self._metrics.items()}
        key = self._reward.extra.get("reward_key") or "score"
        return [
            _outcome(
                value, key, means | {name: c[index] for name, c in self._columns.items() if index < len(c)}
            )
            for index, value in enumerate(values)
        ]

    def _plain(self) -> tuple[list[Any], dict[str, Any]]:
        row, completion = self._batch.row, self._batch.completions[0]
        values = {"response": completion.text, "label": row.label, "prompt": row.prompt}
        roles = self._signature.plain_roles(row.columns)
        offered = {
            "data_source": None,
            "extra_info": {},
            **row.columns,
            "prompt": row.prompt,
            "solution_str": completion.text,
            "ground_truth": row.label,
            "completion_ids": completion.tokens,
            **{name: values[role] for name, role in roles.items()},
            **self._reward.extra,
        }
        leading = []
        for parameter in self._signature.parameters:
            if not parameter.is_positional or parameter.name not in offered:
                break
            leading.append(offered[parameter.name])
        return leading + [offered.pop(name) for name in roles if name.startswith("*")], offered

    def _trl(self) -> dict[str, Any]:
        row, completions, state = self._batch.row, self._batch.completions, self._batch.state
        chats = [self._trl_chat(completion) for completion in completions]
        columns = {"ground_truth": row.label, **row.columns}
        offered = {
            **{name: [value] * len(completions) for name, value in columns.items()},
            "prompts": [prompt for prompt, _ in chats],
            "completions": [reply for _, reply in chats],
            "completion_ids": [completion.tokens for completion in completions],
            "trainer_state": SimpleNamespace(
                global_step=state.steps_taken,
                max_steps=state.steps,
                epoch=state.epoch,
                log_history=[],
                is_local_process_zero=True,
                is_world_process_zero=True,
            ),
            "log_extra": self._log_extra,
            "log_metric": self._log_metric,
        }
        if any(completion.environment is not None for completion in completions):
            offered["environments"] = [completion.environment for completion in completions]
        return offered

    def _log_extra(self, column: Any, values: Any) -> None:
        if isinstance(values, Iterable):
            self._columns.setdefault(str(column), []).extend(values)

    def _log_metric(self, name: Any, value: Any) -> None:
        if (number := _finite(value)) is not None:
            self._metrics.setdefault(str(name), []).append(number)

    def _trl_chat(self, completion: Completion) -> tuple[Any, Any]:
        """The prompt and the completion."""
        prompt: Any = completion.prompt or self._batch.row.prompt
        reply = completion.messages or [{"role": "assistant", "content": completion.text}]
        if isinstance(prompt[0], Mapping):
            return prompt, reply
        if isinstance(prompt, str):
            system = self._batch.state.system_prompt
            chat = [{"role": "system", "content": system}] if system else []
            prompt = ChatText(prompt, [*chat, {"role": "user", "content": prompt}])
        return prompt, ChatText(completion.text, reply)

    def _verl(self, completion: Completion) -> dict[str, Any]:
        row = self._batch.row
        extra_info = row.columns.get("extra_info") or {}
        if isinstance(extra_info, Mapping):
            turns = 1 + len(completion.messages or [completion])  # verl counts the prompt as one.
            extra_info = {"num_turns": turns, "rollout_reward_scores": {}, **extra_info}
        return {
            "data_source": row.columns.get("data_source"),
            "solution_str": completion.transcript or completion.text,
            "ground_truth": row.label,
            "extra_info": extra_info,
        }

    def _asked_by_name(self) -> dict[str, Any]:
        """verl passes no columns, so one never overrides a default. A function that needs one gets it."""
        row, given = self._batch.row, ("data_source", "solution_str", "ground_truth", "extra_info")
        needed = [p.name for p in self._signature.parameters if p.is_required and p.name not in given]
        own = {"prompt": row.prompt, "completion_ids": self._batch.completions[0].tokens}
        return {name: row.columns[name] for name in needed if name in row.columns} | {
            name: value for name, value in own.items() if self._signature.names(name)
        }


def failure_of(error: BaseException) -> Failure:
    is_ours = isinstance(error, InputError | CallTimeout)
    return Failure(str(error) if is_ours else users_traceback(error), isinstance(error, CallTimeout))


def _outcome(value: Any, key: str, logged: dict[str, Any]) -> Outcome:
    number = value
    if isinstance(value, Mapping):
        number = value.get(key)
        logged |= {str(name): other for name, other in value.items() if name != key}
    if value is not None and (number := _finite(number)) is None:
        return Failure(f'it returned {reprlib.repr(value)}; return a finite number, or a dict with a "{key}"')
    kept = {name: str.__str__(v) if isinstance(v, str) else _finite(v) for name, v in logged.items()}
    return Score(number, {name: v for name, v in kept.items() if v is not None})


def _finite(value: Any) -> float | None:
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
