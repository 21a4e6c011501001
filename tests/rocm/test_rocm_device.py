"""On an AMD card: problems large enough for each tile, several rounds of blocks, and split-K."""

from itertools import product

import pytest
import torch
from matmul_cases import DTYPES, Case, assert_accurate

from ops._matmul.operator import fused_matmul

pytestmark = pytest.mark.rocm

SHAPES = [(8192, 8192, 512), (4097, 4095, 1023), (1500, 1700, 4096), (16, 4096, 4096), (65536, 3, 257), (64, 64, 16384)]


@pytest.mark.parametrize(("a_layout", "b_layout"), [*product(["row", "col"], repeat=2), ("row-offset", "col-offset")])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_large_products_are_right_and_repeatable(shape, dtype, a_layout, b_layout):
    problem = Case(*shape, dtype, a_layout, b_layout).build("cuda:0")
    out = fused_matmul(*problem)
    assert_accurate(out, problem)
    assert all(torch.equal(out, fused_matmul(*problem)) for _ in range(3))
