"""tanh, sigmoid and add: the definition on the CPU, and the tile kernels on the host model and on real devices."""

import mmap
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matmul_cases import DTYPES
from torch._subclasses import FakeTensorMode
from wavefront_model import KERNEL_DEVICES, on_device

import ops

each_activation = pytest.mark.parametrize("name", ["tanh", "sigmoid"])
on_gpus = pytest.mark.parametrize("where", KERNEL_DEVICES[1:], indirect=True)


@pytest.fixture(params=["cpu", *KERNEL_DEVICES, pytest.param("ascend", marks=pytest.mark.ascend)])
def where(request):
    with on_device(request.param) as device:
        yield device


def assert_ulps(name, x):
    """Within 1 ulp in half and 4 in float32, subnormals included, with float64's NaNs and signs."""
    result, exact, limits = getattr(ops, name)(x), getattr(torch, name)(x.cpu().double()), torch.finfo(x.dtype)
    out = result.cpu()
    assert (out.dtype, out.shape) == (x.dtype, x.shape)
    assert torch.equal(out.isnan(), exact.isnan())
    assert torch.equal(out.signbit() | out.isnan(), exact.signbit() | exact.isnan())
    ulp = torch.ldexp(torch.full_like(exact, limits.eps / 2), torch.frexp(exact.abs().clamp(min=limits.tiny))[1])
    assert not ((out - exact).abs() > ulp * (4 if x.dtype == torch.float32 else 1)).any()
    return result


def assert_same_format(out, expected):
    assert (out.shape, out.dtype, out.device) == (expected.shape, expected.dtype, expected.device)
    assert all(a == b or size == 1 for size, a, b in zip(out.shape, out.stride(), expected.stride(), strict=True))


def assert_sum(x, y):
    out, expected = ops.add(x, y), x + y
    assert_same_format(out, expected)
    assert torch.equal(out, (x.float() + (y.float() if torch.is_tensor(y) else y)).to(expected.dtype))


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 9, 16, 17, 40, 70]), max_size=4).filter(
    lambda shape: torch.Size(shape).numel() < 30000
)


def draw_view(data, shape, device):
    """A tensor of this shape that is permuted, sliced, stepped, offset or expanded at random."""
    order = data.draw(st.permutations(range(len(shape))) | st.just(range(len(shape))[::-1]))
    strides, span = [0] * len(shape), 1
    for axis in order:
        strides[axis] = span * data.draw(st.sampled_from([1, 1, 1, 1, 1, 2, 0]))
        span = max(span, strides[axis] * (shape[axis] + data.draw(st.sampled_from([0, 0, 1, 8]))))
    offset = data.draw(st.sampled_from([0, 0, 1, 4, 8]))
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.randn(length).to(device, data.draw(st.sampled_from(DTYPES))).as_strided(shape, strides, offset)


@each_activation
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_half_value(name, dtype, where):
    assert_ulps(name, torch.arange(-32768, 32768, dtype=torch.int16, device=where).view(dtype))


@each_activation
def test_float32_over_every_exponent(name, where):
    patterns = torch.randint(-(2**31), 2**31, (100000,), dtype=torch.int32).view(torch.float32)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    assert_ulps(name, torch.cat([patterns, torch.linspace(-105, 20, 100000), special]).to(where))


@settings(max_examples=150)
@given(name=st.sampled_from(["tanh", "sigmoid"]), shape=shapes, data=st.data())
def test_activations_of_any_view(name, shape, data, where):
    x = draw_view(data, shape, where)
    assert_same_format(assert_ulps(name, x), x.tanh())


@settings(max_examples=300)
@given(shape=shapes, data=st.data())
def test_add_of_any_views(shape, data, where):
    def operand():
        kept = shape[data.draw(st.sampled_from([0, 0, 0, 1, 2, 4])) :]
        return draw_view(data, [data.draw(st.sampled_from([size, size, size, 1])) for size in kept], where)

    assert_sum(operand(), operand())


