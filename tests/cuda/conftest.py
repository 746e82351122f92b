"""These tests need the CUDA toolkit, and no GPU: they compile the back end's host-side code with fakes."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Compiles a file of this folder, with more sources or flags, and returns the result's path."""
    nvcc = shutil.which("nvcc")
    assert nvcc, "nvcc is not on PATH"
    toolkit = Path(nvcc).resolve().parents[1] / "include"
    headers = [f"-I{ROOT}/include", f"-I{ROOT}/src", "-isystem", toolkit, "-isystem", toolkit / "cccl"]

    def compile_file(name, *more):
        result = tmp_path_factory.mktemp("compiled") / Path(name).stem
        flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread", *headers]
        subprocess.run(
            ["c++", *flags, Path(__file__).with_name(name), *more, "-o", result], check=True, cwd=ROOT
        )
        return result

    return compile_file
