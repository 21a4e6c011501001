"""What the tests of the gated, grouped and quantised products share."""

import torch

from ops import planner
from ops._matmul.accuracy import assert_within, error_bound, reference
from ops._matmul.spec import Problem

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32)


def allow_definition(monkeypatch):
    monkeypatch.delenv("FUSEDOPS_REQUIRE_NATIVE", raising=False)


def maker(device, monkeypatch):
    """A function that makes random tensors on the device. Only CUDA is held to running our kernels."""
    if torch.version.hip or device.type == "npu":
        allow_definition(monkeypatch)
    return lambda *shape, dtype=torch.bfloat16: (torch.randn(shape) * 0.4).to(device, dtype)


def is_hopper(device):
    return device.type == "cuda" and not torch.version.hip and planner.card(device)[0] == 90


def expected_and_bound(a, b, bias=None, activation="none", b_up=None):
    """activation(a @ b + bias) * (a @ b_up) in float64, and how far the accuracy promise lets a result be from it."""
    problem = Problem(a, b, bias, activation=activation, b_up=b_up)
    expected = reference(problem)
    return expected, error_bound(problem, expected)


def assert_gated(out, a, b_gate, b_up):
    assert_within(out, *expected_and_bound(a, b_gate, None, "silu", b_up))


def assert_gradients_close(run, exact, tensors):
    """Holds the gradients of run(*tensors) to a few roundings of those of exact(*tensors in float64)."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
    out = run(*leaves)
    grad = torch.randn(out.shape).to(tensors[0].dtype)
    found = torch.autograd.grad(out, leaves, grad.to(out))
    for result, wanted, leaf in zip(found, torch.autograd.grad(exact(*wide), wide, grad.double()), leaves, strict=True):
        assert (result.shape, result.dtype) == (leaf.shape, leaf.dtype)
        assert (result.cpu() - wanted).norm() <= max(3 * torch.finfo(tensors[0].dtype).eps, 1e-5) * wanted.norm()


def plans_with_each_option():
    """As few plans for the latest product as have each kernel with each value of each option between them."""
    seen = set()
    for plan, *_ in planner.candidate_plans(planner.last_plan()[0]):
        kernel, *options = plan.split()
        if not seen.issuperset(pairs := {(kernel, option) for option in options}):
            seen |= pairs
            yield plan


def replayed(function):
    """Captures function() in a CUDA graph; returns a function that replays it and gives its result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return lambda: (graph.replay(), result)[1]
