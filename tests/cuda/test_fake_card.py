"""Cards, builds and hosts that are not at hand, as faults injected into the CUDA runtime."""

import subprocess

import pytest


@pytest.fixture(scope="module")
def opened(compiled):
    sources = [f"src/backend/cuda/{name}.cpp" for name in ("context", "host_memory")]
    program = compiled("fake_card.cpp", *sources, "-ffunction-sections", "-Wl,--gc-sections")
    return lambda capability, code, asked="", host="linux": subprocess.check_output(
        [program, str(capability), code, asked, host], text=True
    )


@pytest.mark.parametrize(
    ("capability", "code", "asked", "kernels"),
    [
        (90, "hopper", "", "hopper"),
        (90, "plain", "", "portable"),  # Built for sm_90, in which Hopper's kernels are empty.
        (90, "plain", "hopper", "portable"),
        (90, "hopper", "portable", "portable"),
        (90, "hopper", "fp4-emulated", "fp4-emulated"),
        (80, "plain", "hopper", "portable"),
        (100, "plain", "", "portable"),
        (120, "fp4", "", "fp4"),
        (121, "fp4", "fp4", "fp4"),
        (120, "plain", "", "portable"),
    ],
)
def test_kernels_are_chosen_by_what_the_code_has(opened, capability, code, asked, kernels):
    assert opened(capability, code, asked) == kernels


@pytest.mark.parametrize(
    ("capability", "code", "asked", "words"),
    [
        (89, "none", "", "no kernels for Fake (sm_89)"),
        (100, "plain", "fp4", "need sm_120 or sm_121"),
        (120, "plain", "fp4", "this build has no fp4 kernels"),
        (90, "hopper", "avx2", 'no "avx2" kernels'),
    ],
)
def test_kernels_that_cannot_run_are_refused(opened, capability, code, asked, words):
    assert words in opened(capability, code, asked)


def test_memory_is_pinned_where_the_gpu_would_see_our_pages_elsewhere(opened):
    assert opened(89, "plain", host="wsl2") == "portable"
    assert "cannot pin 1 MiB of host memory (out of memory)" in opened(89, "plain", host="wsl2-full")
