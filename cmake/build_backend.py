"""scikit-build-core, which also asks for NVIDIA's compiler wheels if a GPU needs them.

Run as a script, it prints that requirement, for builds that pip does not isolate. With the argument ON,
the build is for other machines.
"""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

ROOT = Path(__file__).parents[1]
CHOICE = "cmake.define.HALFBYTE_CUDA"
LEAST_DRIVER = 580  # For CUDA 13. The wheels of CUDA 12 have no nvcc.
LEAST_CAPABILITY = 8


def output_of(*command):
    """None if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def usable_cards():
    """Each one's driver and architecture, such as (580, 90)."""
    lines = output_of("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    return {
        (int(driver), int(major + minor))
        for driver, major, minor in re.findall(r"^(\d+)[\d.]*, (\d+)\.(\d)$", lines or "", re.MULTILINE)
        if int(major) >= LEAST_CAPABILITY
    }


def nvcc_builds(architecture):
    flags = ["-std=c++20", "--expt-relaxed-constexpr", f"-arch=sm_{architecture}"]
    files = [f"-I{ROOT}/include", f"-I{ROOT}/src", "-c", ROOT / "cmake" / "probe.cu", "-o", os.devnull]
    return output_of("nvcc", *flags, *files) is not None


def compiler_wheels():
    """The kernels have been run as 13.0 builds them, but its headers clash with glibc 2.42 over rsqrt."""
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    return f"cuda-toolkit[cccl,cudart,nvcc]=={'13.2' if glibc >= (2, 42) else '13.0'}.*"


def missing_compiler(config_settings=None):
    choice = (config_settings or {}).get(CHOICE)
    wanted = [architecture for driver, architecture in usable_cards() if driver >= LEAST_DRIVER]
    if choice == "ON" and not wanted:  # A build for other machines, which may have the newest cards.
        wanted = [121]
    is_settled = choice == "OFF" or "CUDACXX" in os.environ or all(map(nvcc_builds, wanted))
    return [] if is_settled else [compiler_wheels()]


def get_requires_for_build_wheel(config_settings=None):
    return [*build.get_requires_for_build_wheel(config_settings), *missing_compiler(config_settings)]


def get_requires_for_build_editable(config_settings=None):
    return [*build.get_requires_for_build_editable(config_settings), *missing_compiler(config_settings)]


if __name__ == "__main__":
    print(*missing_compiler({CHOICE: sys.argv[-1]}))
