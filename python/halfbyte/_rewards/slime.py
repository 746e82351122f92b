"""The `args` and `sample` that slime gives its reward functions."""

import enum
import sys
from argparse import Namespace
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from halfbyte._rewards.batch import Batch
from halfbyte._rewards.chat_text import TemplatedChat

_TYPES_MODULE = "slime.utils.types"


class Sample(SimpleNamespace):
    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"


def provide_types() -> None:
    """Lets a reward's file import slime's `Sample`, as most do, where slime is not installed."""
    for name in ("slime", "slime.utils", _TYPES_MODULE):
        sys.modules[name] = ModuleType(name)
    vars(sys.modules[_TYPES_MODULE])["Sample"] = Sample


def arguments(batch: Batch, extra: Mapping[str, Any]) -> Namespace:
    known = {
        "hf_checkpoint": batch.state.model,
        "n_samples_per_prompt": batch.state.group_size,
        "num_rollout": batch.state.steps,
        "rollout_max_response_len": batch.state.max_tokens,
        "reward_key": None,
        "rm_type": None,
    }
    return Namespace(**{**known, **extra})


def samples(batch: Batch) -> list[Any]:
    # If the reward imported slime's own class, it compares statuses with that one's.
    kind = getattr(sys.modules.get(_TYPES_MODULE), "Sample", Sample)
    row = batch.row
    prompt: Any = row.prompt
    if isinstance(prompt[0], Mapping):
        prompt = TemplatedChat(batch.prompt_text, prompt)
    return [
        kind(
            group_index=batch.group_index,
            index=batch.group_index * batch.state.group_size + index,
            prompt=prompt,
            tokens=[*batch.prompt_tokens, *completion.tokens],
            response=completion.transcript or completion.text,
            response_length=len(completion.tokens),
            loss_mask=completion.loss_mask,
            label=row.label,
            reward=None,
            status=kind.Status.TRUNCATED if completion.truncated else kind.Status.COMPLETED,
            metadata=row.columns.get("metadata") or {},
        )
        for index, completion in enumerate(batch.completions, batch.first)
    ]
