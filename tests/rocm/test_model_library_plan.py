"""Which products go to the vendor's library, and that route on the host model, where the CPU's product stands in."""

import ctypes

import pytest
import torch
from matmul_cases import Case, assert_accurate
from test_model_gated import check_gated, operands
from wavefront_model import backends, running_on

import ops
from ops._core import compat
from ops._core.activations import ACTIVATIONS
from ops._matmul.operator import fused_matmul

MI250, MI300X, MI355X, RX7900, RX9070 = (90, 104), (94, 304), (95, 256), (110, 48), (120, 32)
VAST = 2**24  # compute units, which our few blocks would leave idle: every product goes to the library


def goes_to_library(card, shape, dtype="bfloat16", activation="prelu", *, batch=1, gated=False, tf32=False):
    probe = backends()["gfx942"].library.goes_to_library
    probe.restype = ctypes.c_bool
    code = ["float16", "bfloat16", "float32"].index(dtype)
    return probe(*card, batch, *shape, code, ACTIVATIONS[activation], gated, tf32)


@pytest.mark.parametrize("card", [MI300X, MI355X, RX7900, RX9070])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_compute_bound_products_go_to_the_library(card, dtype):
    assert all(goes_to_library(card, shape, dtype) for shape in [(4096,) * 3, (8192,) * 3, (2048, 11008, 4096)])
    assert goes_to_library(card, (4096, 14336, 4096), dtype, "silu", gated=True)


@pytest.mark.parametrize("card", [MI250, MI300X, MI355X, RX7900, RX9070])
@pytest.mark.parametrize(
    "shape", [(256, 36, 36), (1024, 640, 256), (1, 4096, 4096), (16, 14336, 4096), (2**20, 128, 64)]
)
def test_small_and_memory_bound_products_stay_fused(card, shape):
    assert not goes_to_library(card, shape)


def test_the_epilogues_pass_counts_against_the_library():
    assert not goes_to_library(MI300X, (16384, 4096, 256))
    assert goes_to_library(MI300X, (16384, 4096, 256), activation="none")


def test_matrices_that_would_leave_our_tiles_empty_go_to_the_library():
    assert goes_to_library(MI300X, (3, 1, 3), "float32", batch=2**20)


def test_tf32_counts_for_the_library_where_the_card_has_it():
    assert not goes_to_library(MI300X, (2**18, 512, 128), "float32")
    assert goes_to_library(MI300X, (2**18, 512, 128), "float32", tf32=True)


def test_gfx90a_keeps_halves_from_a_library_that_flushes_subnormals():
    chosen = [goes_to_library(MI250, (4096,) * 3, dtype) for dtype in ("float16", "bfloat16", "float32")]
    assert chosen == [False, False, True]


@pytest.fixture
def library(monkeypatch):
    """Every product takes the library plan. The CPU's products lack `out_dtype`, so they get it here."""
    for name in ("mm", "bmm", "addmm", "baddbmm"):

        def product(*tensors, out_dtype=None, function=getattr(torch, name), **options):  # noqa: B008
            return function(*(x.to(out_dtype or x.dtype) for x in tensors), **options)

        monkeypatch.setattr(torch, name, product)
    with running_on("gfx942", compute_units=VAST) as model:
        yield model
        last_plan = backends()["gfx942"].library.fusedops_last_plan
        last_plan.restype = ctypes.c_char_p
        assert last_plan() == b"\tlibrary"


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (Case(33, 20, 17, torch.float16), 1),
        (Case(33, 19, 17, torch.bfloat16, "col-offset", "strided", beta=0.5, transposed_out=True), 1),
        (Case(9, 7, 5, activation="gelu", a_batch=(3,)), 1),
        (Case(9, 7, 5, a_batch=(3,), b_batch=(3,), activation="none", bias=False, scale=0.5), 0),
        (Case(9, 7, 5, torch.float16, activation="none", bias=False, scale=0.5, float32_out=True), 0),
    ],
    ids=str,
)
def test_the_library_plan_is_right_in_at_most_one_pass(library, case, launches):
    problem = case.build()
    assert_accurate(fused_matmul(*problem), problem)
    assert library.launches == launches


def test_a_gated_product_is_one_pass_too(library):
    check_gated(operands(9, 20, 17, torch.bfloat16))
    assert library.launches == 1


def test_a_product_that_may_not_use_tf32_is_kept_from_atens_switch(library, monkeypatch):
    monkeypatch.setattr(compat, "_fp32_precision", lambda backend, switch: "tf32")
    dtypes, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b, **options: dtypes.append(a.dtype) or bmm(a, b, **options))
    problem = Case(9, 7, 5, a_batch=(2,), b_batch=(2,)).build()  # its switch is "off"
    assert_accurate(fused_matmul(*problem), problem)
    ops.matmul(problem.a, problem.b)
    assert dtypes == [torch.float64, torch.float32]
