"""Products with a quantised weight, against float64 on the values that it stands for."""

import io
from dataclasses import replace
from functools import partial

import pytest
import torch
from llm_support import (
    HALVES,
    allow_definition,
    assert_gated,
    assert_gradients_close,
    is_hopper,
    plans_with_each_option,
    replayed,
)

import ops
from ops import QuantizedWeight, planner
from ops._matmul.accuracy import assert_within, error_bound, reference, relative_rms_error
from ops._matmul.cases import LAYOUTS, Case
from ops._matmul.spec import Problem
from ops._quantized.codes import round_to_fp8

KINDS = ("int4", "int8", "fp8")
BF16 = torch.bfloat16


@pytest.fixture
def device(device, monkeypatch):
    if not is_hopper(device):
        allow_definition(monkeypatch)
    return device


@pytest.fixture
def hopper():
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper card")
    return torch.device("cuda")


class Trial:
    """A problem with its b quantised, and the float64 answer."""

    def __init__(self, problem, kind, group_size=128):
        self.problem, self.weight = problem, ops.quantize(problem.b, kind, group_size)
        a = round_to_fp8(problem.a) if kind == "fp8" else problem.a
        exact = problem._replace(a=a, b=self.weight.dequantize())
        self.expected = reference(exact)
        self.bound = error_bound(exact, self.expected, tf32=kind == "fp8")

    def run(self):
        a, _, bias, alpha, c, activation, slope, scale, beta, out_dtype = self.problem[:10]
        if activation == "prelu":
            return ops.matmul_prelu(a, self.weight, bias, slope if alpha is None else alpha, out_dtype=out_dtype)
        if activation == "sigmoid":
            return ops.matmul_sigmoid(a, self.weight, bias, out_dtype=out_dtype)
        name = None if activation == "none" else activation
        return ops.matmul(a, self.weight, bias, activation=name, scale=scale, c=c, beta=beta, out_dtype=out_dtype)

    def check(self):
        out = self.run()
        assert out.dtype == (self.problem.out_dtype or self.problem.a.dtype)
        assert_within(out, self.expected, self.bound)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("kind", KINDS)
def test_shapes(device, kind, group_size, dtype):
    for m, n, k in [(1, 1, 1), (3, 200, 1032), (70, 67, 45), (300, 136, 192), (5, 3, 0), (0, 4, 8), (4, 0, 8)]:
        Trial(Case(m, n, k, dtype, float32_out=True).build(device), kind, group_size).check()


OPTIONS = [
    *({"activation": name} for name in ("none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")),
    {"alpha": "single", "float32_terms": True},
    {"alpha": "number", "bias": False},
    {"activation": "relu", "scale": -0.5, "beta": 2.0},
    {"activation": "none", "beta": 1.0, "a_batch": (3,), "a_layout": "col"},
    {"a_batch": (2, 3)},
    *({"a_layout": layout} for layout in LAYOUTS),
]


@pytest.mark.parametrize("kind", KINDS)
def test_epilogues_and_layouts(device, kind):
    for options in OPTIONS:
        Trial(Case(21, 72, 136, BF16, **options).build(device), kind).check()
    problem = Case(21, 72, 136, BF16, activation="none").build(device)
    Trial(problem._replace(a=problem.a[0], c=problem.bias), kind).check()
    Trial(problem._replace(c=problem.bias), kind).check()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("kind", "levels"), [("int4", 16), ("int8", 256)])
def test_every_code_and_zero_point_decodes_exactly(device, kind, levels, dtype):
    codes, zeros = torch.arange(256)[:, None].expand(256, 514) % levels, torch.arange(514).expand(8, 514) % levels
    scales = torch.randn(8, 514) * 2.0 ** torch.randint(
        *((-24, 5) if dtype == torch.float16 else (-110, 100)), (8, 514)
    )
    weight = QuantizedWeight.from_codes(codes, scales, zeros, kind, 32, dtype=dtype).to(device)
    assert torch.equal(ops.matmul(torch.eye(256, dtype=dtype, device=device), weight), weight.dequantize())


def test_a_partial_last_group(device):
    codes, scales = torch.full((192, 72), 9), torch.tensor([[1.0], [2.0]]).expand(2, 72).half()
    weight = QuantizedWeight.from_codes(codes, scales, None, "int4").to(device)
    assert (ops.matmul(torch.ones(3, 192, dtype=torch.float16, device=device), weight) == 256).all()


@pytest.mark.parametrize("kind", KINDS)
def test_special_values_and_wide_ranges_in_a(device, kind):
    problem = Case(24, 72, 264, BF16, activation="none").build(device)
    problem.a[1, 5], problem.a[2, 200], problem.a[3, 263], problem.a[4] = torch.inf, torch.nan, -torch.inf, 0
    problem.a[5] *= 1e25
    problem.a[6] *= 1e-25
    problem.a[7, :128] *= 1e-12
    Trial(problem._replace(bias=None), kind).check()


