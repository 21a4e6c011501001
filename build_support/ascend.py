"""The Ascend backend: CANN's own CMake rules compile the kernels and generate their launchers."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from . import MissingToolchain
from .job import ROOT, Command, Job, run_tool
from .user_torch import find_torch_npu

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
        chip = chip_named(os.environ.get("SOC_VERSION") or DEFAULT_SOC)
    except TilingError as error:
        raise MissingToolchain(f"SOC_VERSION: {error}") from None
    return chip.name if chip.is_known_to_cann else DEFAULT_SOC


def _torch_npu(job: Job) -> Path:
    if not (root := find_torch_npu(job.torch.root)):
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
    # CANN links each kernel's object in place, and rejects the result as an input: no folder can be built in twice.
    folder = job.folder / "cmake"
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    # CANN relinks each library from link.txt, which only the Makefile generator writes.
    configure: Command = [toolchain.cmake, "-G", "Unix Makefiles", ROOT / "backends/ascend"]
    run_tool([*configure, *(f"-D{name}={value}" for name, value in settings.items())], folder)
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    run_tool([toolchain.cmake, "--build", ".", "--parallel", jobs], folder)
    return [folder / "libfusedops_ascend.so"]
