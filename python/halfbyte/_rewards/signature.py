"""Reads from a reward function's parameters whose convention it follows, and what each of them asks for."""

import enum
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from halfbyte._data.columns import LABEL_COLUMNS
from halfbyte._errors import InputError


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_RESPONSE_NAMES = _names(
    "response completion prediction pred generation reply response_str response_text completion_text "
    "predict_str generated_text model_output model_response model_answer"
)
_LABEL_NAMES = (
    *LABEL_COLUMNS,
    *_names("truth gt gold reference expected gold_answer correct_answer true_answer reference_answer"),
)
_PROMPT_NAMES = _names("question problem query instruction")
# Each of these is the response unless another name is more surely so.
_LIKELY_RESPONSE_NAMES = ("text", "output")
_POSSIBLE_RESPONSE_NAMES = ("answer", "solution", "final_answer")

_TRL_NAMES = _names("prompts completions trainer_state log_extra log_metric environments")
_SINGLE_NAMES = _names("prompt completion_ids data_source extra_info")
_VERL_BATCH_NAMES = _names("data_sources solution_strs ground_truths extra_infos")


class Convention(enum.Enum):
    PLAIN = enum.auto()
    TRL = enum.auto()
    VERL = enum.auto()
    VERL_BATCH = enum.auto()
    SLIME = enum.auto()
    SLIME_GROUP = enum.auto()


class Parameter(NamedTuple):
    name: str
    is_positional: bool
    is_required: bool
    has_own_value: bool
    """Whether its default is other than None."""


@dataclass(frozen=True)
class Signature:
    """All that is known of a function outside the process that holds it."""

    name: str
    convention: Convention
    is_async: bool
    parameters: tuple[Parameter, ...]
    takes_any_positional: bool
    takes_any_keyword: bool
    given: frozenset[str]
    """The keys of reward.args."""

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], extra: Mapping[str, Any]) -> Self:
        try:
            found = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} has no signature; wrap it in a Python function") from None
        kinds = {parameter.kind for parameter in found}
        any_positional, any_keyword = (
            inspect.Parameter.VAR_POSITIONAL in kinds,
            inspect.Parameter.VAR_KEYWORD in kinds,
        )
        parameters = tuple(
            Parameter(
                p.name,
                is_positional=p.kind is not p.KEYWORD_ONLY,
                is_required=p.default is p.empty,
                has_own_value=p.default is not p.empty and p.default is not None,
            )
            for p in found
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
        inner = unwrapped(function)
        is_async = any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))
        constants = getattr(getattr(inner, "__code__", None), "co_consts", ())
        names = [parameter.name for parameter in parameters]
        convention = _convention(names, any_keyword and not any_positional, "completions" in constants)
        return cls(name, convention, is_async, parameters, any_positional, any_keyword, frozenset(extra))

    @property
    def takes_group(self) -> bool:
        return self.convention in (Convention.TRL, Convention.VERL_BATCH, Convention.SLIME_GROUP)

    def names(self, keyword: str) -> bool:
        return any(parameter.name == keyword for parameter in self.parameters)

    def takes(self, keyword: Any) -> bool:
        return self.names(keyword) or (self.takes_any_keyword and isinstance(keyword, str))

    def missing_columns(self, columns: Collection[str]) -> list[str]:
        """The parameters that would get no value. Refuses a function whose parameters are ambiguous."""
        supplied = {"ground_truth", *self.given, *columns}
        match self.convention:
            case Convention.TRL:
                supplied |= {"completion_ids", *_TRL_NAMES} - {"environments"}
            case Convention.VERL_BATCH:
                supplied |= {*_VERL_BATCH_NAMES}
            case Convention.SLIME | Convention.SLIME_GROUP:
                supplied = {*self.given, *(parameter.name for parameter in self.parameters[:2])}
            case Convention.VERL:
                supplied |= {"solution_str", *_SINGLE_NAMES}
            case Convention.PLAIN:
                supplied |= {*_SINGLE_NAMES, *self.plain_roles(columns)}
        return [p.name for p in self.parameters if p.is_required and p.name not in supplied]

    def plain_roles(self, columns: Collection[str]) -> dict[str, str]:
        """Which parameters get the response, the label and the prompt. Those for *args start with "*"."""
        return _plain_roles(self, frozenset(p.name for p in self.parameters if p.name in columns))


