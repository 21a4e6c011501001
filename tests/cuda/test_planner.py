"""The CUDA planner, through the built library. None of this needs a GPU."""

import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies

from ops import planner
from ops._native.backends import BACKENDS
from ops.tuning import file

pytestmark = pytest.mark.skipif(BACKENDS["cuda"].path is None, reason="the CUDA backend is not built")

A100 = (80, 108)
LAYOUTS = ["row", "col", "row-unaligned", "col-unaligned"]
BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "tf32": 4}

sizes = strategies.floats(0, 17).map(lambda exponent: round(2**exponent))


def plain(m, n, k, dtype="bfloat16", batch=1, layouts=("row", "col", "row")):
    return f"{dtype} {dtype.replace('tf32', 'float32')} {batch} {m} {n} {k} {' '.join(layouts)} plain"


def best(signature, card=planner.H100):
    return planner.candidate_plans(signature, card)[0]


@pytest.fixture
def hopper():
    if not any(name.startswith("hopper") for name in planner.kernel_names()):
        pytest.skip("the library was built without the Hopper kernels")


@settings(max_examples=300)
@given(
    strategies.tuples(sizes, sizes, sizes),
    strategies.sampled_from(list(BYTES)),
    strategies.sampled_from([1, 1, 5, 70000]),
    strategies.tuples(*[strategies.sampled_from([*LAYOUTS, "strided"])] * 2, strategies.sampled_from(LAYOUTS)),
    strategies.sampled_from([planner.H100, A100, (86, 28), (120, 170)]),
)
def test_every_problem_has_a_plan_within_the_scratch_bound(shape, dtype, batch, layouts, card):
    m, n, k = shape
    elements = batch * (m * k + k * n + m * n)
    candidates = planner.candidate_plans(plain(m, n, k, dtype, batch, layouts), card)
    assert candidates or elements > 1 << 37  # no card holds that
    times = [candidate.microseconds for candidate in candidates]
    assert times == sorted(times) and all(time > 0 for time in times)
    assert len({candidate.plan for candidate in candidates}) == len(candidates)
    for plan, _, scratch in candidates:
        assert scratch < 2 * elements * BYTES[dtype] + (32 << 20)
        assert card[0] == 90 or plan.startswith(("portable", "library"))


def test_no_kernel_name_starts_another():
    names = planner.kernel_names()
    assert all(sum(other.startswith(name) for other in names) == 1 for name in names)


@pytest.mark.parametrize("dtype", BYTES)
def test_large_problems_take_the_hopper_kernels(hopper, dtype):
    assert best(plain(4096, 4096, 4096, dtype)).plan.startswith("hopper")
    assert best(plain(4097, 4099, 4101, dtype, layouts=["row-unaligned"] * 3)).plan.startswith("hopper")


def test_a_file_with_plans_of_the_first_release_opens_whole(hopper, monkeypatch):
    """Its plans are that planner's candidates, picked to cover every kernel, option, kind and layout."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(planner, "card", lambda _: planner.H100)
    path, here = Path(__file__).parents[1] / "data/tuning-v1-every-kernel.json", file.Identity.of(0)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        offered = file.still_offered(path, here)
    entries = file.read_for(path, here)
    assert len(entries) == path.read_text().count('"plan"') and len(offered) > len(entries) / 3
    assert len(notices) == (offered != entries)


def test_a_small_aligned_problem_needs_no_scratch(hopper):
    assert best(plain(1024, 640, 256)).scratch_bytes == 0


@pytest.mark.parametrize("card", [planner.H100, A100], ids=str)
def test_a_small_result_with_long_k_is_shared_out(card):
    candidates = planner.candidate_plans(plain(16, 64, 1 << 17), card)
    ours = next(plan for plan, *_ in candidates if not plan.startswith("library"))
    options = dict(option.split("=") for option in ours.split()[1:])
    assert int(options["split"]) * int(options["slices"]) > 1


@pytest.mark.parametrize(
    "signature", ["", "float16", plain(0, 8, 8), plain(8, 8, 8, "int8"), plain(8, 8, 8) + " extra"]
)
def test_malformed_signatures_are_refused(signature):
    with pytest.raises(ValueError, match="expected a signature"):
        planner.candidate_plans(signature)
    with pytest.raises(ValueError, match="signature"):
        planner.pin_plan(0, signature, best(plain(8, 8, 8)).plan)


def test_a_plan_for_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="plan"):
        planner.pin_plan(0, plain(8, 8, 8), "no_such_kernel")
