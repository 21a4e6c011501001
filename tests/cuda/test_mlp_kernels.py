"""The chain kernels. Each layer is held to the promises of a call of its own, on the input that the kernel gave it."""

import random
import re
from functools import partial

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
KERNELS = ["chosen", "few_rows", "many_rows"]  # in the order of MlpKernel
BOTH_KERNELS = pytest.mark.parametrize("forward_kernel", KERNELS[1:])


@pytest.fixture
def forward_kernel():
    return "many_rows"


@pytest.fixture(autouse=True)
def _only_the_kernels(monkeypatch, forward_kernel):
    """The last argument forces a kernel, even where another way would be faster."""
    for module, forced in ((operator, KERNELS.index(forward_kernel)), (autograd, True)):
        run = module.KERNEL.run
        monkeypatch.setattr(module.KERNEL, "run", lambda *arguments, run=run, last=forced: run(*arguments, last))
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


@pytest.mark.parametrize(
    ("forward_kernel", "widths", "dtype", "rows", "expected"),
    [
        ("few_rows", (64, 64, 8), torch.float32, 50_000, ["mlp_few_rows"]),
        ("many_rows", (64, 64, 8), torch.float32, 10, ["mlp_forward"]),
        ("chosen", (144, 80, 40, 1), torch.bfloat16, 100, ["mlp_few_rows"]),
        ("chosen", (32, 32, 32), torch.float32, 100, ["mlp_few_rows"]),
        ("chosen", (400, 32, 1), torch.float16, 5000, ["mlp_forward"]),
        ("chosen", (64, 64, 64, 8), torch.float32, 50_000, ["mlp_forward"]),
        ("chosen", (128, 128, 128), torch.float32, 100, []),
    ],
)
def test_the_kernel_that_runs(widths, dtype, rows, expected):
    arguments = make_chain(widths, [None] * (len(widths) - 1), dtype, "cuda", (rows,))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = ops.mlp(*arguments)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    assert re.findall("mlp_forward|mlp_few_rows", names) == expected
    assert relative_error(out, in_torch(*in_float64(*arguments))) < 8 * torch.finfo(dtype).eps


@pytest.mark.sanitizer
@BOTH_KERNELS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", CHAINS)
def test_small_pass(widths, dtype):
    activations = [1.0, "silu", "tanh"][-len(widths) + 1 :]
    x, *rest = make_chain(widths, activations, dtype, "cuda", (83,), requires_grad=True)
    with torch.no_grad():
        x[5] = torch.arange(widths[0], device="cuda") == 1  # float32 computes such a row again
        check_layers(x, *rest)
    check_gradients((x, *rest))


@pytest.mark.sanitizer
@pytest.mark.parametrize("forward_kernel", ["few_rows"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spare", [0, 2, 3, 125])
def test_the_longest_of_few_rows(spare, dtype):
    widths = (1024 // dtype.itemsize - spare, 128, 128, 3)
    check_layers(*make_chain(widths, ["prelu", "gelu", None], dtype, "cuda", (21,)))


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


def _stored_oddly(rng, tensor, has_dense_rows=False):
    if not torch.is_tensor(tensor):
        return tensor
    kind = rng.choice(["dense", "offset", "padded", *([] if has_dense_rows else ["dense", "transposed", "strided"])])
    if kind == "transposed":
        return tensor.t().contiguous().t()
    start, step = int(kind == "offset"), 2 if kind == "strided" else 1
    length = tensor.shape[-1] * step
    store = tensor.new_full((*tensor.shape[:-1], length if kind == "dense" else (length + 8) // 8 * 8), torch.nan)
    return store[..., start : start + length : step].copy_(tensor)


@BOTH_KERNELS
@pytest.mark.parametrize("seed", range(30))
def test_random_chains(seed, forward_kernel):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    widest = rng.choice([32, 64, 128])
    widths = [rng.randint(1, rng.choice([widest, 160])), *(rng.randint(1, widest) for _ in range(rng.randint(2, 8)))]
    rows = (rng.choice([1, 17, 64, 1000, 20_011]),)
    stored = partial(_stored_oddly, rng, has_dense_rows=forward_kernel == "few_rows")
    x, *lists = make_chain(widths, rng.choices(ACTIVATIONS, k=len(widths) - 1), dtype, "cuda", rows)
    lists[1] = [rng.choice([bias, bias.float(), None]) for bias in lists[1]]
    check_layers(stored(x), *([stored(value) for value in values] for values in lists))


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
@BOTH_KERNELS
def test_float32_keeps_its_bound(harden, width):
    a, b = torch.randn(200, width, device="cuda"), torch.randn(width, width, device="cuda")
    harden(a, b)
    identity, nothing = torch.eye(width, device="cuda"), [None, None]
    check_layers(a, [b.t().contiguous(), identity], nothing, nothing)
    check_layers(a, [identity, b.t().contiguous()], nothing, nothing)


@pytest.mark.parametrize("width", [32, 64, 128])
@BOTH_KERNELS
def test_float32_error_on_data_of_one_sign(width):
    x, weight = torch.rand(500, width, device="cuda"), torch.rand(width, width, device="cuda")
    out = check_layers(x, [weight] * 2, [None] * 2, [None] * 2)[0]
    assert relative_error(out, x.double() @ weight.double().t()) < 5e-7


@pytest.mark.parametrize("width", [20, 64, 128])
@BOTH_KERNELS
def test_float32_selections_are_exact(width):
    x, weight = torch.randn(300, width, device="cuda", requires_grad=True), torch.randn(width, width, device="cuda")
    order, identity = torch.randperm(width, device="cuda"), torch.eye(width, device="cuda")
    out = ops.mlp(x, [identity, identity[order]])
    assert torch.equal(out, x[:, order])
    assert torch.equal(torch.autograd.grad(out, x, out)[0], x)
    assert torch.equal(ops.mlp(identity[order], [weight, identity]), weight.t()[order])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", CHAINS)
@BOTH_KERNELS
def test_special_values_and_rows_stay_apart(widths, dtype):
    x, *rest = make_chain(widths, ["relu", "prelu", "sigmoid"][-len(widths) + 1 :], dtype, "cuda", (100,))
    rest[0][1].abs_()  # so that infinities last
    clean = ops.mlp(x, *rest)
    x[0::8, 0], x[2::8, 1], x[4::8], x[6::8, 2] = torch.inf, torch.nan, 0, 1e-30
    assert torch.equal(check_layers(x, *rest)[-1][1::2], clean[1::2])
    rest[0][0][1, 1], rest[1][1][0] = -torch.inf, torch.inf
    check_layers(x, *rest)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
def test_every_half_value_is_activated_within_an_ulp(activation, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)[:, None]
    one = x.new_ones(1, 1)
    expected = getattr(torch, activation)(x.double())
    info = torch.finfo(dtype)
    out = ops.mlp(x, [one, one], None, [None, activation]).double()
    torch.testing.assert_close(out, expected, rtol=info.eps, atol=info.eps * info.tiny, equal_nan=True)


@BOTH_KERNELS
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
