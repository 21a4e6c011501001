"""The accuracy bound on the data that is worst for long sums, where every rounding can fall the same way."""

from contextlib import nullcontext

import pytest
import torch
from matmul_cases import tf32_switch

import ops
from ops import planner
from ops._matmul.accuracy import assert_within, error_bound, reference
from ops._matmul.spec import Problem

M, N = 136, 72  # each row and each column draws constants of its own


def uniform(k, device):
    return torch.rand(M, k, device=device), torch.rand(k, N, device=device)


def constant_along_k(k, device):
    return torch.rand(M, 1, device=device).repeat(1, k), torch.rand(1, N, device=device).repeat(k, 1)


def one_dominant_key(k, device):
    """The other terms are each about as small as what one addition drops."""
    a, b = constant_along_k(k, device)
    a = 2 ** (-5 - 10 * a)
    a[:, 0] = 2**13
    return a, b + 1


def ways_to_multiply(a, b):
    """On an NVIDIA GPU, the planner's choice and each kernel's plan with the longest sums; elsewhere the one way."""
    if not a.is_cuda or torch.version.hip:
        return [("default", nullcontext())]
    ops.matmul(a, b, out_dtype=torch.float32)
    signature, choice = planner.last_plan()
    plans = [candidate.plan for candidate in planner.candidate_plans(signature)]
    whole = {plan.split()[0]: plan for plan in plans if plan == "library" or "split=1 slices=1 stream=0" in plan}
    return [(plan, planner.force_plan(plan)) for plan in (choice, *whole.values())]


@pytest.mark.parametrize("data", [uniform, constant_along_k, one_dominant_key])
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "tf32"])
def test_the_bound_grows_no_faster_than_k(device, precision, data):
    tf32, wrong = precision == "tf32", []
    for k in (500, 2048, 16384, 131072)[: 4 if device.type == "cuda" else 3]:
        a, b = (x.to(torch.float32 if tf32 else getattr(torch, precision)) for x in data(k, device))
        problem = Problem(a, b, out_dtype=torch.float32)
        expected = reference(problem)
        bound = error_bound(problem, expected, tf32=tf32) * max(1, k / (16384 if tf32 else 2048))
        with tf32_switch(tf32):
            ways = ways_to_multiply(a, b)
        for name, context in ways:
            with tf32_switch(tf32), context:
                out = ops.matmul(a, b, out_dtype=torch.float32)
            if precision == "float32" and name == "library":  # cuBLAS adds the terms one after another
                assert_within(out, expected, error_bound(problem, expected) * k / 64)
                continue
            try:
                assert_within(out, expected, bound)
            except AssertionError:
                wrong.append(
                    f"{name.split()[0]}: {((out - expected).abs() / bound).max():.2f} times the bound at K={k}"
                )
    assert not wrong, "; ".join(wrong)
