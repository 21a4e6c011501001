"""One backend's build: compile and link steps, run in parallel and incrementally by ninja."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import BuildFailure, MissingToolchain
from .user_torch import Torch

ROOT = Path(__file__).resolve().parent.parent
BINDING = ROOT / "backends/common/binding"
HOST_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall"]

Command = Sequence[str | Path]


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(command[0]):
        raise MissingToolchain(f"the C++ compiler {command[0]} was not found; set CXX")
    return command


def run_tool(command: Command, folder: Path) -> None:
    """Its messages go to the build's own output, which pip shows if the install fails."""
    if subprocess.run(command, cwd=folder).returncode:
        raise BuildFailure("compiling it failed; `pip install -v` shows why")


@dataclass
class Job:
    folder: Path  # for this backend's intermediate files
    torch: Torch
    _steps: list[str] = field(default_factory=list)

    def compile(self, command: Command, source: Path) -> Path:
        """Adds a step that compiles `source` with a gcc-like or nvcc command, and returns its object file."""
        target = self.folder / f"{source.parent.name}-{source.name}.o"
        depfile = target.with_suffix(".d")
        self.add(target, [source], [*command, "-MD", "-MF", depfile, "-c", source, "-o", target])
        self._steps.append(f"  depfile = {_escape(depfile)}\n  deps = gcc")
        return target

    def link(self, command: Command, objects: Sequence[Path], name: str, libraries: Command = ()) -> Path:
        target = self.folder / name
        self.add(target, objects, [*command, "-shared", *objects, *libraries, "-o", target])
        return target

    def compile_binding(self, *flags: str) -> list[Path]:
        """The stable-ABI torch binding. Link it with `torch_libraries()`."""
        command: Command = [*host_compiler(), *HOST_FLAGS, "-isystem", self.torch.include, *flags]
        return [self.compile(command, source) for source in sorted(BINDING.glob("*.cpp"))]

    def build_versioned(self) -> list[Path]:
        """The part of the binding that serves only this version of torch. If it does not compile, Python stands in."""
        job = Job(self.folder / "versioned", self.torch)
        command: Command = [*host_compiler(), *HOST_FLAGS, "-std=c++20", "-isystem", self.torch.include]
        objects = [job.compile(command, source) for source in sorted(BINDING.glob("versioned/*.cpp"))]
        name = f"libfusedops_torch-{self.torch.version}.so"
        library = job.link(host_compiler(), objects, name, [*self.torch_libraries(), "-lc10"])
        try:
            job.run()
        except BuildFailure:
            return []
        return [library]

    def torch_libraries(self) -> list[str]:
        # No run path is recorded: by the time that ours is loaded, so is the user's libtorch_cpu.so.
        return [f"-L{self.torch.root / 'lib'}", "-ltorch_cpu", "-ldl"]

    def run(self) -> None:
        """Runs the steps that are out of date."""
        ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
        if not ninja:
            raise MissingToolchain("ninja was not found; run `pip install ninja`")
        self.folder.mkdir(parents=True, exist_ok=True)
        rule = "rule run\n  command = $line\n  description = $out"
        (self.folder / "build.ninja").write_text("\n".join([rule, *self._steps, ""]))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        run_tool([ninja, *jobs], self.folder)

    def add(self, target: Path, inputs: Sequence[Path], command: Command) -> None:
        """Adds a step that makes `target` from `inputs`."""
        line = shlex.join(map(str, command)).replace("$", "$$")
        self._steps.append(f"build {_escape(target)}: run {' '.join(map(_escape, inputs))}\n  line = {line}")


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