def unwrapped(function: Callable[..., Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _convention(names: list[str], takes_only_keywords: bool, mentions_completions: bool) -> Convention:
    if "completions" in names:
        return Convention.TRL
    if "solution_str" in names:
        return Convention.VERL
    if "solution_strs" in names:
        return Convention.VERL_BATCH
    if names[:2] == ["args", "sample"]:
        return Convention.SLIME
    if names[:2] == ["args", "samples"]:
        return Convention.SLIME_GROUP
    has_trl_name = any(name in _TRL_NAMES for name in names)
    if has_trl_name and takes_only_keywords and "response" not in names:
        return Convention.TRL
    if any(name in (*_RESPONSE_NAMES, *_LIKELY_RESPONSE_NAMES) for name in names):
        return Convention.PLAIN
    # TRL passes all by keyword, so a function may leave the completions to its **kwargs.
    has_no_response = all(name in _LABEL_NAMES and name not in _POSSIBLE_RESPONSE_NAMES for name in names)
    if takes_only_keywords and (has_no_response or mentions_completions or names[0] == "completion_ids"):
        return Convention.TRL
    return Convention.TRL if has_trl_name else Convention.PLAIN


@functools.cache
def _plain_roles(signature: Signature, columns: frozenset[str]) -> dict[str, str]:
    """Known names bind by name. The others take what is left: the response, and then the label."""
    free = [p for p in signature.parameters if p.name not in (*_SINGLE_NAMES, *signature.given)]
    roles = {p.name: "prompt" for p in free if p.name in _PROMPT_NAMES and p.name not in columns}
    free = [p for p in free if p.name not in _PROMPT_NAMES]
    response = _response_parameter(signature, free, columns)
    roles[response or "*response"] = "response"
    free = [p for p in free if p.name != response]

    if label := _label_parameter(free, columns):
        roles[label] = "label"
    elif signature.takes_any_positional and not any(p.is_positional for p in free):
        roles["*label"] = "label"
    return roles


def _label_parameter(free: list[Parameter], columns: frozenset[str]) -> str | None:
    """In f(response, tests), the second parameter asks for a column and not for the label."""
    eligible = {p.name for p in free if p.name in LABEL_COLUMNS or p.name not in columns}
    named = [name for name in _LABEL_NAMES if name in eligible]
    for first in free[:1]:
        wants_a_value = first.is_required or not (named or first.has_own_value)
        if first.is_positional and first.name not in columns and wants_a_value:
            return first.name
    return named[0] if named else None


def _response_parameter(signature: Signature, free: list[Parameter], columns: frozenset[str]) -> str | None:
    """None stands for *args."""
    candidates = [
        p
        for p in free
        if p.is_positional and (p.name not in _LABEL_NAMES or p.name in _POSSIBLE_RESPONSE_NAMES)
    ]
    if named := [p.name for p in free if p.name in _RESPONSE_NAMES]:
        # In f(text, completion), a column "completion" is the reference that the text is compared with.
        leading = [p.name for p in candidates[:1] if p.name not in (*columns, *_LABEL_NAMES)]
        return leading[0] if leading and named[0] in columns else named[0]
    if not candidates:
        if signature.takes_any_positional:
            return None
        raise InputError(
            f"the reward {signature.name} takes no response; define it as f(response, ground_truth)"
        )
    first, *later = candidates
    rivals = [p.name for p in later if not p.has_own_value and p.name not in (*columns, *_LABEL_NAMES)]
    if first.name in _LIKELY_RESPONSE_NAMES or first.name not in (*columns, *_LABEL_NAMES) or not rivals:
        return first.name
    if rivals[0] in _LIKELY_RESPONSE_NAMES:
        return rivals[0]
    raise InputError(
        f'the reward {signature.name} is ambiguous: either "{first.name}" or "{rivals[0]}" could be the '
        "response; name that parameter response"
    )
