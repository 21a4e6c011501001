"""What the binding hands to a backend, and how Python routes calls to one."""

import gc
import warnings

import pytest
import torch
from host_backend import host_backend, serving_cpu
from matmul_cases import Case, assert_accurate
from torch.autograd import forward_ad
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import ops
from ops._core.activations import ACTIVATIONS
from ops._matmul.operator import fused_matmul
from ops._matmul.spec import Problem
from ops._native import backends as _backends
from ops._native.backends import Backend


@pytest.mark.parametrize(
    ("view", "b_batch", "batch", "m"),
    [
        (lambda x: x, (), 1, 24),
        (lambda x: x[..., 1:], (), 1, 24),
        (lambda x: x[0, 0, 0], (), 1, 1),
        (lambda x: x[:, :, -1], (), 1, 6),
        (lambda x: x[:, :2], (), 2, 8),
        (lambda x: x[:, :, :2], (), 2, 6),
        (lambda x: x.mT, (), 6, 5),
        (lambda x: x, (2, 3), 6, 4),
        (lambda x: x, (2, 1), 2, 12),
        (lambda x: x[0, 0], (7,), 7, 4),
        (lambda x: x[:, :, :1], (2, 3), 6, 1),
    ],
)
def test_leading_axes_fold_without_a_copy(host, view, b_batch, batch, m):
    a = view(torch.randn(2, 3, 4, 5))
    b = torch.randn(*b_batch, 9, a.shape[-1]).mT
    torch.testing.assert_close(ops.matmul(a, b), a @ b)
    assert (host.batch, host.m, host.a_data, host.b_data) == (batch, m, a.data_ptr(), b.data_ptr())


def test_only_the_operand_that_cannot_fold_is_copied(host):
    a, b = torch.randn(3, 2, 4, 5).transpose(0, 1), torch.randn(2, 3, 5, 6)
    torch.testing.assert_close(ops.matmul(a, b), a @ b)
    assert (host.batch, host.a_data == a.data_ptr(), host.b_data == b.data_ptr()) == (6, False, True)


def ops_called(function):
    with profile() as trace:
        function()
    return [event.name for event in trace.events()]


def test_a_training_step_is_two_native_calls(host):
    operands = [x.requires_grad_() for x in Case(5, 40, 7, a_batch=(2,)).build()[:4]]
    grad = torch.ones(2, 5, 40)
    ops.matmul_prelu(*operands)
    called = ops_called(lambda: torch.autograd.grad(ops.matmul_prelu(*operands), operands, grad))
    bookkeeping = ("aten::empty", "autograd", "torch::autograd::CppNode", "fusedops_versioned::record")
    expected = ["fusedops_host::matmul", "fusedops_host::matmul_backward"]
    assert [name for name in called if "::" in name and not name.startswith(bookkeeping)] == expected


def _with_compiled_autograd(out, leaves, grad):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        return torch.autograd.grad(out, leaves, grad)


def _under_a_mode(out, leaves, grad):
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(out, leaves, grad)
    assert counter.get_total_flops() == 2 * 2 * 10 * 6 * 7
    return found


def _with_a_tangent(out, leaves, grad):
    with forward_ad.dual_level():
        found = torch.autograd.grad(out, leaves, forward_ad.make_dual(grad, 2 * grad))
        return [forward_ad.unpack_dual(x).tangent for x in found]


