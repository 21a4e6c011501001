import pytest
from matmul_cases import CASES, assert_accurate

from ops._fused_matmul import fused_matmul


@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_cases(case, any_device):
    problem = case.build(any_device)
    assert_accurate(fused_matmul(*problem), problem)
