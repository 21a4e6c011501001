"""Finds the torch that the user has, even from inside an isolated build, without importing it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from . import MissingToolchain

OLDEST = (2, 10)
REQUIREMENT = "torch>={}.{}".format(*OLDEST)


@dataclass(frozen=True)
class Torch:
    root: Path  # the folder of the `torch` package
    version: str
    backends: tuple[str, ...] = ()  # those whose devices it can drive

    @property
    def include(self) -> Path:
        return self.root / "include"


def find_torch() -> Torch:
    """pip isolates a build by variables, which a fresh interpreter ignores; uv and build make a new environment."""
    active = [f"{os.environ[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ]
    own = [None, sys.executable]  # None stands for this process
    for interpreter in [*own, *filter(None, map(shutil.which, [*active, "python3"]))]:
        if root := _torch_folder(interpreter):
            torch = _torch_in(root)
            if _meets_requirement(torch.version):
                return torch
            # The installer would go on to replace it, with a build for other hardware or one that torch-npu rejects.
            if interpreter in own or "ascend" in torch.backends:
                packages = "torch, torch-npu and CANN together" if "ascend" in torch.backends else "torch"
                sys.exit(f"fusedops needs {REQUIREMENT}, and this environment has {torch.version}; upgrade {packages}")
    raise MissingToolchain(f"the headers of {REQUIREMENT} were not found")


def find_torch_npu(root: Path) -> Path | None:
    """The folder of `torch_npu`. An isolated build hides it, but it lies beside the user's torch, in `root`."""
    spec = find_spec("torch_npu")
    folder = Path(spec.origin).parent if spec and spec.origin else root.with_name("torch_npu")
    return folder if folder.is_dir() else None


def _torch_in(root: Path) -> Torch:
    facts = runpy.run_path(str(root / "version.py"))
    support = {"cuda": facts.get("cuda"), "rocm": facts.get("hip"), "ascend": find_torch_npu(root)}
    return Torch(root, facts["__version__"], tuple(name for name, found in support.items() if found))


def _meets_requirement(version: str) -> bool:
    """As an installer judges it: 2.10.0a0 comes before 2.10."""
    release = tuple(map(int, version.split(".")[:2]))
    return release > OLDEST or (release == OLDEST and not re.match(r"\d+\.\d+\.0(a|b|rc|\.dev)", version))


def _torch_folder(interpreter: str | None) -> Path | None:
    if interpreter is None:
        spec = find_spec("torch")
        origin = spec.origin if spec else None
    else:
        script = "from importlib.util import find_spec; print(find_spec('torch').origin or '')"
        origin = subprocess.run([interpreter, "-E", "-c", script], capture_output=True, text=True).stdout.strip()
    return Path(origin).parent if origin else None
