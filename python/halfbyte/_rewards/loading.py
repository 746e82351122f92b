"""Finds the code that a name stands for."""

import difflib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from halfbyte._data.gym import import_gym
from halfbyte._errors import InputError
from halfbyte._rewards import slime
from halfbyte._rewards.builtin import BUILTINS


def load_function(name: str) -> Callable[..., Any]:
    """The function for a built-in name, "file.py:function" or "package.module:function"."""
    if name in BUILTINS:
        if name == "reasoning-gym":
            import_gym()
        return BUILTINS[name]
    if not _split(name)[0]:
        near = difflib.get_close_matches(name.lower(), BUILTINS, n=1)
        mend = f'did you mean "{near[0]}"?' if near else f"use {', '.join(BUILTINS)} or file.py:function"
        raise InputError(f'there is no reward called "{name}"; {mend}')
    return load_named(name, "reward")


def load_named(name: str, kind: str) -> Callable[..., Any]:
    """The function or class that "file.py:name" or "package.module:name" stands for."""
    place, attribute = _split(name)
    if not place:
        raise InputError(f'there is no {kind} called "{name}"; give it as file.py:NAME')
    module = _import(place, kind)
    function = getattr(module, attribute, None)
    if not callable(function):
        members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
        own = [n for n, member in members if member.__module__ == module.__name__]
        problem = f'{place} has no function "{attribute}"' if attribute else f"{place} names no function"
        raise InputError(
            f"{problem}; write {place}:NAME with one of: {', '.join(own) or '(it defines none)'}"
        )
    return function  # type: ignore[no-any-return]


def users_traceback(error: BaseException) -> str:
    """An error in full, from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("halfbyte.", "importlib", "asyncio", "concurrent.futures")
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _split(name: str) -> tuple[str, str]:
    place, _, attribute = (name, ":", "") if name.endswith(".py") else name.rpartition(":")
    return place, attribute


def _import(place: str, kind: str) -> ModuleType:
    path = Path(place).expanduser()
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"{place}: no such {kind} file; check the path, which is taken from {Path.cwd()}")
    try:
        return _import_file(path.resolve()) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "slime":
            slime.provide_types()
            return _import(place, kind)
        raise InputError(
            f"the {kind}'s module {place} could not be imported:\n{users_traceback(error)}"
        ) from None


@cache
def _import_file(path: Path) -> ModuleType:
    """Once, so that the tools, environments and rewards of one file share its globals."""
    # The file may import its neighbours, but must not hide a module of the same name, such as math.
    sys.path.append(str(path.parent))
    name = path.stem if path.stem not in {*sys.modules, *sys.stdlib_module_names} else f"_reward_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