@settings(max_examples=100)
@given(shape=shapes, data=st.data())
@pytest.mark.parametrize("where", ["cpu", *KERNEL_DEVICES], indirect=True)
def test_the_compiler_is_told_the_real_strides(shape, data, where):
    x = draw_view(data, shape, where)
    y = draw_view(data, [data.draw(st.sampled_from([size, size, 1])) for size in shape], where)
    mode = FakeTensorMode()
    for op, arguments in [(ops.sigmoid, [x]), (ops.add, [x, y]), (ops.add, [y, x]), (lambda x: ops.add(x, 2), [x])]:
        assert_same_format(op(*map(mode.from_tensor, arguments)), op(*arguments))


@pytest.mark.parametrize(("x_dtype", "y_dtype"), list(product(DTYPES, DTYPES)))
def test_add_promotes_in_every_kernel(x_dtype, y_dtype, where):
    x, y = torch.randn(2, 72, 3, 72).to(where, x_dtype), torch.randn(2, 72, 3, 72).to(where, y_dtype)
    assert_sum(x, y)
    assert_sum(x[..., 1:], y[..., :-1])
    assert_sum(x[..., ::2], y[0, 0, 0, :36])
    assert_sum(x, y.transpose(1, 3))
    assert_sum(x[:, :1], y.transpose(1, 3))
    assert_sum(x, y[0, 0, 0, 0])
    assert_sum(x[0, 0, 0, 0], y)
    assert_sum(x[0, 0, 0, 0], y[0, 0, 0, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_scalars_are_not_rounded_first(dtype, where):
    x = torch.randn(1001).to(where, dtype)
    for y in (0.3, 70000, torch.tensor(0.3), torch.tensor(0.3, device=where)):
        assert_sum(x, y)
    assert_sum(torch.tensor(0.3), x)
    assert ops.add(x.new_tensor([-60000.0]), 70000).isfinite().all()


@pytest.mark.parametrize("count", [1, 7, 8, 9, 4095, 4096, 4097, 8199])
@pytest.mark.parametrize("offset", [0, 1])
def test_lengths_around_a_pack_and_a_tile(count, offset, where):
    x = torch.randn(count + offset).to(where, torch.bfloat16)[offset:]
    assert_ulps("tanh", x)
    assert_sum(x, x)


def test_many_axes(where):
    x = torch.randn([2] * 13).to(where)
    assert_sum(x, x.permute(*reversed(range(13))))
    for rank in (6, 7):  # around the most axes that the kernels with packs take
        x = torch.randn([2] * (rank - 1) + [8]).to(where)
        assert_sum(x, x.permute(*reversed(range(rank - 1)), -1))


def test_empty_tensors(where):
    x = torch.empty(3, 0, 5, device=where)
    assert ops.tanh(x).shape == ops.sigmoid(x).shape == ops.add(x, x.new_ones(5)).shape == (3, 0, 5)


@pytest.mark.parametrize("where", ["cpu", *KERNEL_DEVICES], indirect=True)
def test_float64(where):
    x = torch.randn(9, dtype=torch.float64).to(where)
    assert torch.equal(ops.tanh(x), x.tanh())
    assert torch.equal(ops.sigmoid(x), x.sigmoid())
    assert torch.equal(ops.add(x.half(), x), x.half() + x)
    assert_sum(x.half(), x[0])


@pytest.mark.parametrize("where", ["model"], indirect=True)
def test_offsets_past_32_bits(where):
    pitch = 2**31 + 8
    no_reserve = 0x4000  # MAP_NORESERVE: only the pages that are touched take memory
    storage = torch.frombuffer(mmap.mmap(-1, 2 * 3 * pitch, mmap.MAP_PRIVATE | no_reserve), dtype=torch.float16)
    rows = storage.view(3, pitch)[:, :48].copy_(torch.randn(3, 48))
    for x in (rows, rows[:, 1:], rows[:, ::2]):
        assert_ulps("tanh", x)


@on_gpus
def test_more_than_2_to_the_32_elements(where):
    if torch.cuda.mem_get_info(where)[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of device memory")
    x = torch.empty(2**16 + 1, 2**16 + 8, dtype=torch.bfloat16, device=where).uniform_(-2, 2)
    for view in (x, x[:, 1:], x[:, ::2]):
        assert torch.equal(ops.tanh(view)[:: 2**12], ops.tanh(view[:: 2**12].clone()))
    square = x[: 2**16, : 2**16]
    assert torch.equal(ops.add(square, square.t())[-3:], square[-3:] + square.t()[-3:])


@on_gpus
def test_runs_on_the_current_stream_in_a_graph(where):
    x, graph = torch.zeros(1000, device=where), torch.cuda.CUDAGraph()
    ops.tanh(x)
    with torch.cuda.graph(graph):
        out = ops.add(ops.tanh(x), x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, ops.tanh(x) + x)


def formula(library, x, y):
    return library.add(library.add(library.tanh(x), library.sigmoid(y)), 0.5)


def test_gradients(where):
    x, y = torch.randn(4, 9).to(where).requires_grad_(), torch.randn(9).to(where, torch.bfloat16).requires_grad_()
    found, expected = (torch.autograd.grad(formula(library, x, y).square().sum(), (x, y)) for library in (ops, torch))
    torch.testing.assert_close(found, expected)


def test_first_and_second_derivatives_in_both_modes():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (4,)]]
    options = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda x, y: formula(ops, x, y), inputs, **options)
    assert torch.autograd.gradgradcheck(lambda x, y: formula(ops, x, y), inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "in_dims"),
    [((5, 3), (2, 3), (0, None)), ((3, 5), (5, 2, 1), (1, 0)), ((4,), (5,), (None, 0)), ((5,), (), (0, None))],
)
def test_vmap_keeps_shapes_and_promotion(x_shape, y_shape, in_dims, where):
    x, y = torch.randn(x_shape).to(where, torch.float16), torch.randn(y_shape).to(where)
    samples = [
        [t if dim is None else t.select(dim, i) for t, dim in zip((x, y), in_dims, strict=True)] for i in range(5)
    ]
    expected = torch.stack([formula(ops, *sample) for sample in samples])
    torch.testing.assert_close(torch.vmap(lambda x, y: formula(ops, x, y), in_dims)(x, y), expected)


