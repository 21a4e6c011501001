"""The promises about values: accuracy on hard inputs, special values, TF32 and determinism."""

import subprocess
import sys

import pytest
import torch
from hard_inputs import HARD, all_positive
from matmul_cases import DTYPES, Case, assert_accurate, tf32_switch
from torch import inf, nan

import ops
from ops import planner
from ops._matmul.accuracy import assert_within, reference, relative_rms_error
from ops._matmul.operator import fused_matmul
from ops._matmul.spec import Problem


def column(values, device, dtype=torch.float32):
    """a and b whose product is `values`."""
    return torch.tensor(values, dtype=dtype, device=device)[:, None], torch.ones(1, 1, dtype=dtype, device=device)


@pytest.mark.parametrize("harden", HARD, ids=lambda function: function.__name__)
def test_hard_float32_inputs(device, harden):
    large = [(2100, 1100, 520), (4100, 136, 64)] if device.type == "cuda" else []
    for shape in [(3, 70, 1000), (130, 72, 200), *large]:
        for layout in ("row", "col"):
            problem = Case(*shape, b_layout=layout, bias=False, activation="none").build(device)
            harden(problem.a, problem.b)
            assert_accurate(fused_matmul(*problem), problem)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 24), (3, 24), (40, 8), (130, 24)])
@pytest.mark.parametrize("layout", ["row", "col"])
def test_long_positive_sums(device, dtype, m, n, layout):
    problem = Case(m, n, 16384, dtype, b_layout=layout, float32_out=True).build(device)
    all_positive(problem.a, problem.b)
    assert_accurate(fused_matmul(*problem), problem)
    problem.a.fill_(0.1), problem.b.fill_(0.7)  # every addition rounds the same way
    assert_accurate(fused_matmul(*problem), problem)


def test_bfloat16_with_spread_exponents(device):
    problem = Case(70, 40, 264, torch.bfloat16, float32_out=True, bias=False).build(device)
    scales = 2.0 ** torch.randint(-100, 100, (264,)).to(device)
    problem.a.mul_(scales), problem.b.div_(scales[:, None])
    assert_accurate(fused_matmul(*problem), problem)


