from itertools import accumulate, pairwise

import pytest
import torch
from llm_support import (
    DTYPES,
    assert_gradients_close,
    expected_and_bound,
    maker,
    plans_with_each_option,
    replayed,
)

import ops
from ops import planner
from ops._core.activations import ACTIVATIONS, activate
from ops._matmul import groups
from ops._matmul.accuracy import assert_within
from ops._matmul.cases import LAYOUTS, lay_out

NAMED_ACTIVATIONS = [None, *(name for name in ACTIVATIONS if name not in ("none", "prelu"))]
ROWS = 300
OFFSETS = {
    "ragged": [1, 130, 137, 300],
    "empty groups": [0, 0, 200, 200],
    "all empty": [0, 0, 0, 0],
    "one has all": [0, 300, 300, 300],
    "out of order": [90, 20, 250, 100],
    "out of range": [-(2**31), 70, 2**31 - 1, -5],
}


@pytest.fixture
def make(device, monkeypatch):
    return maker(device, monkeypatch)


def int32(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def spans(offsets, rows):
    return list(pairwise(min(end, rows) for end in accumulate(offsets, max, initial=0)))


def gathered(a, row_index):
    if row_index is None:
        return a
    return torch.stack([a[row] if 0 <= row < len(a) else a.new_zeros(a.shape[1]) for row in row_index.tolist()])


def by_loop(a, b, offsets, bias=None, *, activation=None, b_up=None, row_index=None):
    a, parts = gathered(a, row_index), []
    for group, (begin, end) in enumerate(spans(offsets, len(a))):
        z = a[begin:end] @ b[group] + (0 if bias is None else bias.expand(len(b), -1)[group])
        parts.append(activate(z, activation or "none") * (1 if b_up is None else a[begin:end] @ b_up[group]))
    return torch.cat([*parts, a.new_zeros(len(a) - end, b.shape[-1])])


def assert_grouped(out, a, b, offsets, bias=None, *, activation=None, b_up=None, row_index=None, out_dtype=None):
    a = gathered(a, row_index)
    assert (out.shape, out.dtype) == ((len(a), b.shape[-1]), out_dtype or a.dtype)
    for group, (begin, end) in enumerate(spans(offsets, len(a))):
        own_bias, up = None if bias is None else bias.expand(len(b), -1)[group], None if b_up is None else b_up[group]
        assert_within(out[begin:end], *expected_and_bound(a[begin:end], b[group], own_bias, activation or "none", up))
    assert not out[end:].any()


def check(a, b, offsets, *arguments, **options):
    assert_grouped(
        ops.grouped_matmul(a, b, int32(offsets, a), *arguments, **options), a, b, offsets, *arguments, **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
def test_offsets(make, offsets, dtype):
    check(
        make(ROWS, 72, dtype=dtype),
        make(4, 136, 72, dtype=dtype).mT,
        offsets,
        make(4, 136, dtype=dtype),
        activation="sigmoid",
    )
    check(make(ROWS, 45, dtype=dtype), make(4, 45, 67, dtype=dtype), offsets)


@pytest.mark.parametrize("activation", NAMED_ACTIVATIONS)
def test_epilogues(make, activation):
    a, (b, b_up), offsets = make(ROWS, 72), make(4, 72, 272).chunk(2, -1), OFFSETS["out of order"]
    check(a, b, offsets, make(136, dtype=torch.float32), activation=activation, out_dtype=torch.float32)
    check(a, b, offsets, make(136, 4).t(), activation=activation, b_up=b_up)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(make, layout):
    for dtype in (torch.bfloat16, torch.float32):
        a, b = (lay_out(make(*shape, dtype=dtype), layout) for shape in ((304, 72), (4, 72, 40)))
        check(a, b, OFFSETS["ragged"])


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("source_rows", [50, 0])
def test_row_index(make, source_rows, index_dtype):
    a, row_index = make(source_rows, 72), torch.randint(-3, 54, (2 * ROWS,), dtype=index_dtype)
    row_index[0], row_index[2] = torch.iinfo(index_dtype).max, torch.iinfo(index_dtype).min
    check(a, make(4, 72, 40), OFFSETS["ragged"], make(40), row_index=row_index.to(a.device)[::2])


@pytest.mark.parametrize(("rows", "k", "n"), [(0, 8, 8), (5, 0, 8), (5, 8, 0), (5, 1, 1)])
def test_empty_axes(make, rows, k, n):
    tensors = make(rows, k), make(2, k, n), make(2, n)
    check(*tensors[:2], [2, 4], tensors[2])
    assert_gradients_close(
        lambda a, b, bias: ops.grouped_matmul(a, b, int32([2, 4], a), bias),
        lambda a, b, bias: by_loop(a, b, [2, 4], bias),
        tensors,
    )


def test_groups_do_not_see_each_others_special_values(make):
    a, b, offsets = make(ROWS, 72), make(4, 72, 40), [1, 130, 130, 290]
    a[0], a[295], b[2] = torch.nan, torch.inf, torch.nan
    check(a, b, offsets)
    (db,) = torch.autograd.grad(ops.grouped_matmul(a, b.requires_grad_(), int32(offsets, a)).sum(), b)
    assert db[0].isnan().all() and db[1:].isfinite().all() and not db[2].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
def test_gradients(make, offsets, dtype):
    for k, n, layout, activation in ((72, 136, "col", "gelu"), (45, 19, "row", None)):
        assert_gradients_close(
            lambda a, b, bias, act=activation: ops.grouped_matmul(a, b, int32(offsets, a), bias, activation=act),
            lambda a, b, bias, act=activation: by_loop(a, b, offsets, bias, activation=act),
            (make(ROWS, k, dtype=dtype), lay_out(make(4, k, n, dtype=dtype), layout), make(4, n, dtype=dtype)),
        )


@pytest.mark.parametrize("activation", NAMED_ACTIVATIONS)
def test_gradients_of_a_gated_and_gathered_product(make, activation):
    offsets, row_index = OFFSETS["out of order"], torch.randint(-2, 62, (ROWS,))

    def bound_to(function, offsets_for):
        return lambda a, b, b_up, bias: function(
            a, b, offsets_for(a), bias, activation=activation, b_up=b_up, row_index=row_index.to(a.device)
        )

    tensors = make(60, 72), make(4, 72, 40), make(4, 40, 72).mT, make(40, dtype=torch.float32)
    run = bound_to(ops.grouped_matmul, lambda a: int32(offsets, a))
    assert_gradients_close(run, bound_to(by_loop, lambda _: offsets), tensors)
    leaves = [x.requires_grad_() for x in tensors]
    first, second = (torch.autograd.grad(run(*leaves).sum(), leaves) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("gated", [False, True])
def test_second_derivatives(gated):
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (2, 3, 2), (2, 2), (2, 3, 2))
    ]
    offsets, row_index = torch.tensor([2, 4], dtype=torch.int32), torch.tensor([3, 0, 3, 9, 1])

    def run(a, b, bias, b_up=None):
        return ops.grouped_matmul(a, b, offsets, bias, activation="silu", b_up=b_up, row_index=row_index)

    assert torch.autograd.gradcheck(run, tensors[: 3 + gated])
    assert torch.autograd.gradgradcheck(run, tensors[: 3 + gated])


@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
@pytest.mark.parametrize("rows", [0, 3, ROWS])
def test_the_definition_for_accelerators_agrees_and_reads_nothing(rows, offsets):
    a, b, right = (torch.randn(shape, dtype=torch.float64) for shape in ((rows, 5), (4, 5, 6), (rows, 6)))
    ends = int32(offsets, a)
    torch.testing.assert_close(groups.product_by_tiles(torch.matmul, a, b, ends), by_loop(a, b, offsets))
    outer = torch.stack([a[begin:end].t() @ right[begin:end] for begin, end in spans(offsets, rows)])
    torch.testing.assert_close(groups.outer_by_tiles(torch.matmul, a, right, ends), outer)
    assert groups.product(torch.matmul, a.to("meta"), b.to("meta"), ends.to("meta")).shape == (rows, 6)


def test_autocast(make, device):
    a, b, bias = (make(*shape, dtype=torch.float32) for shape in ((9, 16), (2, 16, 8), (8,)))
    with torch.autocast(device.type, torch.bfloat16):
        out = ops.grouped_matmul(a, b, int32([4, 9], a), bias)
    assert_grouped(out, a.bfloat16(), b.bfloat16(), [4, 9], bias)


class Experts(torch.nn.Module):
    def forward(self, a, b, b_up, offsets, row_index):
        return ops.grouped_matmul(a, b, offsets, activation="silu", b_up=b_up, row_index=row_index)


def test_compile_and_export(make):
    tensors = make(6, 16), make(2, 16, 8), make(2, 16, 8)
    offsets, row_index = int32([4, 9], tensors[0]), torch.randint(6, (9,)).to(tensors[0].device)
    compiled = torch.compile(Experts(), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_gradients_close(
        lambda *tensors: compiled(*tensors, offsets, row_index),
        lambda a, b, b_up: by_loop(a, b, [4, 9], activation="silu", b_up=b_up, row_index=row_index),
        tensors,
    )
    program = torch.export.export(Experts(), (*tensors, offsets, row_index))
    arguments = (*tensors, offsets - 2, row_index)
    assert torch.equal(program.module()(*arguments), Experts()(*arguments))


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("a", lambda x: x[None], ValueError),
        ("b", lambda x: x[0], ValueError),
        ("b", lambda x: x[:, 1:], ValueError),
        ("b", lambda x: x.float(), TypeError),
        ("offsets", lambda x: x.long(), TypeError),
        ("offsets", lambda x: x[1:], ValueError),
        ("offsets", lambda x: x.tolist(), TypeError),
        ("offsets", lambda x: x.to("meta"), ValueError),
        ("bias", lambda x: x.expand(3, -1), ValueError),
        ("b_up", lambda x: x[..., 1:], ValueError),
        ("row_index", lambda x: x.float(), TypeError),
        ("row_index", lambda x: x[None], ValueError),
        ("activation", lambda _: "prelu", ValueError),
        ("out_dtype", lambda _: torch.float16, TypeError),
    ],
)
def test_errors(make, name, change, error):
    a, b = make(4, 8), make(2, 8, 6)
    good = {"a": a, "b": b, "offsets": int32([1, 4], a), "bias": make(6), "b_up": b, "row_index": int32([0, 1], a)}
    with pytest.raises(error, match=f"grouped_matmul: {name} must"):
        ops.grouped_matmul(**good | {name: change(good.get(name))})


