"""The GEMM's gated form on the host model: gate and up share each tile, half and half."""

import pytest
import torch
from llm_support import assert_gated
from matmul_cases import DTYPES, Case, assert_accurate
from test_gated import (  # noqa: F401
    make,
    test_batches_and_their_gradients,
    test_gradients,
    test_leading_axes_that_do_not_fold,
    test_special_values,
    test_values,
    test_weights_are_read_where_they_lie,
)
from wavefront_model import on_device, running_on

import ops
from build_support.rocm import ARCHITECTURES
from ops._matmul.operator import with_preactivation
from ops._matmul.spec import Problem


def operands(m, n, k, dtype, **options):
    """The two weights are stored differently."""
    a, b_gate = Case(m, n, k, dtype, **options).build()[:2]
    return a, b_gate, Case(m, n, k, dtype, b_layout="row-offset", **options).build().b


@pytest.fixture
def device():
    """For the tests of every device that are imported above."""
    with on_device("model") as device:
        yield device


def check_gated(tensors):
    assert_gated(ops.matmul_gated_silu(*tensors), *tensors)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("shape", "dtype", "threads"),
    [((5, 70, 40), torch.float16, 256), ((120, 61, 40), torch.float32, 256), ((250, 126, 70), torch.bfloat16, 512)],
)
def test_each_tile_is_one_launch(shape, dtype, threads, architecture):
    with running_on(architecture, compute_units=1) as model:
        check_gated(operands(*shape, dtype))
    assert (model.launches, model.first_block_threads) == (1, threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_split_k(dtype):
    with running_on("gfx942", compute_units=304) as model:
        check_gated(operands(3, 70, 700, dtype, a_batch=(2,), b_batch=(2,)))
    assert model.launches == 2


def test_split_k_keeps_both_products():
    a, b_gate, b_up = operands(9, 70, 700, torch.float32)
    with running_on("gfx942", compute_units=304) as model:
        _, z, up = with_preactivation(*Problem(a, b_gate, activation="silu", b_up=b_up))
    assert model.launches == 2
    assert_accurate(z, Problem(a, b_gate))
    assert_accurate(up, Problem(a, b_up))
