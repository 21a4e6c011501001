import pytest
import torch
import torch.nn.functional as F
from llm_support import (
    DTYPES,
    assert_gated,
    assert_gradients_close,
    expected_and_bound,
    maker,
    plans_with_each_option,
)

import ops
from ops import planner
from ops._matmul.accuracy import assert_within
from ops._matmul.cases import LAYOUTS, lay_out
from ops._matmul.operator import with_preactivation
from ops._matmul.spec import Problem


@pytest.fixture
def make(device, monkeypatch):
    return maker(device, monkeypatch)


def eager(a, b_gate, b_up):
    return F.silu(a @ b_gate) * (a @ b_up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 200, 1032), (129, 67, 45), (264, 328, 136), (5, 3, 0), (0, 4, 8)]
)
def test_values(make, m, n, k, dtype):
    a, b_gate, b_up = make(m, k, dtype=dtype), make(n, k, dtype=dtype).t(), make(n, k, dtype=dtype).t()
    out = ops.matmul_gated_silu(a, b_gate, b_up)
    assert out.dtype == dtype and out.is_contiguous()
    assert_gated(out, a, b_gate, b_up)
    wide = ops.matmul_gated_silu(a, b_gate, b_up, out_dtype=torch.float32)
    assert wide.dtype == torch.float32
    assert_gated(wide, a, b_gate, b_up)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_read_where_they_lie(make, layout):
    a, both = lay_out(make(40, 72), layout), lay_out(make(72, 272), layout)
    for b_gate, b_up in (
        both.chunk(2, 1),
        both.chunk(2, 1)[::-1],
        (both[:, ::2], both[:, 1::2]),
        (both, make(72, 272)),
    ):
        assert_gated(ops.matmul_gated_silu(a, b_gate, b_up), a, b_gate, b_up)


BATCHES = [((24,), ()), ((2, 5, 24), ()), ((3, 5, 24), (3,)), ((5, 24), (2,)), ((24,), (2,)), ((2, 1, 5, 24), (3,))]


@pytest.mark.parametrize(("a_shape", "b_batch"), BATCHES)
def test_batches_and_their_gradients(make, a_shape, b_batch):
    operands = make(*a_shape), make(*b_batch, 24, 40), make(*b_batch, 24, 40)
    assert_gated(ops.matmul_gated_silu(*operands), *operands)
    assert_gradients_close(ops.matmul_gated_silu, eager, operands)


def test_leading_axes_that_do_not_fold(make):
    weights = make(24, 40), make(24, 40)
    for a in (make(2, 24, 16).mT, make(3, 4, 5, 24)[:, :3, :2], make(1, 24).expand(6, 24)):
        assert_gated(ops.matmul_gated_silu(a, *weights), a, *weights)


def test_special_values(make):
    a, b_gate, b_up = make(8, 16), make(16, 24), make(16, 24)
    a[1, 2], a[2, 3], b_gate[0, 5], b_up[0, 7] = torch.inf, torch.nan, -torch.inf, torch.inf
    assert_gated(ops.matmul_gated_silu(a, b_gate, b_up), a, b_gate, b_up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [136, 67])
def test_gradients(make, n, dtype):
    a, both = make(75, 72, dtype=dtype), make(2 * n, 72, dtype=dtype)
    for out_dtype in (None, torch.float32):
        assert_gradients_close(
            lambda a, both, out_dtype=out_dtype: ops.matmul_gated_silu(a, *both.t().chunk(2, 1), out_dtype=out_dtype),
            lambda a, both: eager(a, *both.t().chunk(2, 1)),
            (a, both),
        )


def test_derivatives_of_every_order_and_mode():
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (4, 3), (4, 3))]
    assert torch.autograd.gradcheck(ops.matmul_gated_silu, operands, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ops.matmul_gated_silu, operands)
    mapped = torch.vmap(ops.matmul_gated_silu, (0, None, None))
    torch.testing.assert_close(mapped(*(x.detach() for x in operands)), eager(*operands))
    per_sample = torch.vmap(torch.func.grad(lambda a: ops.matmul_gated_silu(a, *operands[1:]).sum()))
    torch.testing.assert_close(per_sample(operands[0]), torch.autograd.grad(eager(*operands).sum(), operands[0])[0])


