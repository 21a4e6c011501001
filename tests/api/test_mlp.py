"""ops.mlp on every device. The kernels' own tests are in tests/cuda/test_mlp_kernels.py."""

import io

import pytest
import torch
from chains import in_float64, in_torch, layer_by_layer, make_chain, relative_error, tensors_of
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import ops
from ops._mlp import chain
from ops._mlp.spec import Layer, flatten

WIDTHS, ACTIVATIONS = (13, 24, 9, 16, 3), ("prelu", "tanh", "silu", None)


@pytest.fixture(params=["cpu", "cpu, chained", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, monkeypatch):
    """Chained, the CPU takes the chain's own ops, which then run their layers one by one."""
    if request.param == "cpu, chained":
        monkeypatch.setattr(chain, "has_kernel", lambda x: True)
    return request.param.partition(",")[0]


def assert_close(found, expected, limit=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert relative_error(one, other) < limit


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-6), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_values(device, dtype, limit):
    activations = ["prelu", "relu", "gelu", -0.3, "silu", "tanh", "gelu_tanh", "prelu1", "sigmoid", None]
    arguments = make_chain((150, 80, 40, 33, 200, 17, 64, 128, 5, 20, 2), activations, dtype, device)
    arguments[2][3] = None
    out = ops.mlp(*arguments)
    assert out.dtype == dtype
    assert_close([out], [in_torch(*in_float64(*arguments))], limit)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (3, 5), (2, 1, 4)])
def test_leading_axes(where, rows):
    arguments = make_chain(WIDTHS, ACTIVATIONS, device=where, rows=rows, requires_grad=True)
    out, expected = ops.mlp(*arguments), in_torch(*arguments)
    torch.testing.assert_close(out, expected)
    leaves = tensors_of(*arguments)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))


def test_few_wide_float32_rows(where):
    """On a GPU, the binding takes these one layer at a time."""
    arguments = make_chain((100, 128, 128, 7), ("silu", "tanh", "gelu"), device=where, rows=(3,), requires_grad=True)
    exact = in_float64(*arguments)
    outs = (ops.mlp(*arguments), arguments), (in_torch(*exact), exact)
    assert_close(*([out, *torch.autograd.grad(out.sum(), tensors_of(*leaves))] for out, leaves in outs))
    with torch.no_grad():
        assert torch.equal(ops.mlp(*arguments), outs[0][0])


def test_defaults_and_parameter_lists(where):
    x, weights, _, _ = make_chain(WIDTHS, ACTIVATIONS, device=where)
    torch.testing.assert_close(
        ops.mlp(x, torch.nn.ParameterList(weights)), in_torch(x, weights, [None] * 4, [None] * 4)
    )


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1, 5), (2, 4, 8, 9), tuple(range(1, 10))])
def test_gradients(where, frozen):
    arguments = make_chain(WIDTHS, ACTIVATIONS, device=where, requires_grad=True)
    for index in frozen:
        tensors_of(*arguments)[index].requires_grad_(False)

    def gradients(function, arguments):
        leaves = [tensor for tensor in tensors_of(*arguments) if tensor.requires_grad]
        return torch.autograd.grad(function(*arguments).square().sum(), leaves)

    assert_close(gradients(ops.mlp, arguments), gradients(in_torch, in_float64(*arguments)))


def test_result_may_be_changed_in_place(where):
    arguments = make_chain(WIDTHS, ACTIVATIONS, device=where, requires_grad=True)
    found, expected = (torch.autograd.grad(f(*arguments).mul_(2).sum(), arguments[0]) for f in (ops.mlp, in_torch))
    assert_close(found, expected)


def test_a_pinn_loss_has_third_derivatives(where):
    def gradients(function, arguments):
        x, u = arguments[0], function(*arguments)
        (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (ddu,) = torch.autograd.grad(du[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((ddu.square().sum() + du.square().sum() + u.square().sum()), tensors_of(*arguments))

    arguments = make_chain(WIDTHS, ACTIVATIONS, device=where, requires_grad=True)
    assert_close(gradients(ops.mlp, arguments), gradients(in_torch, in_float64(*arguments)))


def _forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(x.view(2, 3, -1)),
    "hessian": lambda function, x: torch.func.hessian(lambda x: function(x).square().sum())(x),
    "vectorized": lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
    "forward mode": _forward_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(where, transform):
    x, *rest = make_chain(WIDTHS, ACTIVATIONS, device=where, rows=(6,))
    weights, biases, activations = rest
    layers = [Layer(weights[0], biases[0], activations[0], "prelu")]
    layers += [Layer(w, b, None, name or "none") for w, b, name in list(zip(*rest, strict=True))[1:]]
    expected = transform(lambda x: in_torch(x, *rest), x)
    assert_close([transform(lambda x: ops.mlp(x, *rest), x)], [expected])
    # An exported program holds the chain's op itself.
    assert_close([transform(lambda x: torch.ops.fusedops.fused_mlp(x, "mlp", *flatten(layers)), x)], [expected])


def test_autocast(where):
    arguments = make_chain(WIDTHS, ("silu", "tanh", "sigmoid", None), device=where, requires_grad=True)
    with torch.autocast(where, torch.bfloat16):
        out, expected = ops.mlp(*arguments), layer_by_layer(*arguments)
    found, wanted = (torch.autograd.grad(y.sum(), tensors_of(*arguments)) for y in (out, expected))
    assert out.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 for gradient in found)
    assert_close([out, *found], [expected, *wanted], 2e-2)


def test_compiles_once_for_any_number_of_rows(where):
    torch.compiler.reset()
    compiled = torch.compile(ops.mlp, backend="aot_eager", fullgraph=True)
    _, *rest = make_chain(WIDTHS, ACTIVATIONS, device=where, requires_grad=True)
    with torch.compiler.config.patch(recompile_limit=1):
        for rows in (37, 300):
            x = torch.randn(rows, WIDTHS[0], device=where, requires_grad=True)
            torch._dynamo.mark_dynamic(x, 0)
            outs = compiled(x, *rest), in_torch(x, *rest)
            assert_close(*([out, *torch.autograd.grad(out.square().sum(), tensors_of(x, *rest))] for out in outs))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.slopes = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3)), torch.nn.PReLU(8)

    def forward(self, x):
        weights, biases = [layer.weight for layer in self.layers], [layer.bias for layer in self.layers]
        return ops.mlp(x, weights, biases, [self.slopes.weight, "tanh", None])


