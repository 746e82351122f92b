"""Every setting of a run, checked. The engine owns some sections, and Python the others."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from halfbyte import _core
from halfbyte._config.schema import build_section
from halfbyte._config.sections import (
    ClusterSettings,
    EnvironmentSettings,
    EvalSettings,
    LogSettings,
    ModelSettings,
    RunSettings,
)
from halfbyte._data.settings import DataSettings
from halfbyte._errors import InputError
from halfbyte._rewards.settings import RewardSettings
from halfbyte._tools.settings import ToolSettings

Sections = dict[str, dict[str, Any]]

PYTHON_SECTIONS: dict[str, type] = {
    "model": ModelSettings,
    "data": DataSettings,
    "reward": RewardSettings,
    "environment": EnvironmentSettings,
    "tools": ToolSettings,
    "run": RunSettings,
    "eval": EvalSettings,
    "log": LogSettings,
    "cluster": ClusterSettings,
}
NATIVE_DEFAULTS: Sections = _core.Settings().sections()
KEYS = [
    *(f"{name}.{field.name}" for name, kind in PYTHON_SECTIONS.items() for field in fields(kind)),
    *(f"{name}.{key}" for name, section in NATIVE_DEFAULTS.items() for key in section),
]

_EVAL_FROM_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k")
_EVAL_FROM_DATA = ("subset", "prompt_column", "label_column")


@dataclass(frozen=True)
class Config:
    model: ModelSettings
    data: DataSettings
    reward: RewardSettings
    environment: EnvironmentSettings
    tools: ToolSettings
    run: RunSettings
    eval: EvalSettings
    log: LogSettings
    cluster: ClusterSettings

    settings: _core.Settings
    native: Sections
    """`settings`, with every field expanded."""

    given_model: str = ""
    """An adapter that was given as the model. `model.path` is then its base."""

    @classmethod
    def build(cls, given: Sections) -> "Config":
        settings = native_settings({name: given.get(name, {}) for name in NATIVE_DEFAULTS})
        if given.get("environment", {}).get("factory") or given.get("tools", {}).get("environment_factory"):
            given = given | {
                "reward": {"function": [], **given.get("reward", {})}
            }  # It has a reward of its own.
        sections: dict[str, Any] = {
            name: build_section(name, kind, given.get(name, {})) for name, kind in PYTHON_SECTIONS.items()
        }
        config = cls(**sections, settings=settings, native=settings.sections())
        config.eval_sampling()
        if not config.reward.functions and not config.has_environment:
            raise InputError('reward.function is empty; give "math", "exact" or "file.py:function"')
        if config.environment.factory and config.tools.are_used:
            raise InputError(
                "an environment with `step` answers the model itself, so it takes no tools and no "
                "environment_factory; give one or the other"
            )
        return config

    @property
    def has_environment(self) -> bool:
        return bool(self.environment.factory or self.tools.environment_factory)

    @property
    def model_name(self) -> str:
        return self.given_model or str(self.model.path)

    @property
    def has_adapter(self) -> bool:
        return bool(self.native["lora"]["rank"] or self.native["lora"]["adapter"])

    def under_recipe(self, preset: str) -> "Config":
        return self.with_settings(native_settings(self.native | {"recipe": {"preset": preset}}))

    def with_settings(self, settings: _core.Settings) -> "Config":
        return replace(self, settings=settings, native=settings.sections())

    def sections(self) -> Sections:
        """Every field, with the value that it has in effect."""
        sections = {name: dict(vars(getattr(self, name))) for name in PYTHON_SECTIONS} | self.native
        for source, keys in (("sampling", _EVAL_FROM_SAMPLING), ("data", _EVAL_FROM_DATA)):
            sections["eval"] |= {key: sections[source][key] for key in keys} | self._given_for_eval(keys)
        return sections

    def with_native(self, section: str, **values: Any) -> "Config":
        """With other values in one of the engine's sections."""
        return self.with_settings(native_settings(self.native | {section: self.native[section] | values}))

    def eval_data(self) -> DataSettings:
        own = self._given_for_eval(_EVAL_FROM_DATA)
        sources = self.data.source, self.eval.source
        is_same = all(isinstance(source, str) for source in sources) and sources[0] == sources[1]
        own["revision"] = self.data.revision if is_same else ""
        return replace(self.data, source=self.eval.source, split=self.eval.split, **own)

    def eval_sampling(self) -> _core.Sampling:
        sampling = self.native["sampling"] | self._given_for_eval(_EVAL_FROM_SAMPLING)
        try:
            return native_settings({"sampling": sampling}).sampling
        except InputError as error:
            raise InputError(str(error).replace("sampling.", "eval.", 1)) from None

    def _given_for_eval(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key in keys if (value := getattr(self.eval, key)) is not None}


def is_given(source: Any) -> bool:
    """Whether a setting that may hold a table of rows, which has no truth value, is set."""
    return not (isinstance(source, str) and not source)


def native_settings(sections: Mapping[str, Mapping[str, Any]]) -> _core.Settings:
    """Has the engine check its own sections."""
    plain = {
        name: {key: _plain(value) for key, value in section.items()} for name, section in sections.items()
    }
    return _core.Settings(json.dumps(plain, default=str))


def changed_from_preset(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of one of the engine's sections that its preset does not give."""
    preset = native_settings({name: {"preset": section["preset"]}}).sections()[name]
    return {key: value for key, value in section.items() if value != preset.get(key)}


def _plain(value: Any) -> Any:
    """What JSON cannot hold goes as text, for the engine to refuse by name."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