@pytest.mark.cuda
def test_a_graph_follows_the_offsets_through_both_passes():
    a, b = (torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in ((50, 72), (4, 72, 136)))
    offsets, row_index = int32(OFFSETS["ragged"], a), torch.randint(50, (ROWS,), device="cuda")

    def step():
        out = ops.grouped_matmul(a, b, offsets, activation="silu", row_index=row_index)
        return out.detach(), *torch.autograd.grad(out.sum(), (a, b))

    replay = replayed(step)
    for ends in OFFSETS.values():
        offsets.copy_(int32(ends, a))
        assert all(map(torch.equal, replay(), step()))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("gated", "layout"), [(False, "col"), (False, "row"), (True, "col")])
def test_every_plan(gated, layout, dtype):
    a, both, bias = (
        torch.randn(shape, device="cuda").to(dtype) / 3 for shape in ((ROWS, 136), (4, 136, 528), (4, 264))
    )
    b, b_up = lay_out(both, layout).chunk(2, -1)
    options = (
        {"bias": bias, "activation": "silu", "b_up": b_up} if gated else {"bias": bias if layout == "row" else None}
    )
    check(a, b, OFFSETS["ragged"], **options)
    for plan in list(plans_with_each_option()):
        with planner.force_plan(plan):
            for name in ("ragged", "out of order"):
                check(a, b, OFFSETS[name], **options)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "n", "k"), [(torch.bfloat16, 72, 264), (torch.float16, 5, 37), (torch.float32, 36, 70)]
)
def test_small_pass(dtype, n, k):
    a, b, bias = (torch.randn(shape, device="cuda").to(dtype) / 3 for shape in ((30, k), (5, k, n), (5, n)))
    check(a, b, [0] * 5)
    for plan in list(plans_with_each_option()):
        with planner.force_plan(plan):
            check(a, b, [1, 20, 3, 20, 27], bias, activation="gelu")