def test_autocast(make, device):
    operands = [make(*shape, dtype=torch.float32).requires_grad_() for shape in ((5, 16), (16, 8), (16, 8))]
    with torch.autocast(device.type, torch.bfloat16):
        out = ops.matmul_gated_silu(*operands)
    assert out.dtype == torch.bfloat16
    assert_gated(out, *(x.bfloat16() for x in operands))
    assert [x.dtype for x in torch.autograd.grad(out.sum(), operands)] == [torch.float32] * 3


class Gated(torch.nn.Module):
    def forward(self, a, b_gate, b_up):
        return ops.matmul_gated_silu(a, b_gate, b_up)


def test_compile_and_export(make):
    operands = make(2, 5, 16), make(16, 8), make(16, 8)
    assert_gradients_close(torch.compile(Gated(), backend="aot_eager", fullgraph=True, dynamic=True), eager, operands)
    program = torch.export.export(Gated(), operands, dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None, None))
    longer = make(2, 9, 16), *operands[1:]
    assert torch.equal(program.module()(*longer), ops.matmul_gated_silu(*longer))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, g, u: (a, g[1:], u[1:]), ValueError, r"b_gate must have shape \[..., 8, N\]"),
        (lambda a, g, u: (a, g, u[:, 1:]), ValueError, "b_up must have the shape of b_gate"),
        (lambda a, g, u: (a, g, u.float()), TypeError, "b_up must have dtype"),
        (lambda a, g, u: (a.int(), g, u), TypeError, "a must have dtype"),
        (lambda a, g, u: (a, g, None), TypeError, "b_up must be a tensor"),
        (lambda a, g, u: (a, g, u.to("meta")), ValueError, "b_up must be on"),
        (lambda a, g, u: (a, ops.quantize(g, "int4"), u), TypeError, "both be quantised"),
    ],
)
def test_errors(make, change, error, message):
    with pytest.raises(error, match=f"matmul_gated_silu: .*{message}"):
        ops.matmul_gated_silu(*change(make(4, 8), make(8, 6), make(8, 6)))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("m", "n", "k", "layout"), [(264, 328, 200, "col"), (5, 136, 2056, "row"), (131, 67, 45, "col")]
)
def test_every_plan(m, n, k, layout, dtype):
    a, b_gate, b_up = (torch.randn(shape, device="cuda").to(dtype) * k**-0.25 for shape in ((m, k), (k, n), (k, n)))
    operands = a, lay_out(b_gate, layout), lay_out(b_up, layout)
    ops.matmul_gated_silu(*operands)
    for plan in list(plans_with_each_option()):
        with planner.force_plan(plan):
            assert_gated(ops.matmul_gated_silu(*operands), *operands)
            out, z, up = with_preactivation(*Problem(*operands[:2], activation="silu", b_up=operands[2]))
        assert_gated(out, *operands)
        assert_within(z, *expected_and_bound(a, b_gate))
        assert_within(up, *expected_and_bound(a, b_up))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_plan_on_a_batch_whose_up_matrix_alone_is_unaligned(dtype):
    batch, n, k = 2, 72, 520
    a, both = (
        torch.randn(shape, device="cuda").to(dtype) * k**-0.25 for shape in ((batch, 3, k), 2 * batch * n * k + 1)
    )
    b_gate, b_up = (part.view(batch, n, k).mT for part in (both[: batch * n * k], both[-batch * n * k :]))
    ops.matmul_gated_silu(a, b_gate, b_up)
    for plan in list(plans_with_each_option()):
        with planner.force_plan(plan):
            assert_gated(ops.matmul_gated_silu(a, b_gate, b_up), a, b_gate, b_up)
