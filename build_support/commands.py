"""The setuptools commands: choose the backends, build them, and record what became of each."""

import json
import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

from . import BACKENDS, BrokenToolchain, BuildFailure, MissingToolchain
from .job import ROOT, Job
from .user_torch import REQUIREMENT, find_torch

OPT_OUT = "To install without it, and run on PyTorch's own ops, set FUSEDOPS_BACKENDS=none"


def requested_backends() -> list[str] | None:
    """The backends that FUSEDOPS_BACKENDS names; None where it leaves the choice to the toolchains."""
    names = os.environ.get("FUSEDOPS_BACKENDS", "").lower().replace(",", " ").split()
    if names == ["none"]:
        return []
    if not set(names) <= set(BACKENDS):
        raise OptionError(f"FUSEDOPS_BACKENDS: expected none or some of {','.join(BACKENDS)}, got {','.join(names)}")
    return names or None


def find_toolchain(name: str) -> Any:
    requested = requested_backends()
    if requested is not None and name not in requested:
        raise MissingToolchain("FUSEDOPS_BACKENDS left it out")
    return import_module(f".{name}", __package__).find_toolchain()


def _is_needed(name: str) -> bool:
    """Whether the user's torch is made for the backend's devices. A stray toolchain must not stop an install."""
    try:
        return name in find_torch().backends
    except MissingToolchain:
        return False


class BuildBackends(build_ext):
    def run(self) -> None:
        package = ROOT / "ops" if self.inplace else Path(self.build_lib) / "ops"
        package.mkdir(parents=True, exist_ok=True)
        record, by_hand = {}, self.inplace and not self.editable_mode
        for name in BACKENDS:
            try:
                record[name] = self._build(name, package)
            except (MissingToolchain, BuildFailure) as error:
                if name in (requested_backends() or []):
                    raise CompileError(f"the {name} backend was not built: {error}") from error
                has_failed = isinstance(error, BrokenToolchain | BuildFailure)
                if (has_failed and _is_needed(name)) or (by_hand and isinstance(error, BuildFailure)):
                    raise CompileError(f"the {name} backend was not built: {error}. {OPT_OUT}") from error
                record[name] = {"problem": str(error)}
                print(f"fusedops: the {name} backend is not built: {error}")
                if not by_hand:
                    (package / f"libfusedops_{name}.so").unlink(missing_ok=True)
        (package / "_build.json").write_text(json.dumps(record, indent=2))

    def _build(self, name: str, package: Path) -> dict[str, str]:
        toolchain = find_toolchain(name)
        job = Job(Path(os.environ.get("FUSEDOPS_BUILD_DIR", ROOT / "build/native")).resolve() / name, find_torch())
        for library in import_module(f".{name}", __package__).build(toolchain, job):
            # Writing over a library would crash the processes that have it loaded.
            (package / library.name).unlink(missing_ok=True)
            shutil.copy2(library, package)
        return {"torch": job.torch.version}

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):
    """The libraries do not use Python's C interface, so only the platform matters."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def _needs_torch_download() -> bool:
    try:
        find_torch()
        return False
    except MissingToolchain:
        return any(map(_has_toolchain, BACKENDS))


def _has_toolchain(name: str) -> bool:
    try:
        find_toolchain(name)
        return True
    except MissingToolchain:
        return False


def setup_arguments() -> dict[str, Any]:
    return {
        "ext_modules": [Extension("ops.backends", sources=[])],  # only makes setuptools run build_ext
        "cmdclass": {"build_ext": BuildBackends, "bdist_wheel": AnyPythonWheel},
        "setup_requires": [REQUIREMENT] if _needs_torch_download() else [],
    }
