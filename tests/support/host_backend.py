"""Builds the real torch binding against tests/support/host/backend.cpp, and serves CPU tensors with it."""

import ctypes
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

from build_support.job import BINDING, HOST_FLAGS, ROOT, Job, host_compiler
from build_support.user_torch import find_torch
from ops._native import versioned
from ops._native.backends import SERVING, Backend, Kernel

NAMESPACE = "fusedops_host"


class Record(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("scratch_bytes", "products", "batch", "m", "n", "k", "a_data", "b_data", "allow_tf32")
    )


@cache
def host_backend():
    job = Job(ROOT / "build/host", find_torch())
    defines = ["-DFUSEDOPS_HOST", f'-DFUSEDOPS_NAMESPACE="{NAMESPACE}"', '-DFUSEDOPS_DISPATCH_KEY="CPU"']
    command = [*host_compiler(), *HOST_FLAGS, "-isystem", job.torch.include, *defines]
    sources = [BINDING / f"{name}.cpp" for name in ("binding", "matmul", "matmul_backward", "prelu", "aten")]
    objects = [job.compile(command, source) for source in [*sources, Path(__file__).parent / "host/backend.cpp"]]
    backend = Backend("cuda", "cpu", checks_itself=False)
    backend.namespace = NAMESPACE
    backend.path = job.link(host_compiler(), objects, "libfusedops_host.so", job.torch_libraries())
    job.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(job.folder / "lock"):  # pytest's workers share the folder
        job.run()
        backend.library.fusedops_host_record.restype = ctypes.POINTER(Record)
        if not versioned.library():  # none is installed for this torch
            with patch.object(versioned, "find_installed", lambda _: job.build_versioned()[0]):
                versioned.library.cache_clear(), versioned.record.cache_clear(), versioned.record()
    return backend


def record():
    """The latest product that the host backend was given."""
    return host_backend().library.fusedops_host_record().contents


@contextmanager
def serving_cpu(backend):
    def forget_routes():
        for kernel in Kernel.instances:
            kernel.reset()

    SERVING["cpu"] = backend
    forget_routes()
    try:
        yield
    finally:
        del SERVING["cpu"]
        forget_routes()
