"""Reinforcement learning of language models in 4-bit floating point."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from halfbyte._errors import InputError

__all__ = ["InputError", "Learner", "Policy", "quantize", "rewards", "train"]

if _TYPE_CHECKING:
    from halfbyte import rewards
    from halfbyte._learner import Learner
    from halfbyte._policy import Policy
    from halfbyte._quantize import quantize
    from halfbyte._training.train import train

    __version__: str
else:
    # Names load on first use, so that `halfbyte --help` and reward workers start quickly.
    _HOMES = {"Learner": "_learner", "Policy": "_policy", "quantize": "_quantize", "train": "_training.train"}

    def __getattr__(name: str) -> object:
        if name == "rewards":
            return _import_module("halfbyte.rewards")
        if name == "__version__":
            return _import_module("importlib.metadata").version("halfbyte")
        if name in _HOMES:
            return getattr(_import_module(f"halfbyte.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
