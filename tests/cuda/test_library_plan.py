"""The library plan: where the planner takes it, which needs no GPU, and its results, which do."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import CASES, DTYPES, Case, assert_accurate, random_case, tf32_switch

import ops
from ops import planner
from ops._matmul.accuracy import assert_within, error_bound, reference
from ops._matmul.operator import fused_matmul, with_preactivation


@pytest.mark.cuda
def test_every_layout_and_epilogue():
    rng = random.Random(0)
    bare = [replace(case, activation="none", bias=False, scale=-2.0) for case in CASES]
    for case in [*CASES, *bare, *(random_case(rng, 600) for _ in range(100))]:
        if case.k:
            problem = case.build("cuda")
            with planner.force_plan("library"):
                assert_accurate(fused_matmul(*problem), problem)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [40, 41])
def test_the_preactivation_is_kept(dtype, n):
    problem = Case(70, n, 56, dtype).build("cuda")
    linear = problem._replace(activation="none")
    with planner.force_plan("library"):
        out, z = with_preactivation(*problem)
    assert_accurate(out, problem)
    assert_within(z, reference(linear), error_bound(linear, reference(linear)))


@pytest.mark.cuda
@pytest.mark.parametrize(("m", "n"), [(33, 41), (4099, 1032)], ids=["whole", "in two parts"])
def test_gated_and_its_gradients(m, n):
    shapes = (m, 64), (64, n), (64, n)
    inputs = [torch.randn(shape, device="cuda").half().div(4).requires_grad_() for shape in shapes]
    a, gate, up = exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = F.silu(a @ gate) * (a @ up)
    with planner.force_plan("library"):
        out = ops.matmul_gated_silu(*inputs)
    torch.testing.assert_close(out.double(), expected, rtol=2**-10, atol=1e-5)
    for ours, theirs in zip(*map(torch.autograd.grad, (out.sum(), expected.sum()), (inputs, exact)), strict=True):
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.cuda
def test_half_sums_are_rounded_once():
    """cuBLAS cuts such a K into parts, whose sums PyTorch lets it round to bfloat16."""
    problem = Case(16, 16, 65536, torch.bfloat16, activation="none", bias=False).build("cuda")
    with planner.force_plan("library"):
        assert (fused_matmul(*problem) == reference(problem).bfloat16()).float().mean() > 0.97


@pytest.mark.cuda
def test_tf32_is_used_only_when_the_product_asks():
    problem = Case(256, 256, 256, torch.float32, activation="none").build("cuda")
    with planner.force_plan("library"), tf32_switch():
        exact, rough = (fused_matmul(*problem._replace(tf32_switch=switch)) for switch in ("off", "matmul"))
    assert_accurate(exact, problem)
    assert 1e-5 < (rough - exact).norm() / exact.norm() < 1e-3


@pytest.mark.cuda
def test_a_graph_replays_it():
    problem, graph = Case(300, 201, 129, torch.float16).build("cuda"), torch.cuda.CUDAGraph()
    with planner.force_plan("library"):
        fused_matmul(*problem)
        with torch.cuda.graph(graph):
            out = fused_matmul(*problem)
    problem.a.neg_()
    graph.replay()
    assert_accurate(out, problem)


@pytest.mark.cuda
@pytest.mark.parametrize("plan", ["library", "kernels"])
@pytest.mark.parametrize("shape", [(1, 512, 512), (512, 1, 512), (512, 512, 1)])
def test_vectors_keep_float32_under_tf32_as_in_cublas(plan, shape):
    problem = Case(*shape, torch.float32).build("cuda")
    with planner.force_plan(plan), tf32_switch():
        out = fused_matmul(*problem._replace(tf32_switch="matmul"))
    assert_accurate(out, problem)
