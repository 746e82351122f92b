"""`halfbyte plan`: what a run would hold in memory, from a config alone."""

import logging
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._hub import resolve_model

GIB = 2**30
_HOST_GIB = 128
_LEAN = {
    "lean_gradients": "BF16 gradients",
    "lean_first_moment": "an 8-bit first moment",
    "lean_masters": "24-bit masters",
    "lean_second_moment": "a factored second moment",
}

_log = logging.getLogger("halfbyte")


def make_plan(
    config: Config,
    device_gib: float | None,
    host_gib: float | None,
    prompt_tokens: int,
    *,
    training: bool,
    card: str | None = None,
) -> dict[str, Any]:
    """A size that is not given is this machine's. A run on a cluster gets its first trainer's plan."""
    trainers = config.cluster.trainers if training and config.cluster.address else 0
    folder = resolve_model(config.model.path, weights=False, revision=config.model.revision)
    if card is None:
        capacity, is_stand_in = _core.machine_to_plan_for(
            folder, config.settings, training, device_gib or 0, host_gib or 0, prompt_tokens, trainers
        )
    elif (
        device_gib
        or config.native["engine"]["device"] == "cpu"
        or config.native["recipe"]["format"] == "fp32"
    ):
        raise InputError("--card names the GPU, so leave out --device-memory, --device cpu and --recipe fp32")
    else:
        capacity, is_stand_in = _core.card_capacity(card, host_gib or _HOST_GIB), False
    if is_stand_in:
        _log.warning("the model does not fit this machine, so this is the plan for an H200; see --card")
    plan = _core.plan(folder, config.settings, training, capacity, prompt_tokens, trainers)
    if training:
        warn_of_a_small_cache(config, plan)
    shrunk = plan.pop("shrunk")
    plan["quantized_to_fit"] = describe_shrinking(shrunk.sections()["recipe"]) if shrunk else None
    return plan | {"trainers": trainers, "kv_tokens": 0, "kv_room_tokens": 0} if trainers else plan


def warn_of_a_small_cache(config: Config, plan: Mapping[str, Any]) -> None:
    """Under staleness the KV cache cannot borrow the trainer's memory, which can cost more than is gained."""
    rl, engine = config.native["rl"], config.native["engine"]
    if not rl["max_staleness"] or engine["kv_tokens"] or config.cluster.address:
        return
    if plan["kv_room_tokens"] < rl["group"] * config.native["sampling"]["max_tokens"]:
        _log.warning(
            f"the KV cache has room for {plan['kv_room_tokens']:,} tokens, less than one group's longest "
            "responses, so sampling will be slow; with --max-staleness 0 it borrows the trainer's memory"
        )


def workload_of(config: Config, training: bool, longest_prompt: int = 1024) -> _core.Workload | None:
    """What `auto` must make room for. Of another machine's cards, only a cap tells the size."""
    if config.native["recipe"]["preset"] != "auto":
        return None
    address = config.cluster.address if training else ""
    if address in ("", "local"):
        capacity = _core.Capacity.free(config.settings)
    else:
        capacity = _core.Capacity(config.native["engine"]["device"] != "cpu", 2**60, 2**60)
    return _core.Workload(
        config.settings, training, capacity, longest_prompt, config.cluster.trainers if address else 0
    )


def describe_shrinking(recipe: Mapping[str, Any]) -> str:
    """What `auto` has quantized beyond the usual, so that a run fits."""
    bits = 4 if recipe["quantize_attention"] else 8 if recipe["eight_bit"] else 0
    return "every layer's MLPs in 4 bits" + (f", and attention in {bits}" if bits else "")


def describe_plan(plan: Mapping[str, Any]) -> str:
    """One line that says which plan this is."""
    lean = [words for key, words in _LEAN.items() if plan[key]]
    if plan["leaner_gradients"]:
        lean[0] = "INT8 gradients"
    parts = [f"{plan['device_bytes'] / GIB:.3g} GiB" + (" on the GPU" if plan["on_gpu"] else "")]
    if plan["offloaded_bytes"]:
        parts.append(f"{plan['offloaded_bytes'] / GIB:.3g} GiB of optimizer state on the host")
    parts.append(f"experts with {', '.join(lean)}" if lean else "FP32 optimizer state")
    if plan["shared_bytes"]:
        parts.append("the KV cache takes turns with the trainer's memory")
    if plan["recompute"] != "off":
        parts.append("activations recomputed")
    return "; ".join(parts)
