"""The chain kernels. Each layer is held to the promises of a call of its own, on the input that the kernel gave it."""

import random

import pytest
import torch
from chains import in_float64, in_torch, make_chain, relative_error, tensors_of
from hard_inputs import HARD

import ops
from ops._matmul.accuracy import assert_accurate
from ops._mlp import api, autograd, operator
from ops._mlp.spec import by_layer, flatten

pytestmark = pytest.mark.cuda

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
SMOOTH = ["gelu", "gelu_tanh", "silu", "tanh", "sigmoid", None]
ACTIVATIONS = ["prelu", "prelu1", -0.5, "relu", *SMOOTH]
# Between them, these reach every kernel instance, with aligned and ragged widths and inputs wider than a tile.
CHAINS = [(32, 32, 32), (3, 20, 17, 1), (64, 64, 64, 64), (139, 50, 33, 6), (144, 80, 40, 1), (128, 128, 97, 128)]


@pytest.fixture(autouse=True)
def _only_the_kernels(monkeypatch):
    """The last argument forces a kernel where it would lose."""
    for module in (operator, autograd):
        monkeypatch.setattr(module.KERNEL, "run", lambda *arguments, run=module.KERNEL.run: run(*arguments, True))
        monkeypatch.setattr(module, "_one_by_one", lambda *_: pytest.fail("the layers ran one by one"))


def check_layers(x, *lists):
    """Returns each layer's output."""
    layers = [api._layer(index, *fields) for index, fields in enumerate(zip(*lists, strict=True))]
    results = by_layer(layers, operator.with_results(x, "mlp", *flatten(layers)))
    out = operator.fused_mlp(x, "mlp", *flatten(layers))
    torch.testing.assert_close(out, results[-1][0], rtol=0, atol=0, equal_nan=True)
    for layer, (out, z) in zip(layers, results, strict=True):
        problem = layer.problem(x, "mlp")
        assert_accurate(out, problem)
        if z is not None:
            assert_accurate(z, problem._replace(activation="none", alpha=None))
        x = out
    return [out for out, _ in results]


def gradients(function, arguments, upstream):
    out = function(*arguments)
    return torch.autograd.grad(out, tensors_of(*arguments), upstream.to(out.dtype))


def check_gradients(arguments):
    upstream = (torch.rand_like(ops.mlp(*arguments)) + 0.5) / 32  # float16 must hold a sum over all rows
    found, expected = gradients(ops.mlp, arguments, upstream), gradients(in_torch, in_float64(*arguments), upstream)
    limit = max(8 * torch.finfo(upstream.dtype).eps, 1e-5)
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert relative_error(one, other) < limit * (1 if one.numel() > 8 else 10)  # a few sums may nearly cancel
    return found


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", CHAINS)
def test_small_pass(widths, dtype):
    activations = [1.0, "silu", "tanh"][-len(widths) + 1 :]
    x, *rest = make_chain(widths, activations, dtype, "cuda", (83,), requires_grad=True)
    with torch.no_grad():
        x[5] = torch.arange(widths[0], device="cuda") == 1  # float32 computes such a row again
        check_layers(x, *rest)
    check_gradients((x, *rest))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [*CHAINS, (128,) * 9, (224, 32, 8)])
def test_many_turns_for_each_warp(widths, dtype):
    arguments = make_chain(widths, ["tanh"] * (len(widths) - 1), dtype, "cuda", (150_001,), requires_grad=True)
    with torch.no_grad():
        check_layers(*arguments)
    upstream = torch.randn(150_001, widths[-1], device="cuda") / 32
    check_gradients(arguments)
    first, second = (gradients(ops.mlp, arguments, upstream) for _ in range(2))
    assert all(map(torch.equal, first, second))


