"""What the compilers made of the kernels, for all five architectures.

FUSEDOPS_ROCM_LIBRARY names the library that LLVM 22 built. FUSEDOPS_ROCM_OBJECTS names a folder with the GEMM as LLVM
19 and 20, the bases of ROCm 6.4 and 7, compile it.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from code_objects import blocks_per_compute_unit, kernels_in, llvm, prefetches

from build_support.job import ROOT
from build_support.rocm import ARCHITECTURES

LIBRARY = os.environ.get("FUSEDOPS_ROCM_LIBRARY")
pytestmark = pytest.mark.skipif(not LIBRARY, reason=".ci/rocm.sh runs these")

# For float16, bfloat16 and float32.
PRODUCTS = {
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_f32_16x16x4f32"),
    "gfx942": ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x4_f32"),
    "gfx950": ("v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16", "v_mfma_f32_16x16x4_f32"),
    "gfx1100": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "fmac_f32"),
    "gfx1201": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "fmac_f32"),
}
WIDE_LOAD, WIDE_STORE = r"global_load_(?:dwordx4|b128)", r"global_store_(?:dwordx4|b128)"


@pytest.fixture(scope="module")
def code_objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code_objects")
    llvm("objdump", "--offloading", shutil.copy(LIBRARY, folder))
    return folder


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(code_objects, architecture):
    return [kernel for path in code_objects.glob(f"*-{architecture}") for kernel in kernels_in(path)]


@pytest.fixture(scope="module", params=["llvm19", "llvm20", "llvm22"])
def gemms(request, kernels, architecture):
    if (request.param, architecture) == ("llvm19", "gfx950"):
        pytest.skip("LLVM 19 does not know gfx950")
    if request.param != "llvm22":
        kernels = kernels_in(Path(os.environ["FUSEDOPS_ROCM_OBJECTS"], f"{request.param}-{architecture}.o"))
    return named(kernels, "gemm_kernel")


def named(kernels, pattern):
    matches = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
    assert matches
    return matches


def test_products_use_the_matrix_instructions(gemms, architecture):
    for element, instruction in zip(("__half", "__hip_bfloat16", "float"), PRODUCTS[architecture], strict=True):
        for kernel in named(gemms, f"gemm_kernel<{element},"):
            assert instruction in kernel.code, kernel.name


def test_products_move_16_bytes_at_a_time(gemms):
    for kernel in gemms:
        assert len(re.findall(WIDE_LOAD, kernel.code)) >= 8, kernel.name
        assert re.search(r"ds_(read|load)_b128", kernel.code), kernel.name
        assert re.search(r"ds_(write|store)_b128", kernel.code), kernel.name


def test_the_next_tiles_load_while_the_products_run(gemms, architecture):
    for kernel in gemms:
        loads, waits = prefetches(kernel, WIDE_LOAD, "|".join(PRODUCTS[architecture]))
        assert (len(loads), waits) == (8, []), kernel.name


def test_as_many_blocks_fit_as_the_planner_assumes(gemms, architecture):
    shapes = re.search(r"kTileShapes\[\] = (.*);", (ROOT / "backends/rocm/planner.h").read_text())[1]
    assumed = [int(blocks) for blocks in re.findall(r"(\d+)}", shapes)]
    for kernel in gemms:
        shape = int(re.search(r"(\d)>", kernel.name)[1])
        assert blocks_per_compute_unit(kernel, architecture) >= assumed[shape], kernel.name


def test_tile_kernels_move_16_bytes_at_a_time(kernels):
    aligned_tiles = named(kernels, r"elementwise_kernel<(\w+), \1, .*Reading\)0>")
    for kernel in aligned_tiles + named(kernels, r"activation_backward_kernel<\w+, [48],"):
        assert len(re.findall(WIDE_LOAD, kernel.code)) >= 2, kernel.name
        assert re.search(WIDE_STORE, kernel.code), kernel.name


def test_nothing_spills(kernels, gemms):
    fields = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
    spills = {kernel.name: [int(kernel.resources[field]) for field in fields] for kernel in [*kernels, *gemms]}
    assert not {name: counts for name, counts in spills.items() if any(counts)}


def test_lds_fits(kernels, architecture):
    largest = max(int(kernel.resources["group_segment_fixed_size"]) for kernel in kernels)
    assert 0 < largest <= (160 if architecture == "gfx950" else 64) * 1024


def test_wave_size_is_the_one_that_the_source_assumes(kernels, architecture):
    assert {kernel.resources["wavefront_size"] for kernel in kernels} == {"64" if "gfx9" in architecture else "32"}


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_library_loads_and_reports_no_device():
    # In a process of its own, as it registers the same ops as the CUDA library.
    script = f"""
import ctypes, pathlib, pytest, torch
from ops._native.backends import BACKENDS, Unavailable
backend = BACKENDS["rocm"]
backend.path = pathlib.Path({LIBRARY!r}).resolve()
assert backend.device_count() == 0
assert torch.ops.fusedops_native.matmul and torch.ops.fusedops_native.elementwise
backend.library.fusedops_architectures.restype = ctypes.c_char_p
assert backend.library.fusedops_architectures().decode().split() == {list(ARCHITECTURES)}
with pytest.raises(Unavailable, match="finds no device"):
    backend.require(torch.device("cuda:0"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
