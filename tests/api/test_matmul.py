"""Shapes, layouts and argument forms of the dense products."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies
from matmul_cases import CASES, DTYPES, Case, assert_accurate, random_case

import ops
from ops._matmul.operator import fused_matmul, with_preactivation
from ops._matmul.spec import Problem


@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_cases(case, any_device):
    problem = case.build(any_device)
    out = fused_matmul(*problem)
    assert_accurate(out, problem)
    assert (out.mT if case.transposed_out else out).is_contiguous()


@settings(max_examples=60)
@given(strategies.randoms(use_true_random=False).map(lambda rng: random_case(rng, 100)))
def test_random_cases_with_their_preactivation(any_device, case):
    problem = case.build(any_device)
    if case.activation == "none":
        return assert_accurate(fused_matmul(*problem), problem)
    out, z = with_preactivation(*problem)
    assert_accurate(out, problem)
    assert_accurate(z, problem._replace(activation="none"))


@strategies.composite
def broadcast_operands(draw):
    """a, b and c over up to three batch axes, each of which an operand may lack, repeat or store out of order."""
    batch = draw(strategies.lists(strategies.sampled_from([1, 2, 3]), max_size=3))
    m, n, k = (draw(strategies.sampled_from([1, 2, 5])) for _ in range(3))

    def view(shape, kept):
        shape = shape[draw(strategies.integers(0, len(shape) - kept)) :]
        shape = [
            size if axis >= len(shape) - kept or draw(strategies.booleans()) else 1 for axis, size in enumerate(shape)
        ]
        order = draw(strategies.permutations(range(len(shape))))
        return torch.empty_permuted(shape, order).normal_()

    a = view([*batch, m, k], 2) if draw(strategies.integers(0, 4)) else torch.randn(k)
    b = view([*batch, k, n], 2)
    return a, b, view(list((a @ b).shape), 0)


@settings(max_examples=200)
@given(broadcast_operands(), strategies.booleans())
def test_broadcasting_as_in_torch_matmul(any_device, operands, transposed_out):
    a, b, c = (tensor.to(any_device) for tensor in operands)
    out = fused_matmul(*Problem(a, b, c=c, transposed_out=transposed_out))
    torch.testing.assert_close(out.cpu(), operands[0] @ operands[1] + operands[2])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("leading", [(), (5,), (2, 5), (2, 3, 4)], ids=str)
def test_agrees_with_linear_and_prelu(any_device, dtype, leading):
    if dtype == torch.float64 and any_device.type == "npu":
        pytest.skip("the NPU has no float64")
    x, weight, bias = (torch.randint(-3, 4, shape).to(any_device, dtype) for shape in ((*leading, 13), (4, 13), (4,)))
    slopes = torch.tensor([-2, 0, 0.25, 3]).to(any_device, dtype)
    z = F.linear(x, weight, bias).reshape(-1, 4)
    for alpha in (slopes, slopes[:1], slopes[2], 3.0, -2):
        expected = F.prelu(z, torch.as_tensor(alpha).to(z)).reshape(*leading, 4)
        assert torch.equal(ops.matmul_prelu(x, weight.t(), bias, alpha), expected)
    assert torch.equal(ops.matmul(x, weight.t()), F.linear(x, weight))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu", "tanh", "sigmoid"])
def test_every_option_of_matmul(any_device, activation):
    a, b, bias, _, c = Case(9, 16, 24, torch.float16, beta=1.0).build(any_device)[:5]
    function = getattr(F, activation) if activation else torch.positive
    product = a.cpu().float() @ b.cpu().float()
    for _ in range(2):  # the second call takes the shortcut that the first one opens
        out = ops.matmul(a, b, bias, activation=activation, out_dtype=torch.float32)
        torch.testing.assert_close(out.cpu(), function(product + bias.cpu()))
    out = ops.matmul(a, b, bias, activation=activation, scale=2, c=c, beta=-0.5, out_dtype=torch.float32)
    torch.testing.assert_close(out.cpu(), function(2 * product + bias.cpu() - 0.5 * c.cpu().float()))


def test_slopes_run_along_the_last_axis(any_device):
    a, b = -torch.ones(1, 2, 1, device=any_device), torch.ones(1, 2, device=any_device)
    out = ops.matmul_prelu(a, b, None, torch.tensor([0.25, 0.5], device=any_device))
    assert out.tolist() == [[[-0.25, -0.5], [-0.25, -0.5]]]


@pytest.mark.parametrize("shifted", range(4))
def test_an_operand_that_starts_mid_buffer(any_device, shifted):
    operands = [
        torch.full((64**rank + 1,), value, dtype=torch.float16, device=any_device)[index == shifted :][: 64**rank]
        .view([64] * rank)
        for index, (value, rank) in enumerate([(1, 2), (-1, 2), (4, 1), (0.25, 1)])
    ]  # fmt: skip
    assert (ops.matmul_prelu(*operands) == -15).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_expanded_operands(any_device, dtype):
    shapes = [([[1, 2, 3]], (4, 3)), (-1, (3, 2)), (2, (2,)), (0.5, (2,))]
    operands = [torch.tensor(value, dtype=dtype, device=any_device).expand(shape) for value, shape in shapes]
    assert ops.matmul_prelu(*operands).tolist() == [[-2, -2]] * 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_empty_depth_leaves_the_bias(any_device, dtype):
    a, b = torch.empty(2, 0, dtype=dtype, device=any_device), torch.empty(0, 3, dtype=dtype, device=any_device)
    bias = a.new_tensor([-4, 0, 2])
    a.new_full((2, 3), torch.nan)  # the result is likely to get this memory
    assert ops.matmul_prelu(a, b, bias, 0.25).tolist() == [[-1, 0, 2]] * 2
    assert ops.matmul_sigmoid(a, b).tolist() == [[0.5] * 3] * 2


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 8), (8, 3)), ((5, 8), (8, 0)), ((0, 5, 8), (8, 3)), ((5, 8), (0, 8, 3)), ((5, 0), (0, 3))],
)
def test_empty_problems_have_zero_gradients(any_device, a_shape, b_shape):
    n = b_shape[-1]
    operands = [torch.ones(shape, device=any_device, requires_grad=True) for shape in (a_shape, b_shape, n, n)]
    out = ops.matmul_prelu(*operands)
    assert out.shape == (torch.empty(a_shape) @ torch.empty(b_shape)).shape
    for operand, grad in zip(operands, torch.autograd.grad(out, operands, torch.zeros_like(out)), strict=True):
        assert torch.equal(grad, torch.zeros_like(operand))


def test_lazily_negated_views(any_device):
    a, b, bias, alpha = Case(4, 8, 8).build(any_device)[:4]
    expected = ops.matmul_prelu(a, b, bias, alpha)
    assert torch.equal(ops.matmul_prelu(*(torch._neg_view(-x) for x in (a, b, bias, alpha))), expected)
    assert torch.equal(ops.matmul(a, b, c=torch._neg_view(-bias)), ops.matmul(a, b, c=bias))


def test_meta_tensors():
    out = ops.matmul_prelu(*Case(5, 7, 3, torch.bfloat16).build("meta")[:4], out_dtype=torch.float32)
    assert (out.shape, out.dtype, out.device.type) == ((5, 7), torch.float32, "meta")
