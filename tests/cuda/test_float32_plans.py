"""The promises that splitting float32 could break, on every float32 kernel and plan option."""

from itertools import product

import pytest
import torch

import ops
from ops import planner
from ops._native.backends import BACKENDS

pytestmark = pytest.mark.cuda

BUILT = planner.kernel_names() if BACKENDS["cuda"].path and torch.cuda.is_available() else ["none"]
KERNELS = [name for name in BUILT if "split" in name or "float" in name or name == "none"]


def on_each_plan(kernel, a, b):
    """Functions that multiply such operands, by as few of the kernel's plans as have each value of each option."""
    ops.matmul(a, b)
    seen = set()
    for plan, *_ in planner.candidate_plans(planner.last_plan()[0]):
        if plan.split()[0] == kernel and not seen.issuperset(plan.split()):
            seen.update(plan.split())

            def multiply(a, b, plan=plan):
                with planner.force_plan(plan):
                    return ops.matmul(a, b)

            yield plan, multiply
    if not seen:
        pytest.skip("this card cannot run the kernel on such a problem")


def any_finite(*shape):
    """Every finite float32 is as likely as any other, subnormals included."""
    bits = torch.randint(-(2**31), 2**31, shape, device="cuda").int()
    return bits.view(torch.float32).nan_to_num(1, 2, 3)


VALUES = {
    "normal": lambda *shape: torch.randn(shape, device="cuda"),
    "whole numbers": lambda *shape: torch.randint(2**24, shape, device="cuda").float(),
    "softmax": lambda *shape: torch.randn(shape, device="cuda").mul(15).softmax(-1),
    "any bits": any_finite,
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("k", [40, 2376])
def test_selections_are_exact(kernel, k):
    picks = torch.randint(k, (264,), device="cuda")
    one_hot = torch.eye(k, device="cuda")[picks]
    for values in VALUES.values():
        table, x = values(k, 136), values(136, k)
        for plan, multiply in on_each_plan(kernel, one_hot, table):
            assert torch.equal(multiply(one_hot, table), table[picks]), plan
        for plan, multiply in on_each_plan(kernel, x, one_hot.t()):
            assert torch.equal(multiply(x, one_hot.t()), x[:, picks]), plan


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_selection_turns_an_infinity_into_nan_elsewhere(kernel):
    eye, x = torch.eye(136, device="cuda"), torch.randn(136, 136, device="cuda")
    x[5, 7] = torch.inf
    for plan, multiply in on_each_plan(kernel, eye, x):
        torch.testing.assert_close(
            multiply(eye, x).double(), eye.double() @ x.double(), rtol=0, atol=0, equal_nan=True, msg=plan
        )


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_row_ignores_the_others(kernel):
    """Some real rows need no repair, some a little and some much, and so do the rows around them."""
    m, n, k = 200, 136, 2376
    scales = 2.0 ** torch.randint(-30, 30, (k,), device="cuda")
    real = torch.arange(m, device="cuda") % 7 == 0
    normal = torch.randn(m, k, device="cuda")
    paddings = [values(m, k) for values in VALUES.values()]
    paddings += [normal * 1e-30, normal * torch.inf, normal * scales, torch.eye(m, k, device="cuda")]
    for a, sparse_from in product((normal, VALUES["softmax"](m, k), normal * scales), (0, k // 2, k)):
        b = torch.randn(k, n, device="cuda")
        b[:, 3] /= scales
        b[:, 8:24] *= torch.randn(k, 16, device="cuda").mul(6).exp()
        b[sparse_from:, 64:] *= torch.rand(k - sparse_from, n - 64, device="cuda") < 0.1
        b[:, 5] *= torch.arange(k, device="cuda") // 64 % 20 == 1
        for plan, multiply in on_each_plan(kernel, a, b):
            alone = multiply(a * real[:, None], b)[real]
            for padding in paddings:
                assert torch.equal(multiply(torch.where(real[:, None], a, padding), b)[real], alone), plan


@pytest.mark.sanitizer
@pytest.mark.parametrize("kernel", KERNELS)
def test_small_pass_over_the_repairs(kernel):
    a, b = torch.randn(70, 100, device="cuda"), torch.randn(100, 37, device="cuda")
    a[0], a[65, 0], b[0] = torch.eye(100)[99], 1e20, torch.arange(37) > 0
    for right in (b, b * 1e30 * (torch.arange(100, device="cuda") > 0)[:, None]):  # one element, then all at once
        expected, mass = a.double() @ right.double(), a.abs().double() @ right.abs().double()
        for plan, multiply in on_each_plan(kernel, a, right):
            assert ((multiply(a, right) - expected).abs() <= mass * 2**-18).all(), plan