ORDINARY = {
    "normal": lambda a: a,
    "after relu": torch.relu,
    "positive": torch.abs,
    "sparse": lambda a: a * (torch.rand_like(a) < 0.05),
    "small gradients": lambda a: a * 1e-8,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_float32_rms_error_is_near_pytorchs(device, kind):
    large = [(1536, 1536, 3072), (128, 128, 16384)] if device.type == "cuda" else []
    for shape in [(2, 256, 4096), (128, 80, 200), *large]:
        a, b = Case(*shape).build(device)[:2]
        a, b = ORDINARY[kind](a), b.abs() if kind == "positive" else b
        expected = reference(Problem(a, b))
        assert relative_rms_error(ops.matmul(a, b), expected) <= max(2 * relative_rms_error(a @ b, expected), 5e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_result_is_rounded_once(any_device, dtype):
    large = 2 / torch.finfo(dtype).eps  # adding 1 to it is lost in this dtype
    large = min(large, 2048)
    a = torch.tensor([[large, 1]], dtype=dtype, device=any_device)
    assert ops.matmul_prelu(a, torch.ones_like(a).t(), a.new_tensor([-large]), 0.5).item() == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("alpha", "z", "expected"),
    [
        (0.25, [nan, inf, -inf, -1], [nan, inf, -inf, -0.25]),
        (0.0, [nan, inf, -inf, -1], [nan, inf, nan, -0.0]),
        (3.0, [-4, 4], [-12, 4]),
        (-2.0, [-1, 0, 2], [2, -0.0, 2]),
        (inf, [2, -1], [2, -inf]),
        (nan, [2, -1], [2, nan]),
    ],
)
def test_prelu_is_a_select(any_device, dtype, alpha, z, expected):
    a, b = column(z, any_device, dtype)
    for slopes in (alpha, a.new_tensor([alpha])):
        assert list(map(repr, ops.matmul_prelu(a, b, None, slopes)[:, 0].tolist())) == [
            repr(float(x)) for x in expected
        ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (None, [nan, inf, -inf]),
        ("relu", [nan, inf, 0]),
        ("gelu", [nan, inf, nan]),
        ("silu", [nan, inf, nan]),
        ("tanh", [nan, 1, -1]),
        ("sigmoid", [nan, 1, 0]),
    ],
)
def test_activations_of_special_values(any_device, dtype, activation, expected):
    out = ops.matmul(*column([nan, inf, -inf], any_device, dtype), activation=activation)
    torch.testing.assert_close(out[:, 0], out.new_tensor(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zero_times_infinity_is_nan(any_device, dtype):
    a, b = (torch.tensor(x, dtype=dtype, device=any_device) for x in ([[0, 1]], [[inf], [1]]))
    assert ops.matmul(a, b).isnan().all()
    assert ops.matmul(a + 1, b, a[0, 1:], scale=0.0).isnan().all()


@pytest.mark.parametrize(
    ("activation", "z"),
    [("tanh", [1e-8, 1e-4, 50, -50]), ("sigmoid", [-11.125, -20, -80, 100])],
    ids=["tanh", "sigmoid"],
)
def test_tails_keep_their_relative_accuracy(any_device, activation, z):
    a, b = column(z, any_device)
    exact = ops.matmul(a, b)  # the product's own error is not under test
    expected = getattr(torch, activation)(exact.cpu().double())
    assert_within(ops.matmul(a, b, activation=activation), expected, expected.abs() * 2**-21)


def test_gelu_is_as_accurate_as_its_argument(any_device):
    """Below 0, an error in z grows by up to 1 + z^2. Below -6 the result is under 2^-27, and need only be small."""
    a, b = column((torch.arange(-2560, 2560) / 256).tolist(), any_device)
    z = a.cpu().double()
    expected = z * torch.special.log_ndtr(z).exp()
    bound = expected.abs() * 2**-21 * (1 + z.clamp(max=0) ** 2) + 2**-28 * (z < -6)
    assert_within(ops.matmul(a, b, activation="gelu"), expected, bound)


def test_sigmoid_reaches_float16_subnormals(any_device):
    assert ops.matmul_sigmoid(*column([-12], any_device, torch.float16)).item() == pytest.approx(6.14e-6, abs=6e-8)


def test_no_tf32_unasked(any_device):
    a, b = torch.eye(128, device=any_device), torch.full((128, 128), 2049.0, device=any_device)
    assert (ops.matmul(a, b) == 2049).all()


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (4, 512, 4096), (129, 67, 13), (4100, 512, 128)], ids=str)
@pytest.mark.parametrize("layouts", [("row", "col"), ("row", "row"), ("col", "row")], ids="-".join)
def test_tf32_error_and_range(shape, layouts):
    problem = Case(*shape, torch.float32, *layouts, bias=False).build("cuda")
    for a in (problem.a, problem.a.abs() * 1e30, problem.a * 1e-30):
        with tf32_switch():
            out = ops.matmul_prelu(a, *problem[1:4])
        assert planner.last_plan()[0].startswith("tf32")
        assert relative_rms_error(out, reference(problem._replace(a=a))) < 1e-3


def test_every_spelling_of_the_tf32_switches():
    script = """
import torch
from torch import backends
from ops._core.compat import allows_tf32 as allowed

def expect(matmul, conv):
    assert (allowed("matmul"), allowed("conv"), allowed("off")) == (matmul, conv, False)

expect(False, True)
backends.cuda.matmul.allow_tf32 = True; expect(True, True)
backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False; expect(False, False)
torch.set_float32_matmul_precision("high"); expect(True, False)
torch.set_float32_matmul_precision("highest"); expect(False, False)
torch.set_float32_matmul_precision("medium"); expect(True, False)
backends.cuda.matmul.fp32_precision = "ieee"; backends.cudnn.conv.fp32_precision = "tf32"; expect(False, True)
backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "none"; expect(False, False)
backends.fp32_precision = "tf32"; expect(True, True)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 256, 16384), (65536, 8, 16)], ids=str)
def test_same_bits_every_time(device, dtype, shape):
    operands = [x.requires_grad_() for x in Case(*shape, dtype).build(device)[:4]]
    grad = torch.randn(shape[:2]).to(device, dtype)

    def step():
        out = ops.matmul_prelu(*operands)
        return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out, operands, grad))])

    first = step()
    assert all(torch.equal(step(), first) for _ in range(200 if device.type == "cuda" else 1))