def dealt_offsets(rows, groups):
    """Even, random, sparse and disordered offsets."""
    even = torch.arange(1, groups + 1) * rows // groups
    random = torch.randint(rows + 1, (groups,)).sort().values
    disordered = even + torch.randint(-3, 4, (groups,))
    disordered[groups // 3] = rows // 2
    return even, random, random // 97 * 97, disordered, torch.full((groups,), rows - 1)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tf32"), [*((dtype, False) for dtype in DTYPES), (torch.float32, True)])
@pytest.mark.parametrize(
    ("rows", "groups", "n", "k", "layout"),
    [(9000, 4500, 40, 72, "col"), (2100, 30, 3, 333, "row"), (5, 2500, 72, 24, "row"), (700, 700, 1, 3, "col")],
)
def test_every_plan_finds_the_group_of_each_row(rows, groups, n, k, layout, dtype, tf32, monkeypatch):
    """Small whole numbers make every product exact."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
    a, b, bias = (
        torch.randint(-1, 2, shape, device="cuda").to(dtype) for shape in ((rows, k), (groups, k, n), (groups, n))
    )
    b = lay_out(b, layout)
    ops.grouped_matmul(a, b, torch.zeros(groups, dtype=torch.int32, device="cuda"))
    plans = list(plans_with_each_option())
    for offsets in dealt_offsets(rows, groups):
        offsets = offsets.to("cuda", torch.int32)
        group = torch.searchsorted(offsets.cummax(0).values, torch.arange(rows, device="cuda"), right=True)
        used, group = group < groups, group.clamp(max=groups - 1)
        expected = ((a[:, :, None] * b[group]).float().sum(1) + bias[group]) * used[:, None]
        for plan in plans:
            torch.full((rows, n), torch.nan, dtype=dtype, device="cuda")  # for the allocator to hand out again
            with planner.force_plan(plan):
                assert torch.equal(ops.grouped_matmul(a, b, offsets, bias).float(), expected), plan


@pytest.mark.cuda
@pytest.mark.parametrize("n", [1024, 1021])
def test_rows_after_the_last_group_are_zero_when_earlier_tiles_have_used_the_buffers(n):
    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((12000, 64), (2, 64, n)))
    offsets = int32([4001, 9003], a)
    ops.grouped_matmul(a, b, offsets)
    for plan in list(plans_with_each_option()):
        with planner.force_plan(plan):
            assert not ops.grouped_matmul(a, b, offsets)[9003:].any(), plan


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, ROWS, 4000])  # enough for slices of K
def test_weight_gradient_on_every_plan_keeps_to_its_group(rows, dtype):
    left, right = (torch.randn(rows, width, device="cuda").to(dtype) for width in (264, 136))
    left[130:137] = right[130:137] = torch.nan
    torch.ops.fusedops.grouped_outer(left, right, int32(OFFSETS["ragged"], left), None)
    for plan in list(plans_with_each_option()):
        for offsets in OFFSETS.values():
            with planner.force_plan(plan):
                out = torch.ops.fusedops.grouped_outer(left, right, int32(offsets, left), None)
            for result, (begin, end) in zip(out, spans(offsets, rows), strict=True):
                assert_within(result, *expected_and_bound(left[begin:end].t(), right[begin:end]))
