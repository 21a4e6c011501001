"""Builds the HIP-ified kernels against tests/rocm/model, with the real binding, and serves CPU tensors with them."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache

import pytest
import torch
from host_backend import serving_cpu

from build_support.job import BINDING, ROOT, Job
from build_support.rocm import ARCHITECTURES, hipify
from build_support.user_torch import find_torch
from ops._native.backends import Backend

COMPILER = os.environ.get("FUSEDOPS_MODEL_CXX")
FOLDER = ROOT / "build/wavefront-model"
MODEL = ROOT / "tests/rocm/model"
WRONG_LAYOUT = "gfx1100_wrong_layout"  # gfx1100, with its sums read as if it were gfx1201
CAPABILITIES = {"gfx90a": 90, "gfx942": 94, "gfx950": 95, "gfx1100": 110, "gfx1201": 120}

_PLAIN = [COMPILER, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-mf16c", "-mfma", "-Wno-psabi", f"-I{MODEL}"]
_SANITIZE = ["-fsanitize=address,alignment", "-fsanitize-trap=alignment", "-shared-libasan"]
_KERNEL = [*_PLAIN, *_SANITIZE, "-D__HIP_DEVICE_COMPILE__", "-xc++"]
_LINKER = [COMPILER, *_SANITIZE, "--rtlib=compiler-rt"]  # older libgcc cannot convert bfloat16


class Settings(ctypes.Structure):
    _NAMES = "wave_size compute_units capability dropped_barrier refuses_launches launches first_block_threads"
    _fields_ = tuple((name, ctypes.c_int) for name in _NAMES.split())


def _with_wrong_layout(matmul):
    tree = FOLDER / WRONG_LAYOUT / "hip"
    shutil.copytree(matmul.parents[1], tree, dirs_exist_ok=True)
    wrapper = tree / "rocm/matrix_core_hip.h"
    before, right, after = wrapper.read_text().partition("2 * i + lane / kFragment")
    assert right, "the layout that this mutation changes has moved"
    wrapper.write_text(before + "lane / kFragment * kLaneSums + i" + after)
    shutil.copystat(matmul.parent / wrapper.name, wrapper)
    return tree / "rocm" / matmul.name


@cache
def backends():
    if not COMPILER:
        pytest.skip("tests/rocm/run_model.sh runs these")
    os.environ.pop("LD_PRELOAD", None)  # the compiler does not need sanitizing
    headers = find_torch()
    *shared_sources, matmul = hipify(headers, FOLDER / "hip")
    binding = [*_PLAIN, "-isystem", headers.include]

    shared = Job(FOLDER / "shared", headers)
    objects = [shared.compile(_KERNEL, source) for source in shared_sources]
    objects.append(shared.compile([*_KERNEL, f"-I{FOLDER / 'hip'}", "-D__gfx942__"], MODEL / "planner_probe.cpp"))
    objects.append(shared.compile([*_PLAIN, "-O2"], MODEL / "wavefront.cpp"))
    objects += [shared.compile(binding, source) for source in BINDING.glob("*.cpp") if source.name != "binding.cpp"]
    shared.run()

    def build(name):
        job = Job(FOLDER / name, headers)
        target = name.partition("_")[0]
        backend = Backend("rocm", "cpu", checks_itself=False)
        backend.namespace = f"fusedops_{name}"
        defines = [f'-DFUSEDOPS_NAMESPACE="{backend.namespace}"', '-DFUSEDOPS_DISPATCH_KEY="CPU"']
        kernel = [*_KERNEL, f"-D__{target}__", f'-DFUSEDOPS_ARCHITECTURES="{target}"']
        own = [
            job.compile(kernel, matmul if name == target else _with_wrong_layout(matmul)),
            job.compile([*kernel, f"-I{FOLDER / 'hip'}"], MODEL / "lds_probe.cpp"),
            job.compile([*binding, *defines], BINDING / "binding.cpp"),
        ]
        backend.path = job.link(_LINKER, objects + own, f"lib{name}.so", job.torch_libraries())
        job.run()
        return name, backend

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count())) as pool:
        return dict(pool.map(build, [*ARCHITECTURES, WRONG_LAYOUT]))


@contextmanager
def running_on(name, compute_units=8):
    """Serves the CPU with one architecture's kernels, and gives the model's settings."""
    backend = backends()[name]
    settings = Settings.in_dll(backend.library, "settings")
    settings.__init__(
        64 if name.startswith("gfx9") else 32, compute_units, CAPABILITIES[name.partition("_")[0]], 0, 0, 0, 0
    )
    with serving_cpu(backend), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")
        yield settings


@contextmanager
def on_device(name):
    """For fixtures: "model" is the CPU served by the gfx942 model; the others are real devices."""
    with running_on("gfx942") if name == "model" else nullcontext():
        yield torch.device({"cuda": "cuda:0", "rocm": "cuda:0", "ascend": "npu:0"}.get(name, "cpu"))


KERNEL_DEVICES = ["model", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("rocm", marks=pytest.mark.rocm)]
