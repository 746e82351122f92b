"""Reads a run's TOML, and writes the config.toml from which a run can be repeated or resumed."""

import glob
import json
import logging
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

_log = logging.getLogger("halfbyte")

_PYTHON_OBJECT = "<given from Python: "
_REWARD_KEYS_OF_0_1 = {"function", "weights", "args", "timeout", "workers"}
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


def read_toml(path: str | os.PathLike[str], *, warn: bool = False) -> dict[str, Any]:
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
    if "format_version" in document and _drop_unused_reward(document) and warn:
        _log.warning(
            f"{path} is from version 0.1, which ignored a reward beside an environment; that reward "
            "counts only if you give it again, as with --reward"
        )
    version = document.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Halfbyte"
        )
    return document


def _drop_unused_reward(saved: dict[str, Any]) -> bool:
    """Version 0.1 saved one beside an environment. Returns whether it was the user's, and not the default."""
    reward, environment = saved.get("reward"), saved.get("environment")
    if not (isinstance(environment, dict) and environment.get("factory") and isinstance(reward, dict)):
        return False
    is_default = reward.get("function") == "math"  # One that counts is saved in a list.
    if is_default or set(reward) == _REWARD_KEYS_OF_0_1:
        reward |= {"function": [], "weights": []}
        return not is_default
    return False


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
