"""What the compiler made of the kernels. FUSEDOPS_ROCM_LIBRARY names a library built for all five architectures."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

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


@dataclass
class Kernel:
    name: str
    resources: dict
    code: str


def llvm(tool, *arguments):
    return subprocess.run([f"llvm-{tool}-22", *arguments], check=True, capture_output=True, text=True).stdout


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
    found = []
    for path in code_objects.glob(f"*-{architecture}"):
        _, *parts = re.split(r"(?m)^<(\w+)>:$", llvm("objdump", "-d", "--no-leading-addr", path))
        code = dict(zip(parts[::2], parts[1::2], strict=True))
        records = re.split(r"(?m)^  - ", llvm("readelf", "--notes", path))[1:]
        listed = [dict(re.findall(r"(?m)^    \.(\w+): +(\w+)$", record)) for record in records]
        resources = {each["name"]: each for each in listed if "name" in each}
        for symbol, name in zip(resources, llvm("cxxfilt", *resources).splitlines(), strict=True):
            found.append(Kernel(name, resources[symbol], code[symbol]))
    return found


def named(kernels, pattern):
    matches = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
    assert matches
    return matches


def test_products_use_the_matrix_instructions(kernels, architecture):
    for element, instruction in zip(("__half", "__hip_bfloat16", "float"), PRODUCTS[architecture], strict=True):
        for kernel in named(kernels, f"gemm_kernel<{element},"):
            assert instruction in kernel.code, kernel.name


def test_products_move_16_bytes_at_a_time(kernels):
    for kernel in named(kernels, "gemm_kernel"):
        assert len(re.findall(WIDE_LOAD, kernel.code)) >= 8, kernel.name
        assert re.search(r"ds_(read|load)_b128", kernel.code), kernel.name
        assert re.search(r"ds_(write|store)_b128", kernel.code), kernel.name


def test_tile_kernels_move_16_bytes_at_a_time(kernels):
    aligned_tiles = named(kernels, r"elementwise_kernel<(\w+), \1, .*Reading\)0>")
    for kernel in aligned_tiles + named(kernels, r"activation_backward_kernel<\w+, [48]>"):
        assert len(re.findall(WIDE_LOAD, kernel.code)) >= 2, kernel.name
        assert re.search(WIDE_STORE, kernel.code), kernel.name


def test_nothing_spills(kernels):
    fields = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
    spills = {kernel.name: [int(kernel.resources[field]) for field in fields] for kernel in named(kernels, "")}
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
