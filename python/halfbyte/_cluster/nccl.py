"""Finds and configures NCCL, which trainers on GPUs open on demand."""

import os
import sys
from pathlib import Path

_NAME = "libnccl.so.2"
_LOOPBACK_ONLY = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}


def find_nccl() -> str:
    """The library of the wheel `nvidia-nccl-cu13`, or else a name for the system's loader."""
    candidates = (Path(folder, "nvidia", "nccl", "lib", _NAME) for folder in sys.path)
    return str(next((path for path in candidates if path.is_file()), _NAME))


def nccl_variables(is_local: bool) -> dict[str, str]:
    """The driver's, for trainers that lack their own. NCCL would otherwise listen on a public interface."""
    own = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    return _LOOPBACK_ONLY | own if is_local else own
