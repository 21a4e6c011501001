"""The matrix-core GEMM's source on the host model of each architecture."""

import ctypes
from itertools import product

import pytest
import torch
from matmul_cases import CASES, DTYPES, Case, assert_accurate
from wavefront_model import FOLDER, WRONG_LAYOUT, backends, running_on

import ops
from build_support.rocm import ARCHITECTURES
from ops._matmul.accuracy import reference, relative_rms_error
from ops._matmul.operator import fused_matmul, with_preactivation
from ops._native.backends import Kernel

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def check(case):
    problem = case.build()
    assert_accurate(fused_matmul(*problem), problem)


@each_architecture
@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_cases(case, architecture):
    with running_on(architecture):
        check(case)


@each_architecture
@pytest.mark.parametrize(
    ("case", "threads"),
    [
        (Case(250, 243, 150, torch.float16, "row", "row"), 512),
        (Case(243, 250, 130, torch.bfloat16, "col", "col", transposed_out=True, beta=0.5), 512),
        (Case(125, 122, 170, torch.float32, "col", "row"), 256),
        (Case(122, 125, 170, torch.bfloat16, "row-offset", "strided"), 256),
    ],
    ids=str,
)
def test_large_tiles_with_ragged_edges(case, threads, architecture):
    with running_on(architecture, compute_units=1) as model:
        check(case)
    assert (model.launches, model.first_block_threads) == (1, threads)


@pytest.mark.parametrize("case", [Case(200, 300, 8, torch.float16), Case(170, 130, 8, a_batch=(3,), b_batch=(3,))])
def test_block_order_reaches_every_tile(case):
    with running_on("gfx942", compute_units=304):
        check(case)


@each_architecture
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", [(3, 70, 700), (70, 3, 700)])
def test_split_k_is_right_and_repeatable(shape, dtype, architecture):
    problem = Case(*shape, dtype, beta=2.0, a_batch=(2,), b_batch=(2,)).build()
    with running_on(architecture, compute_units=304) as model:
        out, z = with_preactivation(*problem)
        assert model.launches == 2
        assert torch.equal(out, fused_matmul(*problem))
    assert_accurate(out, problem)
    assert_accurate(z, problem._replace(activation="none"))


@pytest.mark.parametrize("transposed", [False, True])
def test_keeps_the_preactivation(transposed):
    problem = Case(70, 75, 20, torch.float16, transposed_out=transposed).build()
    with running_on("gfx1201"):
        out, z = with_preactivation(*problem)
    assert_accurate(out, problem)
    assert_accurate(z, problem._replace(activation="none"))


@each_architecture
@pytest.mark.parametrize(("dtype", "side"), list(product(DTYPES, "ab")))
def test_subnormal_inputs_count(dtype, side, architecture):
    problem = Case(20, 20, 40, dtype, activation="none", bias=False, float32_out=True).build()
    small, large = (problem.a, problem.b) if side == "a" else (problem.b, problem.a)
    small *= torch.finfo(dtype).tiny / 16
    large *= 2.0 ** (10 if dtype == torch.float16 else 100)
    with running_on(architecture):
        assert_accurate(fused_matmul(*problem), problem)


@each_architecture
@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_stay_in_their_row_and_column(dtype, architecture):
    problem = Case(21, 35, 45, dtype).build()
    problem.a[3, 44], problem.a[20, 0], problem.b[7, 34] = torch.inf, torch.nan, -torch.inf
    with running_on(architecture):
        assert_accurate(fused_matmul(*problem), problem)


def test_float32_error_does_not_grow_with_k():
    problem = Case(8, 8, 16384, activation="none", bias=False).build()
    with running_on("gfx1100", compute_units=1):
        assert relative_rms_error(fused_matmul(*problem), reference(problem)) < 5e-7


def test_first_use_check_passes_on_right_kernels():
    with running_on("gfx942") as model:
        for kernel in Kernel.instances:
            if kernel.name in ("matmul", "epilogue_backward", "elementwise"):
                before = model.launches
                kernel.trial(torch.device("cpu"))
                assert model.launches > before


def test_a_launch_reports_its_own_error_only():
    # The model's hipGetLastError always has another library's error to report.
    with running_on("gfx942") as model:
        assert ops.tanh(ops.matmul(torch.zeros(2, 2), torch.zeros(2, 2))).tolist() == [[0, 0], [0, 0]]
        model.refuses_launches = True
        with pytest.raises(RuntimeError, match="invalid launch configuration"):
            ops.matmul(torch.zeros(2, 2), torch.zeros(2, 2))


def test_catches_a_wrong_lane_layout():
    with running_on(WRONG_LAYOUT), pytest.raises(AssertionError, match="elements are wrong"):
        check(Case(16, 16, 16, torch.float16))


def test_first_use_check_catches_a_wrong_lane_layout(monkeypatch):
    monkeypatch.setattr(backends()[WRONG_LAYOUT], "checks_itself", True)
    with running_on(WRONG_LAYOUT), pytest.raises(RuntimeError, match="failed its first-use check"):
        ops.matmul(torch.ones(2, 2), torch.ones(2, 2))


@pytest.mark.parametrize("file", ["gemm_kernel_hip.h", "tile_writer_hip.h"])
def test_catches_each_missing_barrier(file):
    with running_on("gfx942", compute_units=1) as model:
        source = (FOLDER / "hip/rocm" / file).read_text().splitlines()
        barriers = [number for number, line in enumerate(source, 1) if "__syncthreads()" in line]
        assert len(barriers) == 2
        for model.dropped_barrier in barriers:
            with pytest.raises(AssertionError, match="elements are wrong"):
                check(Case(128, 128, 128, torch.float16))


def test_sanitizer_guards_the_ends_of_tensors():
    backends()
    tensor = torch.empty(7, dtype=torch.float16)
    is_poisoned = ctypes.CDLL(None)["__asan_address_is_poisoned"]
    assert [is_poisoned(ctypes.c_void_p(tensor.data_ptr() + byte)) for byte in (-1, 0, 13, 14)] == [1, 0, 0, 1]
