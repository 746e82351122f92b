"""The [data] section of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfbyte._errors import InputError


@dataclass(frozen=True)
class DataSettings:
    """Where the prompts come from and how they become tokens. Empty text means "not set"."""

    source: str | os.PathLike[str] | Sequence[Any] = ""
    """A file, folder, glob, hub id or "reasoning-gym:TASK"; a list of those; or a list of rows."""

    split: str = "train"
    """Which files of a folder or a hub dataset to read."""

    subset: str = ""
    """The config or subfolder of a dataset that has several."""

    revision: str = ""
    """A hub dataset's branch, tag or commit."""

    prompt_column: str = ""
    """Recognized by name when not set. Dots reach into nested columns."""

    label_column: str = ""
    """Likewise, as in "reward_model.ground_truth"."""

    system_prompt: str = ""
    """Opens every chat that has no system message of its own."""

    prompt_suffix: str = ""
    """Appended to each prompt's last user turn, for instance to ask for a boxed answer."""

    use_chat_template: bool = True
    """Turn off for prompts that are already formatted."""

    template_args: Mapping[str, Any] = field(default_factory=dict)
    """Variables of the chat template, such as `enable_thinking` and `tools`."""

    max_prompt_tokens: int = 0
    """Longer prompts are left out, never cut. 0 keeps all."""

    task_args: Mapping[str, Any] = field(default_factory=dict)
    """The configuration of a reasoning-gym task, such as `size` and `seed`."""

    def __post_init__(self) -> None:
        if self.max_prompt_tokens < 0:
            raise InputError(f"data.max_prompt_tokens is {self.max_prompt_tokens}; use 0 for no limit")
