"""The Ascend backend: CANN's own CMake rules compile the kernels and generate their launchers."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from . import MissingToolchain
from .job import ROOT, Command, Job

USUAL_HOMES = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")
DEFAULT_SOC = "Ascend910B1"  # every supported chip runs the same code; cores are counted at run time


class Toolchain(NamedTuple):
    home: Path
    rules: Path
    cmake: str


def find_toolchain() -> Toolchain:
    chosen = os.environ.get("ASCEND_HOME_PATH")
    for home in map(Path, [chosen] if chosen else USUAL_HOMES):
        for part in ("tools", "compiler"):
            if (rules := home / part / "tikcpp/ascendc_kernel_cmake/ascendc.cmake").exists():
                return Toolchain(home.absolute(), rules.absolute(), _cmake())
    if chosen:
        raise MissingToolchain(f"ASCEND_HOME_PATH is {chosen}, which holds no ascendc.cmake; install the CANN toolkit")
    raise MissingToolchain("the CANN toolkit was not found; source its set_env.sh or set ASCEND_HOME_PATH")


def _cmake() -> str:
    cmake = shutil.which("cmake")
    if not cmake or not shutil.which("make"):
        raise MissingToolchain("CANN's build needs both cmake and make on PATH")
    return cmake


def _soc_version() -> str:
    # Checked by the tiling package, the one list of chips. Importing it by this name does not import torch.
    from tiling import TilingError, chip_named

    try:
        name = chip_named(os.environ.get("SOC_VERSION") or DEFAULT_SOC).name
    except TilingError as error:
        raise MissingToolchain(f"SOC_VERSION: {error}") from None
    return DEFAULT_SOC if name == "Ascend910_93" else name  # CANN does not take the family's name


def _torch_npu(job: Job) -> Path:
    spec = find_spec("torch_npu")  # an isolated build hides it, but it lies beside the user's torch
    root = Path(spec.origin).parent if spec and spec.origin else job.torch.root.with_name("torch_npu")
    if not (root / "include").is_dir():
        raise MissingToolchain(f"torch-npu was not found; install the release that matches torch {job.torch.version}")
    return root


def build(toolchain: Toolchain, job: Job) -> list[Path]:
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "SOC_VERSION": _soc_version(),
        "ASCENDC_CMAKE": toolchain.rules,
        "ASCEND_CANN_PACKAGE_PATH": toolchain.home,
        "ASCEND_PYTHON_EXECUTABLE": sys.executable,
        "TORCH_ROOT": job.torch.root,
        "TORCH_NPU_ROOT": _torch_npu(job),
    }
    # CANN relinks each library from link.txt, which only the Makefile generator writes.
    configure: Command = [toolchain.cmake, "-G", "Unix Makefiles", "-S", ROOT / "backends/ascend", "-B", job.folder]
    subprocess.run([*configure, *(f"-D{name}={value}" for name, value in settings.items())], check=True)
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    subprocess.run([toolchain.cmake, "--build", job.folder, "--parallel", jobs], check=True)
    return [job.folder / "libfusedops_ascend.so"]
