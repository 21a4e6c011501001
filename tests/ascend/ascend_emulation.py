"""Builds the unchanged Ascend kernels against tests/ascend/emulator, and stands in for the binding on the CPU."""

import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from build_support.job import ROOT, Job, host_compiler
from build_support.user_torch import find_torch
from ops._native.ascend import AscendBackend
from ops.tiling import chip_named

SOURCES = Path(__file__).parent / "emulator"
SANITIZERS = ["-fsanitize=address,signed-integer-overflow", "-fno-sanitize-recover=all"]
LARGEST_FILLED_FILE = 1 << 26  # larger ones stay sparse


class Rejected(Exception):
    """The emulation or a sanitizer stopped a kernel."""


@cache
def executable():
    job = Job(ROOT / "build/ascend-emulator", find_torch())
    flags = ["-std=c++20", "-O1", "-g1", "-Wall", "-Wextra", "-ffp-contract=off", *SANITIZERS]
    command = [*host_compiler(), *flags, "-I", SOURCES, "-I", ROOT / "backends/ascend/kernels"]
    objects = [job.compile(command, SOURCES / name) for name in ("main.cpp", "machine.cpp")]
    program = job.folder / "emulator"
    job.add(program, objects, [*host_compiler(), *SANITIZERS, *objects, "-o", program])
    job.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(job.folder / "lock"):
        job.run()
    return program


def sparse_file(path, size):
    with open(path, "wb") as file:
        file.truncate(size)
    return path


def mapped(path, dtype):
    return torch.from_file(str(path), shared=True, size=path.stat().st_size // dtype.itemsize, dtype=dtype)


def mirror(path, tensor, *, copy):
    """A file that spans exactly the tensor's elements, with NaN everywhere else, and the tensor's view of it."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    sparse_file(path, span * tensor.itemsize if tensor.numel() else 0)
    if not tensor.numel():
        return tensor
    memory = mapped(path, tensor.dtype)
    if memory.nbytes <= LARGEST_FILLED_FILE:
        memory.fill_(torch.nan)
    view = memory.as_strided(tensor.shape, tensor.stride())
    if copy:
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        view[distinct] = tensor.detach()[distinct]
    return view


class Emulator:
    """Has the ops of backends/ascend/binding.cpp. `launches` records each launch and what it used."""

    def __init__(self, folder):
        self.folder, self.chip, self.launches = folder, chip_named("Ascend910B1"), []

    def unpacked(self, tensor):
        return None

    def matmul(self, a, b, bias, alpha, c, out, preactivation, blocks, workspace_bytes, arguments):
        kernel = f"matmul_{str(a.dtype).removeprefix('torch.')}"
        self._launch(kernel, blocks, arguments, [a, b, bias, alpha, c], [out, preactivation], workspace_bytes)

    def elementwise(self, x, y, out, blocks, arguments):
        self._launch("elementwise", blocks, arguments, [x, y], [out])

    def _launch(self, kernel, blocks, arguments, inputs, outputs, workspace_bytes=0):
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            paths, results = [], []
            for index, tensor in enumerate([*inputs, *outputs]):
                paths.append("-" if tensor is None else Path(folder, str(index)))
                if tensor is not None:
                    view = mirror(paths[-1], tensor, copy=index < len(inputs))
                    results += [(tensor, view)] * (index >= len(inputs))
            if workspace_bytes:
                paths.append(sparse_file(Path(folder, "workspace"), workspace_bytes))
            used = self.run(kernel, blocks, bytes(arguments.tolist()), paths)
            for tensor, view in results:
                tensor.copy_(view)
        addresses = [x if x is None else x.data_ptr() for x in inputs]
        self.launches.append({**used, "blocks": blocks, "addresses": addresses, "workspace_bytes": workspace_bytes})

    def run(self, kernel, blocks, arguments, paths):
        """One launch over files; see emulator/main.cpp."""
        (self.folder / "arguments").write_bytes(arguments)
        command = [executable(), kernel, str(self.chip.cube_cores), str(blocks), self.folder / "arguments", *paths]
        options = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0:quarantine_size_mb=1"}
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | options)
        if process.returncode:
            raise Rejected(process.stderr)
        return json.loads(process.stdout)


class EmulatedBackend(AscendBackend):
    def __init__(self):
        super().__init__("ascend", "cpu", checks_itself=False)

    def device_count(self):
        return 1