def _twice(out, leaves, grad):
    first = torch.autograd.grad(out, leaves, grad, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


BACKWARD_PASSES = {
    "plain": torch.autograd.grad,
    "only a term": lambda out, leaves, grad: torch.autograd.grad(out, leaves[-1], grad),
    "negated": lambda out, leaves, grad: torch.autograd.grad(out, leaves, torch._neg_view(grad)),
    "old vmap": lambda out, leaves, grad: torch.autograd.grad(out, leaves, grad[None], is_grads_batched=True),
    "vmap": lambda out, leaves, grad: torch.vmap(lambda x: torch.autograd.grad(out, leaves, x))(grad[None]),
    "compiled": _with_compiled_autograd,
    "mode": _under_a_mode,
    "tangent": _with_a_tangent,
    "twice": _twice,
}


@pytest.mark.parametrize("backward", BACKWARD_PASSES.values(), ids=BACKWARD_PASSES)
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_compiled_node_serves_any_backward_pass(backward, has_bias, native_device):
    a, b, bias, alpha = (x.requires_grad_() for x in Case(5, 6, 7, a_batch=(2,)).build(native_device)[:4])
    leaves, bias = ([a, b, bias, alpha], bias) if has_bias else ([a, b, alpha], None)
    ops.matmul_prelu(a, b, bias, alpha)  # opens the bypass
    out, z = ops.matmul_prelu(a, b, bias, alpha), a @ b if bias is None else a @ b + bias
    assert "CppNode" in out.grad_fn.name() or native_device.type == "npu"
    grad = torch.randn_like(out)
    expected = backward(torch.where(z > 0, z, z * alpha), leaves, grad)
    torch.testing.assert_close(backward(out, leaves, grad), expected, rtol=1e-4, atol=1e-4)


def test_channels_first_training_copies_nothing(host):
    problem = Case(50, 6, 4, a_layout="col", a_batch=(3,), transposed_out=True).build()
    operands = [x.requires_grad_() for x in problem[:4]]
    grad = torch.ones(3, 6, 50).mT
    assert "aten::copy_" not in ops_called(lambda: torch.autograd.grad(fused_matmul(*problem), operands, grad))


@pytest.mark.parametrize(("wanted", "products"), [((0, 1), 2), ((0,), 1), ((1, 2), 1), ((2, 3), 0)])
def test_only_wanted_products_are_computed(host, wanted, products):
    out = ops.matmul_prelu(*(x.requires_grad_(i in wanted) for i, x in enumerate(Case(5, 6, 7).build()[:4])))
    before = host.products
    out.sum().backward()
    assert host.products - before == products


def test_no_tensor_outlives_a_call(host):
    operands = Case(5, 6, 7).build()[:4]
    counts = [x._use_count() for x in operands]
    for _ in range(2):
        out = ops.matmul_prelu(*operands)
        with pytest.raises(ValueError):
            ops.matmul_prelu(operands[1], *operands[1:])
    gc.collect()
    assert [x._use_count() for x in (*operands, out)] == [*counts, 1]


def test_scratch_and_running_out_of_it(host):
    problem = Case(5, 6, 7).build()
    try:
        host.scratch_bytes = 1000
        assert_accurate(ops.matmul_prelu(*problem[:4]), problem)
        host.scratch_bytes = 1 << 60
        with pytest.raises(torch.OutOfMemoryError, match=f"matmul_prelu: cpu is out of memory.* {1 << 60} bytes"):
            ops.matmul_prelu(*problem[:4])
        host.scratch_bytes = 0
        out = ops.matmul_prelu(problem.a.requires_grad_(), *problem[1:4])
        host.scratch_bytes = 1 << 60
        for call in (out.sum().backward, lambda: ops.matmul_prelu(*problem[:4])):
            with pytest.raises(torch.OutOfMemoryError, match="matmul_prelu: cpu is out of memory"):
                call()
    finally:
        host.scratch_bytes = 0
    with pytest.raises(torch.OutOfMemoryError):
        ops.matmul(torch.ones(1, 1).expand(1 << 29, 1), torch.ones(1, 1).expand(1, 1 << 29))


@pytest.fixture(params=["missing", "damaged"])
def broken_backend(request, tmp_path, monkeypatch):
    backend = Backend("cuda", "cpu", checks_itself=False)
    backend.build_record = {"problem": "nvcc was not found", "torch": "2.10.0"}
    backend.path = None
    if request.param == "damaged":
        backend.path = tmp_path / "libfusedops_cuda.so"
        backend.path.write_text("not a library")
    monkeypatch.setattr(_backends, "_warned", set())
    monkeypatch.delenv("FUSEDOPS_REQUIRE_NATIVE", raising=False)
    with serving_cpu(backend):
        yield "nvcc was not found" if request.param == "missing" else "built against torch 2.10.0, does not load"


def test_a_broken_backend_warns_once_with_cause_and_cure(broken_backend):
    problem = Case(5, 6, 7).build()
    with pytest.warns(RuntimeWarning, match=f"matmul_prelu.*{broken_backend}.*pip install"):
        assert_accurate(ops.matmul_prelu(*problem[:4]), problem)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.matmul_prelu(*problem[:4])


def test_requiring_native_makes_that_an_error_except_for_float64(broken_backend, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")
    with pytest.raises(RuntimeError, match=f"FUSEDOPS_REQUIRE_NATIVE.*{broken_backend}"):
        ops.matmul(torch.eye(2), torch.eye(2))
    assert ops.matmul(torch.eye(2).double(), torch.eye(2).double()).trace() == 2


@pytest.fixture
def untried(host, monkeypatch):
    """The host backend as one that has to prove itself."""
    monkeypatch.setattr(host_backend(), "checks_itself", True)
    return host


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_first_use_checks_itself_once_and_quietly(untried, context):
    a, random_state, before = torch.eye(2), torch.get_rng_state(), untried.products
    with context():
        ops.matmul(a, a)
    first = untried.products - before
    assert ops.matmul(a, a).trace() == 2
    assert first > 1 and untried.products - before == first + 1
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_check_waits_for_the_end_of_graph_capture(untried, monkeypatch):
    problem, before = Problem(torch.eye(2), torch.eye(2)), untried.products
    with monkeypatch.context() as capture:
        capture.setattr(Backend, "is_capturing", lambda _: True)
        fused_matmul(*problem)
    assert untried.products == before + 1
    fused_matmul(*problem)
    assert untried.products > before + 2


def test_a_wrong_kernel_is_caught_every_time(untried, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "prelu", ACTIVATIONS["relu"])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"failed its first-use check.*elements are wrong"):
            ops.matmul(torch.eye(2), torch.eye(2))
