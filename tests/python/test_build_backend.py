"""Which toolkit builds the CUDA back end, and for which cards. Scripts stand in for nvidia-smi and nvcc."""

import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CMAKE_FOLDER = Path(__file__).parents[2] / "cmake"
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")


def smi(*lines, status=0):
    return "".join(f"echo '{line}'\n" for line in lines) + f"exit {status}"


def nvcc(release, lacks="nothing"):
    return f"""case "$*" in
    --version) echo 'Cuda compilation tools, release {release}, V{release}.1';;
    *{lacks}*) echo 'nvcc fatal : Unsupported {lacks}' >&2; exit 1;;
    esac"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the given scripts the only programs on PATH."""

    def write(**scripts):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDACXX", raising=False)
        for name, script in scripts.items():
            program = tmp_path / name.replace("smi", "nvidia-smi")
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)

    return write


@pytest.fixture(scope="module")
def backend():
    spec = importlib.util.spec_from_file_location("build_backend", CMAKE_FOLDER / "build_backend.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


H100 = "580.65.06, 9.0"


@pytest.mark.parametrize(
    ("programs", "is_fetched"),
    [
        ({"smi": smi(H100)}, True),
        ({"smi": smi("580.65.06, 7.5", H100)}, True),
        ({"smi": smi(H100), "nvcc": nvcc("12.0", lacks="probe.cu")}, True),
        ({"smi": smi(H100), "nvcc": nvcc("12.4", lacks="sm_120")}, False),
        ({"smi": smi(H100, "580.65.06, 12.0"), "nvcc": nvcc("12.4", lacks="sm_120")}, True),
        ({"smi": smi("580.65.06, 12.1"), "nvcc": nvcc("12.8", lacks="sm_121")}, True),
        ({"smi": smi("570.86.15, 9.0")}, False),
        ({"smi": smi("580.65.06, 7.5")}, False),
        ({"smi": smi(H100, status=9)}, False),
        ({}, False),
    ],
)
def test_the_compiler_is_fetched_only_for_a_gpu_that_lacks_one(backend, install, programs, is_fetched):
    install(**programs)
    assert bool(backend.missing_compiler()) == is_fetched


def test_a_build_for_other_machines_fetches_one_too(backend, install):
    install()
    assert backend.missing_compiler({"cmake.define.HALFBYTE_CUDA": "ON"})


@pytest.mark.parametrize(("glibc", "toolkit"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2")])
def test_the_compiler_suits_the_c_library(backend, monkeypatch, glibc, toolkit):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert backend.compiler_wheels().endswith(f"=={toolkit}.*")


@pytest.fixture
def choose(tmp_path):
    """What the build makes of these architectures: its targets, or why it has none."""

    def run(given="", candidates="nvcc"):
        (tmp_path / "choose.cmake").write_text(f"""
            cmake_minimum_required(VERSION 3.25)
            include({CMAKE_FOLDER}/toolkit.cmake)
            halfbyte_wanted_architectures(wanted "{given}")
            if(wanted)
              halfbyte_find_toolkit(found "${{wanted}}" "{candidates}")
            endif()
            message("${{found_TARGETS}}${{found_FAULTS}}")""")
        return subprocess.run(
            [CMAKE, "-P", tmp_path / "choose.cmake"], capture_output=True, text=True
        ).stderr.strip()

    return run


@pytest.mark.parametrize(
    ("given", "release", "targets"),
    [
        ("90", "13.0", "90a"),
        ("sm_90, 8.9 90a", "13.0", "90a;89"),
        ("120;121", "12.9", "120f"),
        ("120", "12.8", "120a"),
        ("all", "13.0", "80;89;90a;100;120f;ptx"),
    ],
)
def test_architectures_get_the_suffixes_that_their_kernels_need(install, choose, given, release, targets):
    install(nvcc=nvcc(release))
    assert choose(given) == targets


def test_an_architecture_without_bf16_is_refused(choose):
    assert '"75" is no architecture from 80 on' in choose("75")


@pytest.mark.parametrize(
    ("script", "targets"),
    [
        (smi("7.5", "12.0", "8.6"), "120f;86"),
        (smi("Failed to initialize NVML: mismatch", "NVML library version: 580.95", status=18), ""),
        (smi("NVML library version: 580.95"), ""),
        (smi("[N/A]"), ""),
    ],
)
def test_only_a_card_counts_as_one(install, choose, script, targets):
    install(smi=script, nvcc=nvcc("13.0"))
    assert choose() == targets


def test_a_toolkit_that_fails_gives_way_or_is_named(install, choose):
    install(nvcc=nvcc("12.4", lacks="sm_120"), newer=nvcc("13.0"))
    assert choose("120", "nvcc;missing;newer") == "120f"
    said = choose("120")
    assert "12.9 for Blackwell" in said and "(CUDA 12.4): nvcc fatal : Unsupported sm_120" in said
