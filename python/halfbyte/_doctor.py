"""`halfbyte doctor`: what a bug report needs, and what to do about each problem."""

import contextlib
import platform
import re
from pathlib import Path
from typing import Any

import halfbyte
from halfbyte import _core
from halfbyte._errors import InputError

_GIB = 2**30
_REPORT = "please report it, with all of this output"


def diagnose(settings: _core.Settings, pin_gib: float) -> dict[str, Any]:
    """Opens the device as a run would. Whatever fails goes under "problems"."""
    gpu = _core.Gpu.find()
    report: dict[str, Any] = {
        "halfbyte_version": halfbyte.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "compiler": _core.COMPILER,
        "cuda_build": _core.CUDA_BUILD or None,
        "cpu": _first_match("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cpu_kernels": _core.cpu_kernel_families(),
        "card": f"{gpu.name} (sm_{gpu.major}{gpu.minor})" if gpu.name else None,
        "driver": _driver(gpu),
    }
    # A machine with no driver is a CPU machine, and nothing is wrong with it.
    problems = [gpu.fault] if gpu.has_driver and gpu.fault else []
    try:
        examination = _core.Examination(settings)
        problems += examination.warnings
        report |= _examine(examination, pin_gib, problems)
    except (InputError, RuntimeError) as error:
        problems = [*(known for known in problems if known not in str(error)), str(error)]
    return report | {"problems": problems}


def _examine(device: _core.Examination, pin_gib: float, problems: list[str]) -> dict[str, Any]:
    capacity = device.capacity
    found: dict[str, Any] = {
        "device": device.device,
        "gpu_kernels": device.gpu_kernels or None,
        "free_bytes": capacity.device_bytes,
    }
    if capacity.is_gpu and not capacity.is_integrated:
        # Pinned pages cannot be given up, so the probe leaves the system a tenth.
        wanted = min(int(pin_gib * _GIB), capacity.host_bytes // 10 * 9)
        pinned = device.pin(wanted)
        found |= {"host_free_bytes": capacity.host_bytes, "pinned_bytes": pinned, "pin_tried_bytes": wanted}
        if pinned < wanted:
            mend = f"host_memory_gib to {pinned / _GIB:g}" if pinned else "offload to off"
            problems.append(
                f"the driver pins only {pinned / _GIB:g} GiB of host memory, where optimizer state that does "
                f"not fit the GPU goes; set engine.{mend}"
            )
    try:
        device.self_check()
    except (InputError, RuntimeError) as error:
        problems.append(f"the self-check failed: {error}; {_REPORT}")
        return found | {"self_check": "failed"}
    return found | {"self_check": "passed"}


def _driver(gpu: _core.Gpu) -> str | None:
    if not gpu.has_driver:
        return None
    # WSL2 has no such file.
    release = _first_match("/proc/driver/nvidia/version", r"\s(\d+\.\d+[\d.]*)\s")
    cuda = f"for CUDA {gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}"
    return f"{release}, {cuda}" if release else cuda


def _first_match(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None
