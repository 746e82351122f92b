"""sm_120's FP4 instruction without the card: CUTLASS gives its layout, and MMA-Sim its arithmetic.

Registers are filled and read by CUTLASS's traits alone, so the twin is right only if its layout is.
"""

import ctypes
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmasim.nv_ptx import MMABlockScale

INSTRUCTION = MMABlockScale("RTX Blackwell", "m16n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3")
ROWS, COLUMNS, TERMS, BLOCK = 16, 8, 64, 16


def call(function, *arrays):
    function(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))


@pytest.fixture(scope="module")
def library(compiled):
    headers = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    return ctypes.CDLL(compiled("fp4_instruction.cpp", "-isystem", headers, "-shared", "-fPIC"))


@pytest.fixture(scope="module")
def places(library):
    """For each lane and value, its index in the operand's column-major matrix."""
    values = {"a": 32, "b": 16, "a_scales": 64, "b_scales": 64, "c": 4}
    tables = {name: np.empty((32, count), np.int32) for name, count in values.items()}
    call(library.cutlass_places, *tables.values())
    return SimpleNamespace(**tables)


def nibbles(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4


def registers(codes, scales, code_places, scale_places):
    """Each lane's bytes: its codes, and then its four scales."""
    each_terms_scale = scales.repeat(BLOCK, axis=1).T.ravel()
    own = [nibbles(codes.T.ravel()[code_places]), each_terms_scale[scale_places[:, ::BLOCK]]]
    return np.ascontiguousarray(np.hstack(own))


def twin(library, places, a, b, a_scales, b_scales, c):
    sums = np.ascontiguousarray(c.T.ravel()[places.c])
    left = registers(a, a_scales, places.a, places.a_scales)
    call(library.run_twin, left, registers(b, b_scales, places.b, places.b_scales), sums)
    result = np.empty(c.size, np.float32)
    result[places.c] = sums
    return result.reshape(COLUMNS, ROWS).T


def simulated(a, b, a_scales, b_scales, c):
    left, right = (torch.from_numpy(nibbles(codes)) for codes in (a, b))
    alpha, beta = (torch.from_numpy(scales).view(torch.float8_e4m3fn) for scales in (a_scales, b_scales))
    return INSTRUCTION(left, right.T, torch.from_numpy(c.copy()), alpha, beta.T).numpy()


def random_case(dice, scale_bytes, zero_share, sum_size):
    def codes(rows):
        is_kept = (dice.random((rows, TERMS // BLOCK)) >= zero_share).repeat(BLOCK, axis=1)
        return dice.integers(0, 16, (rows, TERMS), np.uint8) * is_kept

    scales = [dice.integers(*scale_bytes, (rows, TERMS // BLOCK), np.uint8) for rows in (ROWS, COLUMNS)]
    sums = dice.standard_normal((ROWS, COLUMNS)) * sum_size * 2.0 ** dice.integers(-12, 12, (ROWS, COLUMNS))
    return codes(ROWS), codes(COLUMNS), *scales, sums.astype(np.float32)


@pytest.mark.parametrize("scale_bytes", [(0x30, 0x40), (0x10, 0x60), (0, 0x7F), (0, 10), (0x70, 0x7F)])
@pytest.mark.parametrize(("zero_share", "sum_size"), [(0, 0), (0, 1), (0.5, 1e-6), (0.2, 1e9), (0.9, 1e-38)])
def test_the_twin_has_the_instructions_bits(library, places, scale_bytes, zero_share, sum_size):
    dice = np.random.default_rng(0)
    for _ in range(20):
        case = random_case(dice, scale_bytes, zero_share, sum_size)
        np.testing.assert_array_equal(
            twin(library, places, *case).view(np.uint32), simulated(*case).view(np.uint32)
        )


def test_terms_that_cancel_show_how_the_sum_is_cut(library, places):
    """The large blocks sum to zero, and so leave only what alignment kept of the small ones."""
    dice, inexact = np.random.default_rng(1), 0
    for _ in range(50):
        a, b, a_scales, b_scales, c = random_case(dice, (0, 0x18), 0, 1e-7)
        a[:, 16:32], b[:, 16:32] = a[:, :16] ^ 8, b[:, :16]
        a_scales[:, :2], b_scales[:, :2] = dice.integers(0x60, 0x7F, 2)
        expected = simulated(a, b, a_scales, b_scales, c)
        np.testing.assert_array_equal(twin(library, places, a, b, a_scales, b_scales, c), expected)
        a[:, :32] = 0
        inexact += np.count_nonzero(expected != simulated(a, b, a_scales, b_scales, c))
    assert inexact > 1000


@pytest.mark.parametrize("operand", ["a", "b", "a_scales", "b_scales", "c"])
def test_another_layout_would_show(library, places, operand):
    case = random_case(np.random.default_rng(2), (0x30, 0x40), 0, 1)
    wrong = SimpleNamespace(**vars(places) | {operand: np.roll(getattr(places, operand), 1, axis=0)})
    assert not np.array_equal(twin(library, wrong, *case), simulated(*case))


def test_packed_weights_load_as_the_instruction_wants_them(library, places):
    """Within a block, their terms are in the order of a quantized row's."""
    dice = np.random.default_rng(3)
    codes, scales = dice.integers(0, 16, (64, TERMS), np.uint8), dice.integers(0, 0x7F, (64, 4), np.uint8)
    loaded = np.empty((4, 32, 20), np.uint8)
    call(library.load_weights, codes, scales, loaded)
    terms = [col // BLOCK * BLOCK + library.term_of(col % BLOCK) for col in range(TERMS)]
    assert sorted(terms) == list(range(TERMS))
    ordered = codes[:, np.argsort(terms)]
    for warp, own in enumerate(loaded):
        rows = slice(ROWS * warp, ROWS * (warp + 1))
        np.testing.assert_array_equal(own, registers(ordered[rows], scales[rows], places.a, places.a_scales))


def test_the_kernels_assemble_with_the_instruction(tmp_path):
    flags = ["-std=c++20", "--expt-relaxed-constexpr", "-Iinclude", "-Isrc", "-cubin", "--keep", "--keep-dir"]
    command = [
        "nvcc",
        *flags,
        tmp_path,
        "-gencode=arch=compute_120f,code=sm_120f",
        "-o",
        tmp_path / "kernels",
    ]
    subprocess.run([*command, "src/backend/cuda/gemm/fp4.cu"], check=True, cwd=Path(__file__).parents[2])
    assert "kind::mxf4nvf4.block_scale" in (tmp_path / "fp4.ptx").read_text()