@pytest.mark.parametrize("where", ["cpu", *KERNEL_DEVICES[1:]], indirect=True)
def test_registration(where):
    x, y = torch.randn(4, 6).to(where).t().requires_grad_(), torch.randn(4).to(where).requires_grad_()
    namespace = torch.ops.fusedops
    for op, arguments in [(namespace.tanh, [x]), (namespace.sigmoid, [x]), (namespace.add.default, [x, y])]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(namespace.add.number, [x, 0.5]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("where", ["cpu", *KERNEL_DEVICES[1:]], indirect=True)
def test_compile_and_export(where):
    class Formula(torch.nn.Module):
        def forward(self, x, y):
            return formula(ops, x, y)

    x, y = torch.randn(4, 6).to(where), torch.randn(6).to(where)
    expected = formula(ops, x, y)
    assert torch.equal(torch.compile(Formula(), backend="aot_eager", fullgraph=True, dynamic=True)(x, y), expected)
    program = torch.export.export(Formula(), (x, y))
    assert str(program.graph).count("torch.ops.fusedops.") == 4
    assert torch.equal(program.module()(x, y), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.tanh([1.0]), TypeError, "tanh: x must be a tensor, got list"),
        (lambda x: ops.sigmoid(x.int()), TypeError, "sigmoid: x must have dtype .* got torch.int32"),
        (lambda x: ops.tanh(x.to_sparse()), TypeError, "tanh: x must be a dense tensor"),
        (lambda x: ops.add(x, "1"), TypeError, "add: y must be a tensor or a number, got str"),
        (lambda x: ops.add(x, x.long()), TypeError, "add: y must have dtype .* got torch.int64"),
        (lambda x: ops.add(x, x.t()), ValueError, r"add: y must broadcast with x of shape \[2, 3\], got \[3, 2\]"),
        (lambda x: ops.add(x, x.to("meta")), ValueError, "add: y must be on .* got meta"),
    ],
)
def test_bad_input(call, error, message, where):
    x = torch.ones(2, 3, device=where)
    ops.tanh(x)  # opens the shortcut, which must refuse the same calls
    with pytest.raises(error, match=message):
        call(x)