def test_export_and_lower(where):
    net, x, file = Net().to(where), torch.randn(5, 8, device=where), io.BytesIO()
    program = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert ("fused_mlp" in str(program.graph)) == chain.has_kernel(x)
    torch.export.save(program, file)
    lowered = ops.lower(program)
    assert "fusedops" not in str(lowered.graph)
    x = torch.randn(9, 8, device=where)
    for other in (torch.export.load(io.BytesIO(file.getvalue())), lowered):
        torch.testing.assert_close(other.module()(x), net(x))


def test_symbolic_trace():
    net, x = Net(), torch.randn(5, 8)
    torch.testing.assert_close(torch.fx.symbolic_trace(net)(x), net(x))


def test_opcheck(where):
    x, (first, second), (bias, _), (alpha, _) = make_chain(
        (7, 12, 5), ("prelu", None), device=where, requires_grad=True
    )
    layers = [Layer(first, bias, alpha, "prelu"), Layer(second, activation="tanh")]
    assert set(torch.library.opcheck(torch.ops.fusedops.fused_mlp, (x, "mlp", *flatten(layers))).values()) == {
        "SUCCESS"
    }


def test_flops(where):
    arguments, counts = make_chain(WIDTHS, ACTIVATIONS, device=where, requires_grad=True), []
    for function in (ops.mlp, in_torch):
        with FlopCounterMode(display=False) as counter:
            function(*arguments).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("widths", "length"),
    [
        ((144, 80, 40, 1), 3),
        ((64, 64), 0),
        ((64, 64, 129, 64), 0),
        ((64, 64, 64, 256, 1), 2),
        ((784, 128, 64, 10), 0),
        ((8,) * 10, 4),
        ((8,) * 13, 8),
    ],
)
def test_run_length(monkeypatch, widths, length):
    x, weights, _, _ = make_chain(widths, [None] * (len(widths) - 1))
    layers = [Layer(weight) for weight in weights]
    assert chain.run_length(x, layers) == 0
    monkeypatch.setattr(chain, "has_kernel", lambda x: True)
    assert chain.run_length(x, layers) == length


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w, b, a: (x[:, 1:], w, b, a), ValueError, r"weights\[0\] must have shape \[N, 12\] to match x"),
        (lambda x, w, b, a: (x, [*w[:3], w[3].t()], b, a), ValueError, r"weights\[3\] .* to match weights\[2\]"),
        (lambda x, w, b, a: (x, [w[0].half(), *w[1:]], b, a), TypeError, r"weights\[0\] must have dtype"),
        (lambda x, w, b, a: (x, w, b[::-1], a), ValueError, r"biases\[0\] must have shape \[24\]"),
        (lambda x, w, b, a: (x, w, b[1:], a), ValueError, "biases must have 4 entries"),
        (lambda x, w, b, a: (x, w, b, [a[0][1:], *a[1:]]), ValueError, r"activations\[0\] must have shape"),
        (lambda x, w, b, a: (x, w, b, ["swish", *a[1:]]), ValueError, r"activations\[0\] must be None"),
        (lambda x, w, b, a: (x, w, b, [torch.relu, *a[1:]]), TypeError, r"activations\[0\] must be None"),
        (lambda x, w, b, a: (x, w, b, "relu"), TypeError, "activations must be a list"),
        (lambda x, w, b, a: (x, w[0], b, a), TypeError, "weights must be a list"),
        (lambda x, w, b, a: (x, [], None, None), ValueError, "at least one"),
        (lambda x, w, b, a: (x.long(), w, b, a), TypeError, "x must have dtype"),
        (lambda x, w, b, a: (x[0, 0], w, b, a), ValueError, "x must have shape"),
    ],
)
def test_errors_name_the_argument(where, change, error, message):
    with pytest.raises(error, match=f"mlp: .*{message}"):
        ops.mlp(*change(*make_chain(WIDTHS, ACTIVATIONS, device=where)))
