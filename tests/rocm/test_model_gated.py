"""The GEMM's gated form on the host model: gate and up share each tile, half and half."""

import pytest
import torch
from matmul_cases import DTYPES, Case
from torch.nn.functional import silu
from wavefront_model import running_on

import ops
from build_support.rocm import ARCHITECTURES
from ops._matmul.accuracy import assert_within, relative_rms_error


def operands(m, n, k, dtype, **options):
    """The two weights are stored differently."""
    a, b_gate = Case(m, n, k, dtype, **options).build()[:2]
    return a, b_gate, Case(m, n, k, dtype, b_layout="row-offset", **options).build().b


def definition(a, b_gate, b_up):
    return silu(a @ b_gate) * (a @ b_up)


def assert_gated(tensors):
    expected = definition(*(tensor.double() for tensor in tensors))
    assert_within(ops.matmul_gated_silu(*tensors), expected, 1e-5 * (1 + expected.abs()))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("shape", "dtype", "threads"),
    [((5, 70, 40), torch.float16, 256), ((120, 61, 40), torch.float32, 256), ((250, 126, 70), torch.bfloat16, 512)],
)
def test_each_tile_is_one_launch(shape, dtype, threads, architecture):
    with running_on(architecture, compute_units=1) as model:
        assert_gated(operands(*shape, dtype))
    assert (model.launches, model.first_block_threads) == (1, threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_split_k(dtype):
    with running_on("gfx942", compute_units=304) as model:
        assert_gated(operands(3, 70, 700, dtype, a_batch=(2,), b_batch=(2,)))
    assert model.launches == 2


@pytest.mark.parametrize(("k", "compute_units"), [(20, 1), (700, 304)])
def test_gradients_come_from_the_kept_products(k, compute_units):
    def gradients(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in operands(9, 70, k, torch.float32)]
        return torch.autograd.grad(function(*leaves).sum(), leaves)

    with running_on("gfx942", compute_units=compute_units):
        found = gradients(ops.matmul_gated_silu, torch.float32)
    assert max(map(relative_rms_error, found, gradients(definition, torch.float64))) < 1e-6
