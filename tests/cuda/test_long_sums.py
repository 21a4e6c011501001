"""Tensor cores truncate as they add, so a long sum of one sign drifts unless it leaves them now and then."""

import pytest
import torch
from matmul_cases import tf32_switch

import ops
from ops import planner
from ops._matmul.accuracy import relative_rms_error

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("make", [torch.rand, torch.randn], ids=["positive", "normal"])
def test_portable_tf32_is_as_accurate_as_cublas_at_a_k_of_a_million(make):
    a, b = make(32, 1 << 20, device="cuda"), make(32, 1 << 20, device="cuda").t()
    expected = a.double() @ b.double()
    with tf32_switch():
        theirs = relative_rms_error(a @ b, expected)
        ops.matmul(a, b)
        plans = [plan for plan, *_ in planner.candidate_plans(planner.last_plan()[0])]
        whole = [plan for plan in plans if plan.startswith("portable_tf32") and "slices=1 " in plan]
        assert whole
        for plan in whole:
            with planner.force_plan(plan):
                assert relative_rms_error(ops.matmul(a, b), expected) <= 1.1 * theirs, plan
