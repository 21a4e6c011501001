"""The dense products as registered ops: opcheck, autocast, compile, export, tracing, modes and subclasses."""

import pytest
import torch
from matmul_cases import Case, assert_accurate, tf32_switch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from ops import planner
from ops._matmul.spec import Problem

fusedops = torch.ops.fusedops


@pytest.fixture
def operands(any_device):
    """The operands of a call that has run once, which opens the shortcut to the binding."""
    torch._dynamo.reset()
    tensors = Case(7, 8, 13).build(any_device)[:4]
    ops.matmul_prelu(*tensors)
    return tensors


class Layer(torch.nn.Module):
    def __init__(self, b, bias, alpha):
        super().__init__()
        self.weight, self.bias, self.alpha = (torch.nn.Parameter(x) for x in (b.t(), bias, alpha))

    def forward(self, x):
        return ops.matmul_prelu(x, self.weight.t(), self.bias, self.alpha)


def assert_trains_alike(module, layer, x):
    found, expected = ((m(x), torch.autograd.grad(m(x).sum(), list(m.parameters()))) for m in (module, layer))
    torch.testing.assert_close(found, expected)


OPCHECKS = {
    "matmul_prelu": lambda a, b, bias, alpha: (fusedops.matmul_prelu.default, (a, b, bias, alpha)),
    "matmul_prelu.number": lambda a, b, *_: (fusedops.matmul_prelu.number, (a, b, None, 0.25)),
    "matmul_sigmoid": lambda a, b, bias, _: (fusedops.matmul_sigmoid.default, (a, b, bias)),
    "matmul": lambda a, b, bias, c: (fusedops.matmul.default, (a, b, bias, c), {"scale": 2.0, "activation": "gelu"}),
    "transposed": lambda a, b, *_: (fusedops.fused_matmul.default, tuple(Problem(a, b, transposed_out=True))),
}


@pytest.mark.parametrize("name", OPCHECKS)
def test_opcheck(device, name):
    tensors = [x.requires_grad_() for x in Case(5, 8, 13, a_batch=(2,)).build(device)[:4]]
    torch.library.opcheck(*OPCHECKS[name](*tensors))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 8), (8,), (1, 8)], ids=str)
def test_opcheck_of_the_backward_pass(any_device, shape, transposed):
    grad, z, alpha = (torch.randn(size).to(any_device) for size in (shape, shape, 8))
    arguments = (grad, z, alpha, "prelu", 0.0, transposed, torch.float32, torch.float32, True)
    torch.library.opcheck(fusedops.epilogue_backward.default, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("route", ["eager", "torch.ops", "compiled"])
def test_autocast(operands, dtype, route):
    a, b, bias, alpha = operands
    function = fusedops.matmul_prelu if route == "torch.ops" else ops.matmul_prelu
    if route == "compiled":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    b.requires_grad_()
    with torch.autocast(a.device.type, dtype):
        out = function(a.to(dtype), b, bias, alpha)
        with torch.no_grad():
            assert torch.equal(ops.matmul_prelu(*operands), out)
        out.sum().backward()
    assert_accurate(out, Problem(a.to(dtype), b.to(dtype), bias, alpha, activation="prelu"))
    assert b.grad.dtype == torch.float32


def test_a_backward_pass_inside_autocast_keeps_its_precision(operands):
    a = operands[0].requires_grad_()
    loss = ops.matmul(*operands[:3], c=operands[2]).sum()
    (expected,) = torch.autograd.grad(loss, a, retain_graph=True)
    with torch.autocast(a.device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, a)[0], expected)


def test_compiles_whole_and_once_for_all_batch_sizes(operands):
    layer = Layer(*operands[1:])
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (7, 129, 2, 1, 0):
        assert_trains_alike(compiled, layer, torch.randn(m, 13).to(operands[0].device))
        assert counter.frame_count == 1 or m < 2  # torch always specialises sizes 0 and 1


def test_every_op_compiles_with_numbers_that_change(operands):
    def model(a, b, bias, number):
        x = ops.matmul_prelu(a, b, None, number) + ops.matmul_sigmoid(a, b, bias)
        return ops.matmul(a, b, bias, activation="silu", scale=number, c=x, beta=2)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for number in (0.5, -2.0):
        torch.testing.assert_close(compiled(*operands[:3], number), model(*operands[:3], number))


def test_inductor(host):
    layer = Layer(*Case(7, 8, 13).build()[1:4])
    x = torch.randn(7, 13, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    grad = torch.randn(7, 8)
    found, expected = (torch.autograd.grad(module(x), [x, *layer.parameters()], grad) for module in (compiled, layer))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("route", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("where", ["host", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_tf32_switch_is_read_at_each_call(request, where, route):
    record = request.getfixturevalue("host") if where == "host" else None
    a, *parameters = Case(8, 8, 8).build("cpu" if record else "cuda")[:4]
    module = Layer(*parameters)
    if route == "compiled":
        module = torch.compile(module, backend="aot_eager", fullgraph=True)
    elif route == "exported":
        module = torch.export.export(module, (a,)).module()
    for allowed, training in [(False, False), (True, False), (True, True), (False, True)]:
        with tf32_switch(allowed), torch.set_grad_enabled(training):
            module(a)
        assert allowed == (record.allow_tf32 if record else planner.last_plan()[0].startswith("tf32"))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op_and_its_gradient(operands, strict):
    layer = Layer(*operands[1:])
    with torch.no_grad():
        program = torch.export.export(layer, operands[:1], dynamic_shapes=[{0: torch.export.Dim("m")}], strict=strict)
    assert fusedops.matmul_prelu.default in [node.target for node in program.graph.nodes]
    for version in (program, program.run_decompositions()):
        assert_trains_alike(version.module(), layer, torch.randn(20, 13).to(operands[0].device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_tracing_records_the_public_op(operands, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    layer = Layer(*operands[1:])
    with torch.no_grad():
        traced = torch.jit.trace(layer, operands[0]) if tracer == "jit" else torch.fx.symbolic_trace(layer)
    assert "fusedops" in traced.code
    assert_trains_alike(traced, layer, torch.randn(20, 13).to(operands[0].device))


def test_dispatch_modes_see_the_registered_op(operands):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **(options or {}))

    seen = []
    with Log():
        ops.matmul_prelu(*operands)
    assert seen == [fusedops.fused_matmul.default]
    graph = make_fx(lambda a, b, bias: ops.matmul_sigmoid(a, b, bias))(*operands[:3])
    assert torch.equal(graph(-operands[0], *operands[1:3]), ops.matmul_sigmoid(-operands[0], *operands[1:3]))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert ops.matmul_prelu(*operands).shape == (7, 8)


@pytest.mark.parametrize("index", range(4))
def test_subclasses_keep_their_type(operands, index):
    class Tagged(torch.Tensor):
        pass

    out = ops.matmul_prelu(*(x.as_subclass(Tagged) if i == index else x for i, x in enumerate(operands)))
    assert type(out) is Tagged
    assert torch.equal(out, ops.matmul_prelu(*operands))


def test_inference_mode(operands):
    layer = Layer(*operands[1:])
    with torch.inference_mode():
        results = [layer(operands[0].clone()), fusedops.matmul_prelu(*operands)]
    assert all(torch.equal(out, layer(operands[0])) for out in results)
