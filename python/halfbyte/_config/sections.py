"""The sections that Python owns, but for [data] and [reward]. docs/settings.md describes them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from halfbyte._errors import InputError

_MOST = 2**30
_Count = Annotated[int, Meta(ge=0, le=_MOST)]
_Several = Annotated[int, Meta(ge=1, le=4096)]

COMMANDS = {"rl": "train", "sft": "sft", "distill": "distill"}
"""The command of each `run.method`."""


@dataclass(frozen=True)
class ModelSettings:
    path: str | os.PathLike[str] = ""
    revision: str = ""
    random_weights: bool = False
    teacher: str | os.PathLike[str] = ""


@dataclass(frozen=True)
class EnvironmentSettings:
    factory: str | Callable[..., Any] = ""
    args: Mapping[str, Any] = field(default_factory=dict)
    timeout: Annotated[float, Meta(ge=0.001, le=86400)] = 300.0


@dataclass(frozen=True)
class RunSettings:
    out: str | os.PathLike[str] = ""
    method: str = "rl"
    epochs: Annotated[float, Meta(ge=0, le=_MOST)] = 0
    save_checkpoints: bool = True
    save_every: _Count = 0
    save_minutes: Annotated[float, Meta(ge=0, le=_MOST)] = 15.0
    keep_checkpoints: Annotated[int, Meta(ge=1, le=_MOST)] = 2
    keep_best: bool = False
    save_model: bool = True

    def __post_init__(self) -> None:
        if self.method not in COMMANDS:
            raise InputError(f"run.method is {self.method!r:.40}; it must be one of {', '.join(COMMANDS)}")

    @property
    def measure(self) -> str:
        """The figure that says how a step or an evaluation went."""
        return "reward" if self.method == "rl" else "loss"


@dataclass(frozen=True)
class EvalSettings:
    """The fields that default to None follow [sampling] or [data]."""

    source: Any = ""
    split: str = "test"
    subset: str | None = None
    prompt_column: str | None = None
    label_column: str | None = None
    limit: _Count = 0
    every: _Count = 0
    at_start: bool = True
    samples: _Several = 1
    pass_reward: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class LogSettings:
    progress: bool = True
    samples: _Count = 1
    tensorboard: bool = False
    wandb_project: str = ""


@dataclass(frozen=True)
class ClusterSettings:
    address: str = ""
    samplers: _Several = 1
    trainers: _Several = 1
    timeout: Annotated[float, Meta(ge=2, le=86400)] = 120.0
    max_restarts: _Count = 3

    def __post_init__(self) -> None:
        if "://" in self.address:
            raise InputError(
                f"cluster.address is {self.address}; run on one of the cluster's machines, and give "
                "HOST:PORT, auto or local. Ray Client and the job server's address are not supported"
            )
