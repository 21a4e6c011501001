"""The ROCm backend: the shared CUDA sources through torch's hipify, then hipcc or a HIP-capable clang."""

import contextlib
import filecmp
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from . import BrokenToolchain, MissingToolchain
from .job import HOST_FLAGS, ROOT, Job
from .user_torch import Torch

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
RELATIVES = ("gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200")  # with the same instructions; built on request

# A compiler called hipcc proves little: it may be too old for the target, lack headers, or drive nvcc.
TRIAL = """
#include <hip/hip_runtime.h>
#include <hip/hip_bf16.h>
__global__ void trial(__hip_bfloat16* out, float in) { *out = __float2bfloat16(tanhf(in)); }
"""

# AMD's pip packages install their tools as Python scripts, whose modules an isolated build hides by these variables.
ENVIRONMENT = ("env", "-u", "PYTHONPATH", "-u", "PYTHONNOUSERSITE", "HIP_PLATFORM=amd")


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    targets: tuple[str, ...]


def find_toolchain() -> Toolchain:
    compiler = _find_compiler()
    command = (*ENVIRONMENT, compiler, *shlex.split(os.environ.get("HIPFLAGS", "")))
    listed = os.environ.get("PYTORCH_ROCM_ARCH")
    wanted = architectures(listed) if listed else _installed_cards() or ARCHITECTURES
    with ThreadPoolExecutor() as pool:
        failures = dict(zip(wanted, pool.map(partial(_try_compiling, command), wanted), strict=True))
    targets = tuple(target for target, failure in failures.items() if not failure)
    if not targets or (listed and targets != wanted):
        target = next(target for target in wanted if target not in targets)
        raise BrokenToolchain(f"{compiler} cannot compile HIP for {target}: {failures[target]}")
    return Toolchain(command, targets)


def architectures(listed: str) -> tuple[str, ...]:
    """The targets that have kernels, from text in the form of PYTORCH_ROCM_ARCH. They keep features like :xnack-."""
    entries = re.findall(r"[^;,\s]+", listed)
    supported = _supported(entries)
    if not supported:
        raise MissingToolchain(f"the kernels need one of {' '.join(ARCHITECTURES + RELATIVES)}, got {listed!r}")
    return supported


def hipify(torch: Torch, folder: Path) -> list[Path]:
    """Mirrors the device code into `folder` as HIP, and returns the files to compile. It writes only what changed."""
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary).resolve()
        for part in ("common", "rocm"):
            shutil.copytree(ROOT / "backends" / part, staging / part, ignore=shutil.ignore_patterns("binding"))
        sources = sorted([*staging.glob("common/*.cu"), *staging.glob("rocm/*.hip")])
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            results = _torch_hipify(torch).hipify(
                project_directory=str(staging),
                output_directory=str(staging),
                extensions=(".cu", ".cuh", ".h", ".hip"),
                is_pytorch_extension=True,
                show_progress=False,
            )
        for fresh in staging.glob("*/*"):
            kept = folder / fresh.relative_to(staging)
            if not (kept.exists() and filecmp.cmp(fresh, kept, shallow=False)):
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(fresh, kept)
        return [folder / Path(results[str(source)].hipified_path).relative_to(staging) for source in sources]


def build(toolchain: Toolchain, job: Job) -> list[Path]:
    names = " ".join(target.partition(":")[0] for target in toolchain.targets)
    command = [*toolchain.command, *HOST_FLAGS, *(f"--offload-arch={target}" for target in toolchain.targets)]
    command.append(f'-DFUSEDOPS_ARCHITECTURES="{names}"')
    objects = [job.compile(command, source) for source in hipify(job.torch, job.folder / "hip")]
    # torch's folder comes first, so that the library names the HIP runtime that the user's torch ships.
    libraries = [*job.torch_libraries(), *_pip_runtime(job), "-lamdhip64"]
    linker = [*toolchain.command, "--hip-link", "-Wno-unused-command-line-argument"]
    library = job.link(linker, objects + job.compile_binding(), "libfusedops_rocm.so", libraries)
    job.run()
    return [library, *job.build_versioned()]


def _pip_runtime(job: Job) -> list[str]:
    """Linker flags for the HIP runtime in AMD's pip package, which has it under a versioned name only."""
    runtime = next(job.torch.root.parent.glob("_rocm_sdk_core*/lib/libamdhip64.so.*"), None)
    if runtime is None:
        return []
    link = job.folder / "libamdhip64.so"
    link.unlink(missing_ok=True)
    link.symlink_to(runtime)
    return [f"-L{job.folder}"]


def _find_tool(name: str) -> str | None:
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH")
    folders = [f"{home}/bin"] if home else [str(Path(sys.executable).parent), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join([*folders, "/opt/rocm/bin"]))


def _find_compiler() -> str:
    named = os.environ.get("HIPCXX")
    found = shutil.which(named) if named else _find_tool("hipcc") or _find_tool("amdclang++")
    if not found:
        raise MissingToolchain(f"{named or 'hipcc'} was not found; set ROCM_PATH, or HIPCXX to a HIP-capable clang++")
    return found


def _supported(targets: list[str]) -> tuple[str, ...]:
    return tuple(target for target in dict.fromkeys(targets) if target.partition(":")[0] in ARCHITECTURES + RELATIVES)


def _installed_cards() -> tuple[str, ...]:
    tool = _find_tool("rocm_agent_enumerator")
    listing = subprocess.run([*ENVIRONMENT, tool], capture_output=True, text=True).stdout if tool else ""
    return _supported(listing.split())


@cache
def _try_compiling(command: tuple[str, ...], target: str) -> str | None:
    """The compiler's first complaint, or None if it built a kernel."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.hip").write_text(TRIAL)
        line = [*command, "-std=c++17", f"--offload-arch={target}", "--cuda-device-only", "-c", "trial.hip"]
        result = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    complaint = re.search(r"(?i)\w*error.*", result.stderr)
    return None if result.returncode == 0 else complaint[0] if complaint else f"exit status {result.returncode}"


def _torch_hipify(torch: Torch) -> ModuleType:
    """torch.utils.hipify, which is plain Python, from a torch that an isolated build cannot import."""
    package = ModuleType("torch_hipify")
    package.__path__ = [str(torch.root / "utils/hipify")]
    sys.modules.setdefault(package.__name__, package)
    return import_module("torch_hipify.hipify_python")