@pytest.mark.parametrize(("kind", "limit"), [("int4", 0.11), ("int8", 0.008), ("fp8", 0.04)])
def test_distance_from_the_unquantised_product(device, kind, limit):
    a, b = Case(32, 256, 512, BF16).build(device)[:2]
    assert limit / 2 < relative_rms_error(ops.matmul(a, ops.quantize(b, kind)), reference(Problem(a, b))) < limit


def extended_trial(device, kind, rows, n, k, ends=None, gated=False, **options):
    """A function that runs and checks a gated product, or a grouped one whose groups have these ends."""
    batch = () if ends is None else (len(ends),)
    a, b, bias = Case(rows, 2 * n, k, BF16, b_batch=batch).build(device)[:3]
    gate, up = (ops.quantize(half, kind, 64) for half in b.chunk(2, -1))
    exact = Problem(round_to_fp8(a) if kind == "fp8" else a, gate.dequantize(), b_up=up.dequantize() if gated else None)
    if ends is None:
        exact, run = exact._replace(activation="silu"), partial(ops.matmul_gated_silu, a, gate, up)
    else:
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        options.update(offsets=offsets, bias=bias[:n] * torch.arange(len(ends), device=device)[:, None])
        exact, run = (
            exact._replace(**options),
            partial(ops.grouped_matmul, a, gate, b_up=up if gated else None, **options),
        )
    expected = reference(exact)
    bound = error_bound(exact, expected, tf32=kind == "fp8")
    return lambda: assert_within(run(), expected, bound)


ENDS = [5, 5, 6, 3, 41, 330]  # an empty group, one that runs backwards, and one of several tiles


@pytest.mark.parametrize("kind", KINDS)
def test_gated_and_grouped(device, kind):
    extended_trial(device, kind, 21, 72, 136, gated=True)()
    for n in (128, 72):  # the second starts its matrices inside a strip
        extended_trial(device, kind, 340, n, 136, ENDS)()
    rows = torch.arange(-3, 337, device=device) % 31 - 1
    extended_trial(device, kind, 29, 128, 200, ENDS, True, activation="gelu", row_index=rows, out_dtype=torch.float32)()
    extended_trial(device, kind, 1, 72, 136, [1], True, activation="silu")()


def test_gate_and_up_of_different_formats(device):
    a, b = Case(21, 72, 136, BF16, b_batch=(2,)).build(device)[:2]
    gate, up = ops.quantize(b[0], "int4"), ops.quantize(b[1], "int8", 32)
    assert_gated(ops.matmul_gated_silu(a, gate, up), a, gate.dequantize(), up.dequantize())
    stack, offsets = ops.quantize(b[:1], "int4"), torch.tensor([21], dtype=torch.int32, device=device)
    assert_gated(ops.grouped_matmul(a, stack, offsets, activation="silu", b_up=b[1:]), a, gate.dequantize(), b[1])


def test_gradients_of_a_grouped_product(device):
    a, b, bias = Case(21, 64, 136, BF16, b_batch=(2,)).build(device)[:3]
    weight = ops.quantize(b, "int4")

    def experts(w, a, bias):
        offsets, rows = (
            torch.tensor([5, 30], dtype=torch.int32, device=a.device),
            torch.arange(33, device=a.device) // 2,
        )
        return ops.grouped_matmul(a, w, offsets, bias, activation="silu", b_up=w, row_index=rows)

    assert_gradients_close(partial(experts, weight), partial(experts, weight.dequantize().cpu().double()), (a, bias))
    with pytest.raises(ValueError, match=r"offsets must have shape \[2\]"):
        ops.grouped_matmul(a, weight, torch.tensor([5], dtype=torch.int32, device=device))
    with pytest.raises(TypeError, match="row_index must"):
        ops.grouped_matmul(a, weight, torch.tensor([5, 9], dtype=torch.int32, device=device), row_index=a[0])


def test_float32_and_autocast(device, monkeypatch):
    problem = Case(21, 72, 136).build(device)
    trial = Trial(problem, "int8")
    with torch.autocast(device.type, BF16):
        out = trial.run()
    assert out.dtype == BF16 and relative_rms_error(out, trial.expected) < 2**-7
    if is_hopper(device):
        with pytest.raises(RuntimeError, match="take float16 and bfloat16"):
            trial.run()
    allow_definition(monkeypatch)
    trial.check()


