"""What must hold for each kind of product: dense, gated, grouped and quantised."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from llm_support import allow_definition, assert_gradients_close
from matmul_cases import assert_accurate
from torch import nan, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import ops
from ops._matmul.accuracy import assert_within, error_bound, reference
from ops._matmul.operator import product
from ops._matmul.spec import Problem

fusedops = torch.ops.fusedops


def one_group(a):
    return torch.tensor([len(a)], dtype=torch.int32, device=a.device)


# Each takes a [M, K] and b [K, N]. The number counts its products.
KINDS = {
    "dense": (lambda a, b: ops.matmul(a, b, activation="tanh"), 1),
    "prelu": (lambda a, b: ops.matmul_prelu(a, b, None, 0.5), 1),
    "with c": (lambda a, b: ops.matmul(a, b, c=a.detach()[:, :1]), 1),
    "gated": (lambda a, b: ops.matmul_gated_silu(a, b, b), 2),
    "grouped": (lambda a, b: ops.grouped_matmul(a, b[None], one_group(a), activation="gelu"), 1),
    "grouped and gated": (lambda a, b: ops.grouped_matmul(a, b[None], one_group(a), b_up=b[None]), 2),
}
each_kind = pytest.mark.parametrize(("function", "products"), KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _grouped_products_may_fall_back(request, _common_setup, monkeypatch):
    if not request.node.get_closest_marker("cuda"):
        allow_definition(monkeypatch)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@each_kind
def test_flops_are_counted_and_only_wanted_gradients_computed(device, function, products):
    a, weight = leaves(device, (6, 4), (5, 4))
    one_pass = 2 * 6 * 5 * 4 * products
    for b in (weight.t(), weight.t().detach().requires_grad_()):
        assert flops(lambda b=b: function(a, b)) == one_pass
        assert flops(lambda b=b: function(a, b).sum().backward(retain_graph=True)) == 3 * one_pass
        for create_graph in (False, True):
            gradient = partial(torch.autograd.grad, create_graph=create_graph)
            assert flops(lambda b=b, gradient=gradient: gradient(function(a, b).sum(), a)) == 2 * one_pass
        assert flops(lambda b=b: torch.autograd.grad(function(a * 2, b).sum(), b)) == 2 * one_pass


def test_the_bypass_computes_only_wanted_gradients(host):
    a, weight, bias = leaves("cpu", (6, 4), (5, 4), 5)
    for wanted, products in (([a], 1), ([bias], 0), ([a, weight], 2)):
        loss = ops.matmul_sigmoid(a, weight.t(), bias).sum()
        before = host.products
        torch.autograd.grad(loss, wanted)
        assert host.products - before == products


def test_a_quantised_product_is_counted():
    assert flops(lambda: ops.matmul(torch.ones(6, 4), ops.quantize(torch.ones(4, 5), "int4"))) == 2 * 6 * 5 * 4


@each_kind
def test_selective_checkpointing_by_the_documented_names(function, products):
    a, b = leaves("cpu", (6, 4), (4, 4))
    names = [fusedops.fused_matmul.default, fusedops.fused_matmul_with_preactivation.default]

    def step(saved):
        policy = partial(create_selective_checkpoint_contexts, saved)
        checkpoint(lambda a: function(a, b).sin(), a, use_reentrant=False, context_fn=policy).sum().backward()

    assert flops(lambda: step([])) - flops(lambda: step(names)) == 2 * 6 * 4 * 4 * products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_sums_that_round_one_way(device, dtype):
    a, b = (torch.full(shape, 0.1, device=device, dtype=dtype) for shape in ((4, 16384), (16384, 8)))
    dense = Problem(a, b, out_dtype=torch.float32)
    grouped = dense._replace(b=b[None], offsets=one_group(a))
    # Tensor cores truncate as they add halves, so on such data the bound grows with K (docs/numerics.md).
    growth = 16384 / 2048 if device.type != "cpu" and dtype != torch.float32 else 1
    for problem in (dense._replace(activation="silu", b_up=b), grouped, grouped._replace(b_up=b[None])):
        expected = reference(problem)
        assert_within(product(problem), expected, error_bound(problem, expected) * growth)
    if dtype == torch.float32:  # a grouped weight's gradient sums over rows
        weight = a.new_zeros(1, 4, 8, requires_grad=True)
        ops.grouped_matmul(a.t(), weight, one_group(b)).backward(b)
        assert_accurate(weight.grad[0], dense)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        out = function(*arguments, **(options or {}))
        for x in out if isinstance(out, tuple | list) else [out]:
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return out


BROADCASTS = [((64, 2, 24), (1, 24, 40)), ((32, 2, 2, 24), (1, 2, 24, 40)), ((2, 32, 2, 24), (2, 1, 24, 40))]
BROADCASTS += [((1, 40, 24), (64, 24, 2)), ((2, 1, 40, 24), (32, 24, 2))]


@pytest.mark.parametrize("kind", ["dense", "gated"])
@pytest.mark.parametrize("shapes", BROADCASTS, ids=str)
def test_a_broadcast_operands_gradient_takes_no_more_memory_than_the_operands(device, shapes, kind):
    function, (a, b) = KINDS[kind][0], leaves(device, *shapes)
    out = function(a, b)
    with LargestTensor() as largest:
        torch.autograd.grad(out.sum(), (a, b))
    assert largest.elements <= max(x.numel() for x in (a, b, out))
    eager = (lambda a, b: (a @ b).tanh()) if kind == "dense" else (lambda a, b: F.silu(a @ b) * (a @ b))
    assert_gradients_close(function, eager, (a / 4, b))


@pytest.mark.parametrize("b_batch", [(1,), (1, 2)], ids=str)
def test_a_long_thin_product_does_not_copy_b_for_each_batch(b_batch):
    a, b = torch.randn(32, 2, 2, 512), torch.randn(*b_batch, 512, 64)
    with LargestTensor() as largest:
        out = ops._matmul.reference.product(a, b)
    assert largest.elements <= 2 * 512 * 64
    assert_accurate(out, Problem(a, b))


def kept_bytes(function):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = function()
    return sum(storages.values()), result


@pytest.mark.parametrize("kind", ["module", "prelu", "with c", "gated", "grouped"])
@pytest.mark.parametrize("transposed", [False, True])
def test_autocast_casts_a_weight_once_in_a_region(any_device, kind, transposed, monkeypatch):
    if kind == "grouped":
        allow_definition(monkeypatch)
    module = ops.fuse(nn.Sequential(nn.Linear(128, 128), nn.Tanh())).to(any_device)
    weight = module[0].weight

    def steps():
        x = torch.ones(1, 128, device=any_device, requires_grad=True) / 8
        with torch.autocast(any_device.type, torch.bfloat16):
            for _ in range(10):
                x = module(x) if kind == "module" else KINDS[kind][0](x, weight.t() if transposed else weight)
        return x

    kept, out = kept_bytes(steps)
    assert kept < 2 * 128 * 128 * 2
    assert torch.autograd.grad(out.sum(), weight)[0].dtype == torch.float32


def test_autocast_follows_a_weight_that_changes_and_keeps_a_views_gradient(any_device):
    a, weight = torch.ones(1, 2, device=any_device), nn.Parameter(torch.ones(3, 2, device=any_device))
    with torch.autocast(any_device.type, torch.bfloat16):
        with torch.no_grad():
            assert ops.matmul(a, weight.t()).tolist() == [[2, 2, 2]]
        out = ops.matmul(a, view := weight.t())
        assert torch.autograd.grad(out.sum(), view)[0].tolist() == [[1, 1, 1]] * 2
        with torch.no_grad():
            weight.mul_(2)
        assert ops.matmul(a, weight.t()).tolist() == [[4, 4, 4]]
    weight.data.mul_(2)
    with torch.autocast(any_device.type, torch.bfloat16), torch.inference_mode():
        assert ops.matmul(a, nn.Parameter(weight.t().clone())).tolist() == [[8, 8, 8]]
    with torch.autocast(any_device.type, torch.bfloat16):
        assert ops.matmul(a, weight.t()).tolist() == [[8, 8, 8]]


class Ignoring(nn.Module):
    def forward(self, a, b, bias, c):
        return ops.matmul(a, b, bias, c=c, beta=0.0)


def test_beta_0_ignores_c(any_device, monkeypatch):
    allow_definition(monkeypatch)
    a, b, bias, c = (torch.ones(shape).to(any_device, torch.bfloat16) for shape in ((2, 3), (3, 4), 4, (2, 4)))
    c, module = (c * nan).requires_grad_(), Ignoring()
    lowered = ops.lower(torch.export.export(module, (a, b, bias, c))).module()
    mapped = torch.vmap(module, (None, None, 0, None))(a, b, bias[None], c)
    quantised = module(a, ops.quantize(b, "fp8"), bias, c)
    out, tangent = torch.func.jvp(partial(module, a, b, bias), (c,), (c,))
    for result in (module(a, b, bias, c), lowered(a, b, bias, c), mapped, quantised, out, tangent + 4):
        assert (result == 4).all()
    assert not torch.autograd.grad(module(a, b, bias, c), c, c.detach())[0].any()
    with pytest.raises(ValueError, match="c must broadcast"):
        module(a, b, bias, a)


def opcheck_arguments(a, b, bias, offsets, rows):
    weight = ops.quantize(b[0].detach(), "int8")
    packed = (weight.codes, weight.scales, bias, None, None, "int8", 128, 8, False)
    return {
        "matmul_gated_silu": (a, b[0], b[1], None),
        "grouped_matmul": (a, b, offsets, bias, b.flip(0), rows, "silu", None),
        "grouped_outer": (a, a.flip(0), offsets, None),
        "fused_matmul": tuple(Problem(a, b, bias, activation="tanh", offsets=offsets)),
        "fused_matmul_with_preactivation": tuple(Problem(a, b[0], activation="silu", b_up=b[1])),
        "quantized_matmul": (a, *packed, "gelu", 0.0, 1.0, 1.0, None, "matmul"),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("matmul_gated_silu", "grouped_matmul", "grouped_outer", "quantized_matmul"),
        *("fused_matmul", "fused_matmul_with_preactivation"),
    ],
)
def test_opcheck(device, name, monkeypatch):
    allow_definition(monkeypatch)
    a, b, bias = (torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in ((5, 16), (2, 16, 8), 8))
    offsets, rows = torch.tensor([2, 4], dtype=torch.int32, device=device), torch.tensor([4, 0, 1], device=device)
    arguments = opcheck_arguments(a, b, bias, offsets, rows)[name]
    arguments = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
    torch.library.opcheck(getattr(fusedops, name).default, tuple(arguments))


@pytest.mark.parametrize("kind", ["gated", "grouped", "grouped and gated"])
def test_function_transforms(kind):
    function, (a, b) = KINDS[kind][0], (torch.randn(shape, dtype=torch.float64) for shape in ((3, 4), (4, 2)))
    expected = torch.autograd.functional.jacobian(function, (a, b))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(function, (0, 1))(a, b), expected)
    mapped = torch.vmap(function, (None, 0))(a, torch.stack([b, -b]))
    torch.testing.assert_close(mapped, torch.stack([function(a, b), function(a, -b)]))


@each_kind
def test_the_hessian_of_two_layers(function, products):
    x, b = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 3), (3, 3)))

    def loss(b):
        return function(function(x, b), b).square().sum()

    torch.testing.assert_close(torch.func.hessian(loss)(b), torch.autograd.functional.hessian(loss, b))
