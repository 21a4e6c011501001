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

A100, H20, H800 = (80, 108), (90, 78), (90, 132)
OTHER_CARDS = {"A100": A100, "L40S": (89, 142), "RTX 4090": (89, 128), "RTX 5090": (120, 170), "B200": (100, 148)}
UNKNOWN_CARD = (130, 200)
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


@pytest.mark.parametrize("card", [H20, H800], ids=["H20", "H800"])
def test_hoppers_variants_take_its_kernels(hopper, card):
    for signature in (plain(4096, 4096, 4096), plain(64, 4096, 4096), plain(512, 4096, 4096, "tf32")):
        assert best(signature, card).plan.startswith("hopper")
    assert best(plain(16, 4096, 4096), card).plan.startswith(("hopper", "portable_small"))  # these two are level


@pytest.mark.parametrize("name", OTHER_CARDS)
def test_other_cards_leave_large_products_to_the_library(name):
    for dtype in ("bfloat16", "tf32"):
        assert best(plain(8192, 8192, 8192, dtype), OTHER_CARDS[name]).plan == "library"


@pytest.mark.parametrize("name", OTHER_CARDS)
def test_other_cards_fuse_where_a_second_pass_would_cost_most(name):
    for signature in (plain(128, 80, 200), plain(65536, 512, 32), plain(2048, 512, 16, "float32")):
        assert best(signature, OTHER_CARDS[name]).plan.startswith("portable")


def test_float32_is_split_on_a_card_whose_tensor_cores_are_far_ahead():
    signature = plain(4096, 4096, 4096, "float32")
    assert best(signature, A100).plan.startswith("portable_split")
    assert best(signature, OTHER_CARDS["RTX 4090"]).plan == "library"


@pytest.mark.parametrize("dtype", BYTES)
def test_an_unknown_card_leaves_every_compute_bound_product_to_the_library(dtype):
    for shape in ((1024, 1024, 1024), (4096, 4096, 4096), (65536, 1024, 512), (512, 8192, 8192)):
        assert best(plain(*shape, dtype), UNKNOWN_CARD).plan == "library"


@pytest.mark.parametrize("card", [planner.H100, A100, UNKNOWN_CARD], ids=str)
def test_the_library_is_not_offered_where_it_can_lose_the_end_of_k(card):
    for k, offered in ((15368, False), (15360, True)):
        assert ("library" in [plan for plan, *_ in planner.candidate_plans(plain(51, 8, k), card)]) == offered


def test_a_build_without_a_cards_best_kernels_says_so_once(monkeypatch):
    backend = BACKENDS["cuda"]
    has_hopper = any(name.startswith("hopper") for name in planner.kernel_names())
    assert [backend.library.fusedops_lacks_kernels_for(x) for x in (80, 90, 100)] == [0, not has_hopper, 0]
    monkeypatch.setattr(backend.library, "fusedops_lacks_kernels_for", lambda _: 1)
    monkeypatch.setattr(backend, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "stand-in card")
    with pytest.warns(RuntimeWarning, match="fastest kernels for the stand-in card.*LIST=9.0") as notices:
        for _ in range(2):
            backend.require(torch.device("cuda", 0))
    assert len(notices) == 1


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


@pytest.mark.parametrize(
    ("problem", "swap"),
    [("2048 2048 2048 row col row", 1), ("256 256 100000 col row row", 0), ("256 256 100000 col row col", 0)],
)
def test_a_level_float32_choice_goes_to_the_plan_that_suits_real_data(problem, swap):
    plan = planner.candidate_plans(f"float32 float32 1 {problem} plain", planner.H100)[0].plan
    assert "split_" in plan and f"swap={swap}" in plan
