"""TF32 through float16 keeps float32's range, whichever elements it has to take from a second product."""

import pytest
import torch
from matmul_cases import tf32_switch
from test_float32_plans import BUILT, VALUES, on_each_plan

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.parametrize("kernel", [name for name in BUILT if "narrowed" in name]),
    pytest.mark.usefixtures("tf32"),
]


@pytest.fixture
def tf32():
    with tf32_switch(True):
        yield


def powers_of_two(spread, *shape):
    return 2.0 ** torch.randint(-spread, spread + 1, shape, device="cuda")


def wide_operands(m, n, k):
    a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
    along_k, sparse = powers_of_two(50, k), torch.rand_like(b) < 2 / k
    yield a * powers_of_two(50, m, 1), b * powers_of_two(50, n)
    yield a * 2.0**-100, b * 2.0**110
    yield a * 2.0**110, b * 2.0**-100
    yield a * along_k, b / along_k[:, None]
    yield a * along_k, b * sparse
    yield a * (torch.rand_like(a) < 2 / k), b * along_k[:, None]


def assert_within_tf32_bound(kernel, a, b):
    expected, mass = a.double() @ b.double(), a.abs().double() @ b.abs().double()
    for plan, multiply in on_each_plan(kernel, a, b):
        assert ((multiply(a, b) - expected).abs() <= mass * 2**-9).all(), plan


@pytest.mark.parametrize("shape", [(264, 520, 1096), (2952, 3336, 136)])
def test_any_spread_of_exponents(kernel, shape):
    for a, b in wide_operands(*shape):
        assert_within_tf32_bound(kernel, a, b)


def test_special_values_land_where_float64_puts_them(kernel):
    a, b = torch.randn(200, 520, device="cuda"), torch.randn(520, 264, device="cuda")
    a[3, 5], a[4, 6], a[7], b[9, 11], b[5, 2], b[5, 3] = torch.inf, torch.nan, 0, -torch.inf, 0, 1e-30
    for plan, multiply in on_each_plan(kernel, a, b):
        torch.testing.assert_close(
            multiply(a, b).double(), a.double() @ b.double(), rtol=0, atol=0.1, equal_nan=True, msg=plan
        )


def test_a_row_ignores_the_others(kernel):
    m, n, k = 200, 264, 1096
    real = torch.arange(m, device="cuda") % 7 == 0
    paddings = [values(m, k) for values in VALUES.values()] + [torch.full((m, k), torch.inf, device="cuda")]
    for a, b in wide_operands(m, n, k):
        for plan, multiply in on_each_plan(kernel, a, b):
            alone = multiply(a * real[:, None], b)[real]
            for padding in paddings:
                assert torch.equal(multiply(torch.where(real[:, None], a, padding), b)[real], alone), plan


@pytest.mark.sanitizer
def test_small_pass_over_the_second_product(kernel):
    *_, (a, b) = wide_operands(70, 44, 300)
    assert_within_tf32_bound(kernel, a, b)
