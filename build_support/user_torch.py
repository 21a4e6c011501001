"""Finds the torch that the user has, even from inside an isolated build, without importing it."""

import os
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

    @property
    def include(self) -> Path:
        return self.root / "include"


def find_torch() -> Torch:
    """pip isolates a build by variables, which a fresh interpreter ignores; uv and build make a new environment."""
    active = [f"{os.environ[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ]
    own = [None, sys.executable]  # None stands for this process
    for interpreter in [*own, *filter(None, map(shutil.which, [*active, "python3"]))]:
        if root := _torch_folder(interpreter):
            version = runpy.run_path(str(root / "version.py"))["__version__"]
            if tuple(map(int, version.split(".")[:2])) >= OLDEST:
                return Torch(root, version)
            if interpreter in own:  # pip would go on to replace it, perhaps with a build for other hardware
                sys.exit(f"fusedops needs {REQUIREMENT}, and this environment has {version}; upgrade torch first")
    raise MissingToolchain(f"the headers of {REQUIREMENT} were not found")


def _torch_folder(interpreter: str | None) -> Path | None:
    if interpreter is None:
        spec = find_spec("torch")
        origin = spec.origin if spec else None
    else:
        script = "from importlib.util import find_spec; print(find_spec('torch').origin or '')"
        origin = subprocess.run([interpreter, "-E", "-c", script], capture_output=True, text=True).stdout.strip()
    return Path(origin).parent if origin else None
