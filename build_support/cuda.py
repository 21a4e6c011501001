"""The CUDA backend: nvcc for the kernels, with a static runtime, so that only the driver is needed to run them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from . import MissingToolchain
from .job import HOST_FLAGS, ROOT, Command, Job, host_compiler

OLDEST, HOPPER = 80, 90
HOPPER_ONLY = {"hopper", "quantized"}  # folders of backends/cuda
HOPPER_AWARE = {"mlp"}  # those that run on every card, and take wgmma where there is one
FAMILIES = {"Ampere": "8.0 8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0 12.0"}


def find_toolchain() -> Path:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = shutil.which(f"{home}/bin/nvcc" if home else "nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not found:
        raise MissingToolchain("nvcc was not found; put it on PATH or set CUDA_HOME")
    return Path(found)


def architectures(listed: str) -> list[int]:
    """Compute capabilities (80, 90) from text in the form of TORCH_CUDA_ARCH_LIST. PTX is always included."""
    entries = re.findall(r"[^;,\s]+", re.sub("|".join(FAMILIES), lambda name: FAMILIES[name[0]], listed))
    found = set()
    for entry in entries:
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise MissingToolchain(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}")
        found.add(int(match[1] + match[2]))
    supported = sorted(capability for capability in found if capability >= OLDEST)
    if not supported:
        raise MissingToolchain(f"the kernels need compute capability 8.0 or newer, got {' '.join(entries)}")
    return supported


def default_architectures(nvcc: Path) -> list[int]:
    """Those of this machine's cards that nvcc knows; otherwise two whose code and PTX run on every supported card."""
    cards = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        cards = re.findall(r"(?m)^(\d+)\.(\d)$", subprocess.run(query, capture_output=True, text=True).stdout)
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    present = {int(major + minor) for major, minor in cards if f"sm_{major}{minor}" in known}
    return sorted(capability for capability in present if capability >= OLDEST) or [OLDEST, HOPPER]


def build(nvcc: Path, job: Job) -> list[Path]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
    targets = architectures(listed) if listed else default_architectures(nvcc)
    defines = ["-DFUSEDOPS_CUDA", *(["-DFUSEDOPS_HOPPER"] if HOPPER in targets else [])]
    driver: Command = [nvcc, "-ccbin", host_compiler()[-1]]
    flags = ["-O3", "-std=c++17", "--expt-relaxed-constexpr", *(f"-Xcompiler={flag}" for flag in HOST_FLAGS[2:])]
    portable = [f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets]
    # The oldest target's PTX serves every card that has no code here, those between two targets too.
    portable.append(f"-gencode=arch=compute_{targets[0]},code=compute_{targets[0]}")

    folder = ROOT / "backends/cuda"
    objects = job.compile_binding(*defines, f"-DFUSEDOPS_OLDEST_CAPABILITY={targets[0]}")
    for source in sorted([*folder.rglob("*.cu"), *folder.rglob("*.cpp"), *ROOT.glob("backends/common/*.cu")]):
        hopper_only = HOPPER_ONLY.intersection(source.relative_to(ROOT).parts)
        if not hopper_only or HOPPER in targets:
            code = ["-gencode=arch=compute_90a,code=sm_90a"] if hopper_only else portable
            if HOPPER_AWARE.intersection(source.relative_to(ROOT).parts):
                code = [option.replace("compute_90,code=sm_90", "compute_90a,code=sm_90a") for option in code]
            objects.append(job.compile([*driver, *flags, *defines, *code], source))
    linker: Command = [*driver, "--cudart=static", "--no-device-link", "-Xlinker=--exclude-libs=ALL,--no-undefined"]
    library = job.link(linker, objects, "libfusedops_cuda.so", job.torch_libraries())
    job.run()
    return [library, *job.build_versioned()]
