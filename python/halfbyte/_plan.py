"""`halfbyte plan`: what a run would hold in memory, from a config alone."""

import logging
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._hub import resolve_model

GIB = 2**30
_H200_GIB, _HOST_GIB = 139, 128
_LEAN = {
    "lean_gradients": "BF16 gradients",
    "lean_first_moment": "an 8-bit first moment",
    "lean_masters": "24-bit masters",
    "lean_second_moment": "a factored second moment",
}

_log = logging.getLogger("halfbyte")


def make_plan(
    config: Config, device_gib: float | None, host_gib: float | None, prompt_tokens: int, *, training: bool
) -> dict[str, Any]:
    """A size that is not given is this machine's. A run on a cluster gets its first trainer's plan."""
    trainers = config.cluster.trainers if training and config.cluster.address else 0
    folder = resolve_model(config.model.path, weights=False, revision=config.model.revision)
    engine = config.native["engine"]
    asked = "cpu" if config.native["recipe"]["format"] == "fp32" else engine["device"]
    device_gib = device_gib or engine["device_memory_gib"]

    def plan_for(is_gpu: bool, device_bytes: float, host_bytes: float) -> dict[str, Any]:
        capacity = _core.Capacity(is_gpu, int(device_bytes), int(host_bytes))
        plan = _core.plan(folder, config.settings, training, capacity, prompt_tokens, trainers)
        return plan | {"trainers": trainers, "kv_tokens": 0, "kv_room_tokens": 0} if trainers else plan

    if device_gib:
        return plan_for(asked != "cpu", device_gib * GIB, (host_gib or _HOST_GIB) * GIB)
    if asked == "cuda" and not _core.gpu_is_present():
        raise InputError("this machine has no GPU to measure; give its size with --device-memory")
    free = _core.Capacity.free(config.settings)
    host = host_gib * GIB if host_gib else None
    if free.is_gpu:
        return plan_for(True, free.device_bytes, host or free.host_bytes)
    try:
        return plan_for(False, host or free.device_bytes, 0)
    except InputError as error:
        if asked == "cpu" or "short of memory" not in str(error):
            raise
    _log.warning("the model does not fit this machine, so this is the plan for an H200; see --device-memory")
    return plan_for(True, _H200_GIB * GIB, host or _HOST_GIB * GIB)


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
