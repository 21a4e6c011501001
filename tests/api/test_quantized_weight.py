"""Making, moving and saving quantised weights."""

import copy
import io
from pathlib import Path

import pytest
import torch
from llm_support import DTYPES
from torch import nn

import ops
from ops import QuantizedWeight

KINDS = ("int4", "int8", "fp8")
GROUP_SIZES = (32, 64, 128, None)


def for_each_row(values, group_size, k):
    return values.repeat_interleave(group_size or k, 0)[:k]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_error_is_half_a_step_of_each_groups_own_grid(device, kind, group_size, dtype):
    b = (torch.randn(200, 136) * torch.logspace(-2, 2, 136)).to(dtype)
    b[32:64] /= 16
    b[:, 3], b[:, 4], b[:, 5] = 0, 1.5, -b[:, 5].abs()
    if kind == "fp8" and device.type == "npu":
        pytest.skip("Ascend has no fp8 dtype")
    values = ops.quantize(b.to(device), kind, group_size).dequantize().cpu()
    assert (values.shape, values.dtype) == (b.shape, dtype)
    b = b.double()
    if kind == "fp8":
        allowed = b.abs() / 16 + b.abs().amax(0) * 2**-17
    else:
        spans = torch.stack([g.amax(0).clamp(min=0) - g.amin(0).clamp(max=0) for g in b.split(group_size or 200)])
        steps = for_each_row(spans, group_size, 200) / (15 if kind == "int4" else 255) + 2**-24
        allowed = (steps / 2 + 1e-4 * steps) * (1 + 2 * torch.finfo(dtype).eps) + b.abs() * torch.finfo(dtype).eps
    assert ((values - b).abs() <= allowed).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_and_empty_weights(kind):
    stack = torch.randn(3, 40, 128)
    expected = torch.stack([ops.quantize(b, kind, 32).dequantize() for b in stack])
    assert torch.equal(ops.quantize(stack, kind, 32).dequantize(), expected)
    for shape in ((0, 5), (5, 0)):
        assert ops.quantize(torch.ones(shape), kind).dequantize().shape == shape


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize(("kind", "levels"), [("int4", 16), ("int8", 256)])
def test_from_codes(kind, levels, group_size):
    groups = -(-200 // (group_size or 200))
    codes, zeros = torch.randint(levels, (200, 72)), torch.randint(levels, (groups, 72))
    scales = torch.randn(groups, 72).half()
    for given, used in ((zeros, zeros), (zeros.half(), zeros), (None, torch.full_like(zeros, levels // 2))):
        expected = (codes - for_each_row(used, group_size, 200)).half() * for_each_row(scales, group_size, 200)
        assert torch.equal(QuantizedWeight.from_codes(codes, scales, given, kind, group_size).dequantize(), expected)


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
def test_saving(kind):
    weight = ops.quantize(torch.randn(100, 70).bfloat16(), kind, 64)
    state = saved_and_loaded(Layer(weight).state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    empty, meta = (Layer(QuantizedWeight((100, 70), kind, 64, dtype=torch.bfloat16, device=d)) for d in ("cpu", "meta"))
    empty.load_state_dict(state)
    meta.load_state_dict(state, assign=True)
    opened = QuantizedWeight.from_state_dict(state, "weight.")
    for restored in (empty.weight, meta.weight, opened, saved_and_loaded(weight), copy.deepcopy(weight)):
        assert torch.equal(restored.dequantize(), weight.dequantize())

    with pytest.raises(ValueError, match=r"weight\.: expected shape, kind and group size"):
        Layer(QuantizedWeight((99, 70), kind, 64)).load_state_dict(state)
    state["weight._extra_state"][0] = 2
    with pytest.raises(ValueError, match="format version 2; upgrade"):
        empty.load_state_dict(state)


def test_version_1_still_opens():
    for kind, saved in torch.load(Path(__file__).parents[1] / "data/quantized-v1.pt", weights_only=True).items():
        weight = QuantizedWeight.from_state_dict(saved["state"])
        assert weight.kind == kind and torch.equal(weight.dequantize(), saved["values"])


@pytest.mark.parametrize("kind", KINDS)
def test_moving_and_casting(device, kind):
    layer = Layer(ops.quantize(torch.randn(100, 70), kind))
    before = layer.weight.dequantize()
    weight = layer.to(device, torch.float16).weight
    assert (weight.device.type, weight.dtype) == (device.type, torch.float16)
    torch.testing.assert_close(weight.cpu().dequantize(), before.half(), atol=0, rtol=2**-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 65504])
def test_weights_that_cannot_be_quantised(kind, value):
    b = torch.ones(40, 8, dtype=torch.float16)
    b[39, 7], b[38, 7] = value, -value
    with pytest.raises(ValueError, match=r"quantize: .*(must be finite|too large)"):
        ops.quantize(b, kind)


@pytest.mark.parametrize("group_size", [0, 16, 48, 256, 128.0, True, "128"])
def test_bad_group_sizes(group_size):
    with pytest.raises(ValueError, match="quantize: group_size must be 32, 64, 128, or None"):
        ops.quantize(torch.ones(512, 8), "int4", group_size)


def test_ways_to_say_a_whole_column():
    assert [ops.quantize(torch.ones(200, 8), "int8", size).group_size for size in (None, -1, 200)] == [None] * 3


CODES, SCALES = torch.zeros(64, 8, dtype=torch.uint8), torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.quantize(torch.ones(8, 8), "int2"), ValueError, "kind must be one of"),
        (lambda: ops.quantize(torch.ones(8), "int4"), ValueError, r"b must have shape \[K, N\]"),
        (lambda: ops.quantize(CODES, "int4"), TypeError, "b must have dtype"),
        (lambda: ops.quantize([[1.0]], "int4"), TypeError, "b must be a tensor"),
        (lambda: ops.quantize(SCALES, "int4").requires_grad_(), RuntimeError, "has no gradient"),
        (lambda: QuantizedWeight.from_codes(CODES + 16, SCALES, None, "int4", 32), ValueError, "codes .* 0 to 15"),
        (
            lambda: QuantizedWeight.from_codes(CODES.int() - 1, SCALES, None, "int8", 32),
            ValueError,
            "codes .* 0 to 255",
        ),
        (lambda: QuantizedWeight.from_codes(CODES, SCALES, SCALES / 2, "int4", 32), ValueError, "zeros must be whole"),
        (lambda: QuantizedWeight.from_codes(CODES, SCALES / 0, None, "int4", 32), ValueError, "scales must be finite"),
        (lambda: QuantizedWeight.from_codes(CODES, SCALES, None, "int4", 64), ValueError, r"shape \[1, 8\]"),
        (lambda: QuantizedWeight.from_codes(CODES, SCALES, None, "fp8", 32), ValueError, "kind must be one of"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_zero_point_past_the_codes_is_refused():
    with pytest.raises(ValueError, match="zeros must be whole numbers from 0 to 15; after adding 1 to GPTQ's"):
        QuantizedWeight.from_codes(CODES, SCALES, SCALES * 16, "int4", 32)


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_weights_survive_float16(device, kind, dtype, monkeypatch):
    monkeypatch.delenv("FUSEDOPS_REQUIRE_NATIVE", raising=False)
    b = torch.randn(256, 16) * torch.tensor([1e-4 if kind == "int8" else 4e-6, 1.0]).repeat(8) / 10
    weight = ops.quantize(b.to(device, dtype), kind)
    loaded = QuantizedWeight(b.shape, kind, dtype=torch.float16, device=device)
    loaded.load_state_dict(weight.state_dict())
    with torch.autocast(device.type, torch.float16):
        under_autocast = ops.matmul(torch.eye(256, device=device), weight)
    before = weight.dequantize().float()
    step = (before.amax(0) - before.amin(0)) / (15 if kind == "int4" else 255)
    for after in (under_autocast, loaded.dequantize(), weight.half().dequantize()):
        assert ((after - before).abs() <= step / 2 + 2**-23 + before.abs() * 2**-8).all()
        torch.testing.assert_close(after[:, 1::2].float(), before[:, 1::2], rtol=2**-7, atol=0)


def test_weights_too_large_for_float16_are_refused_and_kept():
    weight = ops.quantize(torch.full((64, 8), 1e6), "int8")
    with pytest.raises(ValueError, match=r"too large to be quantised in torch\.float16"):
        weight.half()
    assert weight.dtype == torch.float32 and weight.dequantize().isfinite().all()


@pytest.mark.parametrize(("field", "value"), [(1, 3), (2, 48), (3, -1), (4, 2**20), (4, -64), (5, 2**62)])
def test_a_damaged_header_is_refused_before_anything_is_allocated(field, value):
    state = ops.quantize(torch.ones(64, 8), "int8").state_dict()
    state["_extra_state"][field] = value
    with pytest.raises(ValueError, match="header"):
        QuantizedWeight.from_state_dict(state)
