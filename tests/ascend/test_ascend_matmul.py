"""The fused product on Ascend. Tests that take `npu` run in emulation and, where there is one, on the hardware."""

from functools import partial

import pytest
import torch
from ascend_emulation import mapped, mirror, sparse_file
from hypothesis import given, settings
from hypothesis import strategies as st
from llm_support import assert_gated
from matmul_cases import DTYPES, Case, assert_accurate
from ops.tiling.chips import KERNEL_UB_BYTES, SYSTEM_WORKSPACE_BYTES

import ops
from ops import tiling
from ops._core.activations import ACTIVATIONS
from ops._matmul.cases import LAYOUTS
from ops._matmul.operator import fused_matmul
from ops._matmul.spec import Problem
from ops._native.ascend import product
from ops._native.ascend.arguments import MatmulArguments

HALF = torch.float16
REFERENCE = Case(1024, 640, 256, HALF, b_layout="row", float32_terms=True, float32_out=True)
SPECIAL = [torch.nan, torch.inf, -torch.inf, 0.0, -1.0, 2.0, -1e-30, 1e30, -1e30]


def assert_runs(problem):
    assert_accurate(fused_matmul(*problem), problem)


@pytest.mark.parametrize(
    "case",
    [
        REFERENCE,
        Case(3, 5, 65_536, HALF),
        Case(2, 3, 70_001, b_layout="row"),
        Case(70, 50, 4100, a_layout="col", b_layout="row"),
        Case(2, 70_001, 3, torch.bfloat16, b_layout="row"),
        Case(70_001, 2, 3, HALF, a_layout="col"),
        Case(5, 1100, 9, HALF, a_batch=(50,), b_batch=(50,)),
        Case(9, 7, 5, a_batch=(2, 1), b_batch=(3,)),
        Case(9, 7, 5, HALF, "row-padded", a_batch=(2, 3), beta=0.5, activation="silu"),
        Case(9, 7, 0, float32_terms=True, beta=2.0, a_layout="col"),
        Case(9, 7, 0, activation="sigmoid", bias=False),
    ],
    ids=str,
)
def test_long_and_batched_problems(case, npu):
    assert_runs(case.build(npu))


sizes, layouts = st.integers(1, 40) | st.integers(1, 700), st.sampled_from(LAYOUTS)
random_cases = st.builds(
    Case,
    *(sizes, sizes, sizes, st.sampled_from(DTYPES), layouts, layouts),
    alpha=st.sampled_from(["columns", "single", "number"]),
    float32_terms=st.booleans(),
    float32_out=st.booleans(),
    beta=st.sampled_from([None, 0.5]),
    a_batch=st.sampled_from([(), (), (2,)]),
)


@settings(max_examples=40)
@given(case=random_cases)
def test_random_problems(case, npu):
    assert_runs(case.build(npu))


def test_reference_problem_on_two_cores_with_a_fixed_tile(emulator, monkeypatch):
    fixed = partial(tiling.generate, cores=2, base=(256, 128))
    monkeypatch.setattr(tiling, "generate", lambda problem, soc, cores: fixed(problem, soc))
    assert_runs(REFERENCE.build())
    (launch,) = emulator.launches
    assert (launch["blocks"], launch["products_with_bias"]) == (1, 2)
    assert (launch["unified_buffer_bytes"], launch["queue_buffers"]) == (KERNEL_UB_BYTES, 2)


def test_a_block_is_finished_in_bands(emulator, monkeypatch):
    emulator.chip = tiling.chip_named("Ascend910B4")
    monkeypatch.setattr(product, "SCRATCH_BYTES_PER_CORE", 1)
    assert_runs(Case(30_001, 9, 5, HALF, beta=1.0).build())
    (launch,) = emulator.launches
    assert launch["blocks"] == 20
    assert launch["products"] > 100
    assert launch["workspace_bytes"] - SYSTEM_WORKSPACE_BYTES < 30_001 * 9 * 4 / 2


@pytest.mark.parametrize("layout", ["row", "col", "row-padded", "col-offset"])
def test_operands_are_not_copied(emulator, layout):
    problem = Case(20, 24, 28, HALF, layout, layout, alpha="single", a_batch=(2,)).build()
    assert_runs(problem)
    (launch,) = emulator.launches
    assert launch["addresses"][:4] == [tensor.data_ptr() for tensor in problem[:4]]


