"""Reads a run's TOML, and writes the config.toml from which a run can be repeated or resumed."""

import glob
import json
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from halfbyte._config.config import Config, Sections
from halfbyte._data.sources import are_names
from halfbyte._errors import InputError
from halfbyte._records import FORMAT_VERSION
from halfbyte._text import read_text

_PYTHON_OBJECT = "<given from Python: "
_PATHS = (
    "model.path",
    "model.teacher",
    "lora.adapter",
    "data.source",
    "eval.source",
    "reward.function",
    "environment.factory",
    "tools.functions",
    "tools.environment_factory",
)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        # In ASCII, a curly quote or a no-break space shows for what it is.
        raise InputError(
            f"{path} is not valid TOML: {error}" + (f", in {line[:200]!a}" if line else "")
        ) from None
    if "format_version" in document:
        _drop_unused_default_reward(document)
    version = document.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Halfbyte"
        )
    return document


def _drop_unused_default_reward(saved: dict[str, Any]) -> None:
    """The first release saved an unused "math" beside an environment. One that counts is saved in a list."""
    reward, environment = saved.get("reward"), saved.get("environment")
    has_environment = isinstance(environment, dict) and environment.get("factory")
    if has_environment and isinstance(reward, dict) and reward.get("function") == "math":
        del reward["function"]
        reward.pop("weights", None)


def check_restorable(sections: Sections) -> None:
    """Refuses the stand-in that a saved config holds for a function or for rows in memory."""
    for name, section in sections.items():
        for key, value in section.items():
            if _has_stand_in(value):
                raise InputError(
                    f"{name}.{key} was a Python object when this config was saved; give it again, "
                    "in hb.train or as a file"
                )


def saved_sections(config: Config) -> Sections:
    """The config as plain values, with local paths made absolute."""
    sections = config.sections()
    sections["run"]["out"] = os.path.abspath(config.run.out)
    if config.environment.factory:
        sections["reward"]["function"] = config.reward.functions
    for path in _PATHS:
        name, key = path.split(".")
        value = sections[name][key]
        is_rows = key == "source" and isinstance(value, list | tuple) and not are_names(list(value))
        if key == "environment_factory" and isinstance(value, Mapping):
            sections[name][key] = {kind: _located(factory) for kind, factory in value.items()}
        else:
            sections[name][key] = _stand_in(value) if is_rows else _located(value)
    return {name: _plain(section) for name, section in sections.items()}


def check_storable(config: Config) -> None:
    """TOML holds only Unicode, which a path or an argument from another locale may not be."""
    for name, section in saved_sections(config).items():
        for key, value in section.items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise InputError(f"{name}.{key} is {value!a}, which is not UTF-8; change it") from None


def to_toml(sections: Sections) -> str:
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **sections})


def _has_stand_in(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_stand_in, value.values() if isinstance(value, dict) else value[:100]))
    return isinstance(value, str) and value.startswith(_PYTHON_OBJECT)


def _stand_in(value: Any) -> str:
    return f"{_PYTHON_OBJECT}{getattr(value, '__name__', type(value).__name__)}>"


def _located(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_located(item) for item in value]
    if not isinstance(value, str | os.PathLike):
        return _stand_in(value)
    text = os.fspath(value)
    file, colon, function = text.rpartition(":") if ".py:" in text else (text, "", "")
    path = os.path.expanduser(file)
    is_local = text not in ("math", "exact") and (os.path.exists(path) or glob.glob(path))
    return os.path.abspath(path) + colon + function if is_local else text


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float) else _stand_in(value)