def test_gradients_reach_everything_but_the_weight(device):
    a, b, bias, alpha, c = Case(21, 72, 136, BF16, beta=2.0).build(device)[:5]
    weight = ops.quantize(b, "int4")
    values = weight.dequantize().cpu().double()
    for function, tensors in (
        (lambda w, a, bias, alpha: ops.matmul_prelu(a, w, bias, alpha), (a, bias, alpha)),
        (lambda w, a, c: ops.matmul(a, w, activation="tanh", scale=0.5, c=c, beta=2.0), (a, c[0])),
        (lambda w, a: ops.matmul_gated_silu(a, w, w), (a,)),
    ):
        assert_gradients_close(lambda *x, f=function: f(weight, *x), lambda *x, f=function: f(values, *x), tensors)

    wanting = ops.quantize(b.requires_grad_(), "int4")
    out = ops.matmul(a.requires_grad_(), wanting)
    with pytest.raises(RuntimeError, match="matmul: a quantised weight has no gradient"):
        out.sum().backward()
    ops.matmul(a, wanting.requires_grad_(False)).sum().backward()


class Layer(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = weight, torch.nn.Parameter(bias)

    def forward(self, a):
        return ops.matmul(a, self.weight, self.bias, activation="gelu") + ops.matmul_gated_silu(
            a, self.weight, self.weight
        )


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_compile_and_export(device, kind):
    a, b, bias = Case(21, 72, 136, BF16).build(device)[:3]
    layer = Layer(ops.quantize(b, kind), bias)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(a), layer(a))
    assert torch.equal(*(torch.autograd.grad(run(a).sum(), layer.bias)[0] for run in (compiled, layer)))
    program = torch.export.export(layer, (a,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, buffer := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(buffer.getvalue())).module()(a[:5]), layer(a[:5]))


def test_errors(device):
    a, b, bias = Case(4, 6, 8, BF16).build(device)[:3]
    weight, damaged = ops.quantize(b, "int4"), ops.quantize(b, "int4")
    damaged.codes = damaged.codes[:, 16:]
    for call, error, message in (
        (lambda: ops.matmul(a[:, 1:], weight), ValueError, "b must have 7 rows"),
        (lambda: ops.matmul(a.half(), weight), TypeError, r"b must have dtype torch.float16 .* use b.to"),
        (lambda: ops.matmul(a, weight, bias[1:]), ValueError, r"bias must have shape \[6\]"),
        (lambda: ops.matmul(a, weight, c=a), ValueError, "c must broadcast"),
        (lambda: ops.matmul(a, weight, out_dtype=torch.int8), TypeError, "out_dtype must be"),
        (lambda: ops.matmul(a, ops.quantize(b, "int4").to("meta")), ValueError, "b must be on"),
        (lambda: ops.matmul(a, ops.quantize(b[None], "int4")), ValueError, r"a quantised b must have shape \[K, N\]"),
        (lambda: ops.matmul(a, damaged), ValueError, "b's codes and scales are not those of"),
    ):
        with pytest.raises(error, match=f"matmul: {message}"):
            call()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan(hopper, kind, dtype):
    kernels = set()
    for case, group_size in (
        (Case(300, 328, 200), 32),
        (Case(5, 136, 2120, activation="gelu", beta=2.0), 128),
        (Case(70, 67, 1032, float32_out=True), 64),
        (Case(1400, 3336, 328, bias=False, activation="none"), None),
    ):
        trial = Trial(replace(case, dtype=dtype).build(hopper), kind, group_size)
        trial.run()
        for plan in list(plans_with_each_option()):
            kernels.add(plan.split()[0])
            with planner.force_plan(plan):
                torch.full(trial.expected.shape, torch.nan, device=hopper)  # for the allocator to hand out again
                trial.check()
    family = "quantized_fp8" if kind == "fp8" else "quantized_integer"
    assert kernels == {name for name in planner.kernel_names() if family in name}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan_of_gated_and_grouped_products(hopper, kind):
    for check in (
        extended_trial(hopper, kind, 300, 328, 1096, gated=True),
        extended_trial(hopper, kind, 340, 384, 1096, ENDS, True, activation="silu"),
        extended_trial(hopper, kind, 3, 128, 2120, [0, 0, 2, 2]),  # few enough tiles to share out K
    ):
        check()
        for plan in list(plans_with_each_option()):
            with planner.force_plan(plan):
                torch.full((340, 384), torch.nan, device=hopper)
                check()


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS)
def test_small_pass(hopper, kind):
    trial = Trial(Case(19, 72, 200, BF16).build(hopper), kind, 64)
    for name in planner.kernel_names():
        if ("quantized_fp8" if kind == "fp8" else "quantized_integer") in name:
            with planner.force_plan(name):
                trial.check()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_same_bits_in_a_graph_and_from_unaligned_storage(hopper, kind):
    trial = Trial(Case(1, 256, 16384, BF16).build(hopper), kind)
    trial.check()
    replay = replayed(trial.run)
    trial.problem.a.neg_()
    expected = trial.run()
    assert all(torch.equal(replay(), expected) for _ in range(100))
    codes = trial.weight.codes
    trial.weight.codes = codes.new_empty(codes.numel() + 1)[1:].view_as(codes).copy_(codes)
    assert torch.equal(trial.run(), expected)