def test_a_repeated_call_is_not_planned_again(emulator, monkeypatch):
    problem = Case(9, 7, 5, HALF, beta=0.5, a_batch=(2,)).build()
    assert_runs(problem)
    monkeypatch.setattr(product, "_plan", None)
    assert_runs(problem._replace(a=problem.a + 1, c=problem.c * 2))


def test_a_kept_plan_serves_only_calls_like_its_own(emulator):
    problem = Case(8, 8, 8, alpha="number").build()
    strided = Case(8, 8, 8, a_layout="strided").build().a
    changes = [{}, {"a": problem.a.t()}, {"a": strided}, {"a": strided}, {"bias": None}, {"slope": 2.0}, {"scale": 3.0}]
    for change in changes:
        assert_runs(problem._replace(**change))
    signs = [ops.matmul_prelu(-torch.ones(1, 1), torch.ones(1, 1), None, slope).signbit() for slope in (0.0, -0.0)]
    assert signs == [True, False]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_product_is_two_launches_and_rounds_once(emulator, dtype):
    a, b = Case(33, 2 * 45, 70, dtype, a_batch=(2,)).build()[:2]
    assert_gated(ops.matmul_gated_silu(a, *b.chunk(2, 1)), a, *b.chunk(2, 1))
    assert len(emulator.launches) == 2


def test_private_formats_are_unpacked_before_strides_are_read(emulator):
    problem = Case(9, 7, 5, beta=1.0).build()
    tiled = [torch.full_like(tensor, torch.nan) for tensor in problem[:5]]
    contents = {packed.data_ptr(): tensor for packed, tensor in zip(tiled, problem, strict=False)}
    emulator.unpacked = lambda tensor: contents[tensor.data_ptr()]
    assert_accurate(fused_matmul(*tiled, *problem[5:]), problem)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_range_and_special_values(activation, npu):
    z = torch.cat([torch.tensor(SPECIAL), torch.linspace(-110, 20, 2001), torch.logspace(-30, 0, 100)])
    problem = Problem(z[:, None].to(npu), torch.ones(1, 1, device=npu), activation=activation, slope=0.25)
    assert_runs(problem)


@pytest.mark.parametrize("small", [0.24, 0.99 / 128, 0.99 / 2048])
def test_small_terms_survive_a_large_one(small, npu):
    # Sized so that four terms, a slice or a plane falls just short of half an ulp of the first.
    a = torch.full((1, 16384), small * 2**-24).index_fill(1, torch.tensor(0), 1.0)
    assert_runs(Problem(a.to(npu), torch.ones(16384, 1, device=npu)))


@pytest.fixture
def one_cube(emulator):
    """Each of its two vector cores gets a large block of a product that is small enough to emulate."""
    emulator.chip = tiling.Chip("Ascend910B1", 1)
    return emulator


def test_l1_is_filled_several_tiles_at_a_time(one_cube):
    assert_runs(Case(256, 256, 2048, HALF).build())
    base_tiles = 2 * 2 * 2048 // 64  # of a and b, on two cores that each have one 128 x 256 x 64 tile
    assert one_cube.launches[0]["l1_copies"] <= base_tiles / 4


@pytest.mark.parametrize("k", [2048, 4096])
def test_float32_slices_do_not_multiply_the_traffic(one_cube, monkeypatch, k):
    problem = Case(1024, 256, k).build()
    assert_runs(problem)
    monkeypatch.setattr(product, "_launches", {})
    monkeypatch.setitem(product.SLICE_DEPTH, torch.float32, k)
    ops.matmul(problem.a, problem.b)
    sliced, whole = one_cube.launches
    assert sliced["products"] == 16 * whole["products"]
    assert sliced["cube_bytes"] < 1.2 * whole["cube_bytes"]


@pytest.mark.parametrize("k", [2048, 8192])
def test_a_large_blocks_worst_error_is_the_promised_one_for_each_2048_of_k(one_cube, k):
    a = torch.full((256, k), 0.24 * 2**-24).index_fill(1, torch.tensor(0), 1.0)
    a[1::2] = 0.1
    error = (ops.matmul(a, torch.ones(k, 128)) / a.double().sum(1, keepdim=True) - 1).abs().max()
    assert error <= k // 2048 * 2**-18


