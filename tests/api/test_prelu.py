import math

import pytest
import torch
import torch.nn.functional as F

import ops
from ops._matmul.accuracy import assert_within

DTYPES = [torch.float16, torch.bfloat16, torch.float32]

# A shape, the channels' axis, and a view that gives the memory format.
LAYOUTS = {
    "rows": ((37, 64), -1, lambda x: x),
    "odd rows": ((1031, 13), -1, lambda x: x),
    "vector": ((19,), 0, lambda x: x),
    "nchw": ((9, 16, 8, 8), 1, lambda x: x),
    "odd nchw": ((70, 5, 7, 7), 1, lambda x: x),
    "short planes": ((50, 7, 3), 1, lambda x: x),
    "nhwc": ((9, 24, 7, 5), 1, lambda x: x.contiguous(memory_format=torch.channels_last)),
    "one channel": ((4, 1, 9), 1, lambda x: x),
    "first axis": ((6, 5, 40), 0, lambda x: x),
    "permuted": ((3, 4, 5, 6), -2, lambda x: x.permute(2, 0, 3, 1)),
    "sliced": ((6, 10, 12), 1, lambda x: x[1:, ::2, 3:]),
    "misaligned": ((65, 3), -1, lambda x: x[1:]),
    "expanded": ((1, 8), 1, lambda x: x.expand(5, 8)),
    "empty": ((0, 3, 2), 1, lambda x: x),
}


def exact(x, alpha, bias, axis):
    z = x.movedim(axis, -1) + (0 if bias is None else bias)
    return torch.where(z > 0, z, z * alpha).movedim(-1, axis)


def in_float64(*tensors):
    return [None if x is None else x.detach().cpu().double().requires_grad_() for x in tensors]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "axis", "view"), LAYOUTS.values(), ids=LAYOUTS)
def test_values_gradients_and_memory_format(shape, axis, view, dtype, any_device):
    device = any_device
    x = view(torch.randn(shape).to(device, dtype)).requires_grad_()
    channels = x.shape[axis]
    grads = [torch.randn_like(x), torch.randn(x.shape).to(x), x.new_ones(()).expand_as(x)]
    terms = [(channels, True, dtype), (1, True, torch.float32), (channels, False, torch.float32), (1, False, dtype)]
    for slopes, has_bias, term_dtype in terms:
        alpha = torch.randn(2 * slopes).to(device, term_dtype)[::2].requires_grad_()
        bias = torch.randn(channels).to(device, term_dtype).requires_grad_() if has_bias else None
        out, wide = ops.prelu(x, alpha, bias, axis=axis), in_float64(x, alpha, bias)
        expected = exact(*wide, axis)
        assert out.dtype == dtype and out.stride() == torch.empty_like(x).stride()
        assert_within(out, expected.detach(), expected.detach().abs() * 2**-22)
        for grad in grads:
            count = 2 + has_bias
            found = torch.autograd.grad(out, (x, alpha, bias)[:count], grad, retain_graph=True)
            wanted = torch.autograd.grad(expected, wide[:count], grad.cpu().double(), retain_graph=True)
            for result, value in zip(found, wanted, strict=True):
                assert_within(result, value, 1e-6 * (1 + x.numel() / max(result.numel(), 1)))


def test_special_values(device):
    x = torch.tensor([math.nan, math.inf, -math.inf, -1.0, -0.0, 2.0], device=device)
    for slope in (0.25, 0.0, -3.0, math.inf):
        expected = F.prelu(x.cpu(), torch.tensor(slope))
        for alpha in (slope, torch.tensor(slope, device=device)):
            out = ops.prelu(x, alpha).cpu()
            torch.testing.assert_close(out, expected, equal_nan=True, rtol=0, atol=0)
            assert torch.equal(out.signbit()[~out.isnan()], expected.signbit()[~out.isnan()])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_derivatives_of_every_kind(axis):
    inputs = in_float64(torch.randn(3, 3, 3), torch.randn(3), torch.randn(3))
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(lambda *xs: ops.prelu(*xs, axis=axis), inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(lambda *xs: ops.prelu(*xs, axis=axis), inputs, **options)


@pytest.mark.parametrize("axes", [(1, None, None), (0, 0, None), (None, None, 0)], ids=str)
def test_vmap(axes, device):
    shapes = [(4, 4), (4,), (4,)]
    inputs = [
        torch.randn((4,) * (at is not None) + shape, device=device) for at, shape in zip(axes, shapes, strict=True)
    ]
    found = torch.vmap(lambda *xs: ops.prelu(*xs, axis=0), axes)(*inputs)
    torch.testing.assert_close(found, torch.vmap(lambda *xs: exact(*xs, 0), axes)(*inputs))


def test_opcheck(device):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    tensors = [each.requires_grad_() for each in (x, torch.randn(5, device=device), torch.randn(5, device=device))]
    torch.library.opcheck(torch.ops.fusedops.prelu.default, (*tensors, 1, 0.0))


def test_export_and_lowering():
    class Model(torch.nn.PReLU):
        def forward(self, x):
            return ops.prelu(x, self.weight, self.weight, axis=0)

    model, x = Model(3), torch.randn(3, 4)
    lowered = ops.lower(torch.export.export(model, (x,)))
    assert "fusedops" not in str(lowered.graph)
    torch.testing.assert_close(lowered.module()(x), model(x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alpha": torch.ones(3)}, ValueError, r"alpha must have shape \[4\] or \[1\]"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must have shape \[4\]"),
        ({"axis": 2}, ValueError, "axis must be an axis of x"),
        ({"axis": 1.0}, TypeError, "axis must be an int"),
        ({"alpha": None}, TypeError, "alpha must be a number or a tensor"),
        ({"bias": torch.ones(4).half()}, TypeError, "bias"),
        ({"x": torch.ones(3, 4).int()}, TypeError, "x"),
    ],
)
def test_bad_input(change, error, message, any_device):
    arguments = {"x": torch.ones(3, 4), "alpha": 0.25} | change
    with pytest.raises(error, match=f"prelu: {message}"):
        ops.prelu(**{name: x.to(any_device) if torch.is_tensor(x) else x for name, x in arguments.items()})


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    x = torch.full((2**20 + 1, 2048), -2.0, dtype=torch.float16, device="cuda")
    alpha = torch.arange(2048, device="cuda").half()
    out = ops.prelu(x, alpha, torch.ones_like(alpha))
    assert torch.equal(out.amin(0), -alpha) and torch.equal(out.amax(0), -alpha)