def _stored_oddly(rng, tensor):
    if not torch.is_tensor(tensor):
        return tensor
    kind = rng.choice(["dense", "dense", "transposed", "offset", "padded", "strided"])
    if kind == "transposed":
        return tensor.t().contiguous().t()
    start, step = int(kind == "offset"), 2 if kind == "strided" else 1
    length = tensor.shape[-1] * step
    store = tensor.new_full((*tensor.shape[:-1], length if kind == "dense" else (length + 8) // 8 * 8), torch.nan)
    return store[..., start : start + length : step].copy_(tensor)


@pytest.mark.parametrize("seed", range(30))
def test_random_chains(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    widest = rng.choice([32, 64, 128])
    widths = [rng.randint(1, rng.choice([widest, 160])), *(rng.randint(1, widest) for _ in range(rng.randint(2, 8)))]
    rows = (rng.choice([1, 17, 64, 1000, 20_011]),)
    x, *lists = make_chain(widths, rng.choices(ACTIVATIONS, k=len(widths) - 1), dtype, "cuda", rows)
    lists[1] = [rng.choice([bias, bias.float(), None]) for bias in lists[1]]
    check_layers(_stored_oddly(rng, x), *([_stored_oddly(rng, value) for value in values] for values in lists))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_of_each_activation(activation, dtype):
    rng = random.Random(str(activation))
    x, *lists = make_chain((45, 72, 40), [activation, None], dtype, "cuda", (700,))
    z = x.double() @ lists[0][0].double().t() + lists[1][0]
    x = x[z.abs().amin(1) > 1e-3]  # on a kink, either side is right
    arguments = (_stored_oddly(rng, x), *([_stored_oddly(rng, value) for value in values] for values in lists))
    for tensor in tensors_of(*arguments):
        tensor.requires_grad_()
    check_gradients(arguments)


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("harden", HARD)
def test_float32_keeps_its_bound(harden, width):
    a, b = torch.randn(200, width, device="cuda"), torch.randn(width, width, device="cuda")
    harden(a, b)
    identity, nothing = torch.eye(width, device="cuda"), [None, None]
    check_layers(a, [b.t(), identity], nothing, nothing)
    check_layers(a, [identity, b.t()], nothing, nothing)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_float32_error_on_data_of_one_sign(width):
    x, weight = torch.rand(500, width, device="cuda"), torch.rand(width, width, device="cuda")
    out = check_layers(x, [weight] * 2, [None] * 2, [None] * 2)[0]
    assert relative_error(out, x.double() @ weight.double().t()) < 5e-7


@pytest.mark.parametrize("width", [20, 64, 128])
def test_float32_selections_are_exact(width):
    x, weight = torch.randn(300, width, device="cuda", requires_grad=True), torch.randn(width, width, device="cuda")
    order, identity = torch.randperm(width, device="cuda"), torch.eye(width, device="cuda")
    out = ops.mlp(x, [identity, identity[order]])
    assert torch.equal(out, x[:, order])
    assert torch.equal(torch.autograd.grad(out, x, out)[0], x)
    assert torch.equal(ops.mlp(identity[order], [weight, identity]), weight.t()[order])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", CHAINS)
def test_special_values_and_rows_stay_apart(widths, dtype):
    x, *rest = make_chain(widths, ["relu", "prelu", "sigmoid"][-len(widths) + 1 :], dtype, "cuda", (100,))
    rest[0][1].abs_()  # so that infinities last
    clean = ops.mlp(x, *rest)
    x[0::8, 0], x[2::8, 1], x[4::8], x[6::8, 2] = torch.inf, torch.nan, 0, 1e-30
    assert torch.equal(check_layers(x, *rest)[-1][1::2], clean[1::2])
    rest[0][0][1, 1], rest[1][1][0] = -torch.inf, torch.inf
    check_layers(x, *rest)


def test_a_graph_replays_on_new_values():
    x, *rest = make_chain((64, 64, 64, 8), ["prelu", "tanh", None], torch.bfloat16, "cuda", (500,))
    ops.mlp(x, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.mlp(x, *rest)
    for tensor in tensors_of(x, *rest):
        tensor.mul_(0.5)
    graph.replay()
    assert torch.equal(out, ops.mlp(x, *rest))


def test_offsets_past_32_bits():
    x, *rest = make_chain((128, 128, 128), ["relu", None], torch.bfloat16, "cuda", (1,))
    out = ops.mlp(x.repeat(2**24 + 3, 1), *rest)
    assert torch.equal(out[-70:], ops.mlp(x, *rest).expand(70, -1))