def test_half_results_are_rounded_once(npu):
    a, b = torch.tensor([[2048, 1], [60000, 60000]], dtype=HALF, device=npu), -torch.ones(2, 1, dtype=HALF, device=npu)
    assert ops.matmul_prelu(a, b, None, 0.375).tolist() == [[-768.5], [-44992.0]]


def test_gradients(npu):
    def gradients(device, dtype):
        leaves = [x.to(device, dtype).requires_grad_() for x in Case(33, 21, 17).build()[:4]]
        return [x.cpu().float() for x in torch.autograd.grad(ops.matmul_prelu(*leaves).sum(), leaves)]

    torch.testing.assert_close(gradients(npu, torch.float32), gradients("cpu", torch.float64))


def far_apart(folder, name, values, strides):
    """The values in a sparse file, with the given strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    return (
        mapped(sparse_file(folder / name, span * values.itemsize), values.dtype)
        .as_strided(values.shape, strides)
        .copy_(values)
    )


def test_input_offsets_past_32_bits(emulator):
    a, b, bias, alpha = Case(5000, 3, 4, HALF, b_layout="row", a_batch=(2,), b_batch=(2,)).build()[:4]
    a = far_apart(emulator.folder, "a", a, (4, 2**19, 1))
    b = far_apart(emulator.folder, "b", b, (2**32, 3, 1))
    assert_runs(Problem(a, b, bias, alpha, activation="prelu"))
    assert emulator.launches[0]["addresses"][:2] == [a.data_ptr(), b.data_ptr()]


def test_the_tallest_copy_of_long_rows_stays_within_int32(emulator):
    a, b = Case(40, 3, 4096, HALF, b_layout="row").build()[:2]
    b = far_apart(emulator.folder, "b", b, (2**21, 1))
    assert_runs(Problem(a, b))
    assert emulator.launches[0]["addresses"][1] == b.data_ptr()


def test_rows_too_far_apart_for_matmul_are_copied(emulator):
    a, b = Case(20, 3, 4, HALF).build()[:2]
    assert_runs(Problem(far_apart(emulator.folder, "a", a, (2**27, 1)), b))


def test_output_offsets_past_32_bits(emulator):
    # Told that 2^24 cores share the batch, the two that are launched do only its first and last two matrices.
    cores, folder = 2**24, emulator.folder
    plan = tiling.generate(tiling.Problem(16, 16, 16, bias=False))
    arguments = MatmulArguments(batch=cores + 2, cores=cores, a_pitch=16, b_pitch=16, depth=16, planes=1, band_rows=16)
    arguments.scale, arguments.tiling[:] = 1, plan
    mirror(folder / "ones", torch.ones(16, 16, dtype=HALF), copy=True)
    out = sparse_file(folder / "out", arguments.batch * 512)
    workspace = sparse_file(folder / "workspace", SYSTEM_WORKSPACE_BYTES + 2048)
    emulator.run("matmul_float16", 1, bytes(arguments), [folder / "ones"] * 2 + ["-"] * 3 + [out, "-", workspace])
    assert mapped(out, HALF)[-513:].tolist() == [0] + [16] * 512


def test_what_the_kernel_cannot_serve_falls_back_with_a_warning(emulator, monkeypatch):
    monkeypatch.setattr(product, "INT32_MAX", 8)
    problem = Case(9, 7, 5).build()
    with pytest.raises(RuntimeError, match=r"FUSEDOPS_REQUIRE_NATIVE.*below 2\^31"):
        fused_matmul(*problem)
    monkeypatch.delenv("FUSEDOPS_REQUIRE_NATIVE")
    with pytest.warns(RuntimeWarning, match="split the product"):
        assert_runs(problem)
    assert not emulator.launches


def test_first_use_checks_the_kernel_once(emulator, checking_itself):
    problem = Case(9, 7, 5).build()
    assert_runs(problem)
    trial_launches = len(emulator.launches) - 1
    assert_runs(problem)
    assert len(emulator.launches) - 2 == trial_launches > 0


def test_first_use_catches_a_wrong_kernel(emulator, checking_itself):
    emulator.matmul = lambda *arguments: arguments[5].zero_()
    with pytest.raises(RuntimeError, match="ascend backend's matmul kernel failed its first-use check"):
        fused_matmul(*Case(9, 7, 5).build())
