"""python -m ops info: which backends were built, which is live, and why the others are not."""

import argparse
import os
import re

import torch

from .. import planner
from .._matmul.api import matmul_prelu
from .._native.backends import BACKENDS, SERVING, Backend, Unavailable
from .._version import __version__
from ..tuning import load_tuning_file

SHOWN_PLANS = 8


def live_devices(backend: Backend) -> list[torch.device]:
    """The devices that the backend serves. Raises Unavailable, with the reason, if there are none."""
    backend.device_count()  # says so if the library does not load
    module = getattr(torch, backend.device_type, None)
    has_support = module is not None and (backend.device_type != "cuda" or torch.backends.cuda.is_built())
    if not has_support or SERVING[backend.device_type] is not backend:
        raise Unavailable(f"torch {torch.__version__} is not built for {backend.name}")
    devices = [torch.device(backend.device_type, index) for index in range(module.device_count())]  # type: ignore[union-attr]
    if not devices:
        raise Unavailable("torch sees no device")
    backend.require(devices[0])
    return devices


def describe(backend: Backend) -> str:
    if backend.path is None:
        return f"not built: {backend.build_record.get('problem', 'this is a source tree; run `pip install -e .`')}"
    try:
        names = [torch.get_device_module(device).get_device_name(device) for device in live_devices(backend)]
    except Unavailable as cause:
        return f"built, not live: {cause}"
    return f"live on {', '.join(names)}"


def signature(sizes: tuple[int, int, int], dtype: str, layout: str) -> str:
    """The planner's name for a product of contiguous tensors."""
    m, n, k = sizes
    output = "float32" if dtype == "tf32" else dtype

    def storage(axis: str, length: int) -> str:
        return axis if length * getattr(torch, output).itemsize % 16 == 0 else f"{axis}-unaligned"

    b = storage("col", k) if layout == "nk" else storage("row", n)
    return f"{dtype} {output} 1 {m} {n} {k} {storage('row', k)} {b} {storage('row', n)} plain"


def show_plans(text: str) -> None:
    capability, multiprocessors = planner.card()
    candidates = planner.candidate_plans(text)
    print(f"\nplans for {text}, on sm_{capability} with {multiprocessors} multiprocessors (times are modelled)")
    for plan, microseconds, scratch in candidates[:SHOWN_PLANS]:
        print(f"  {plan:<80} {microseconds:10.1f} us {scratch:>14,} bytes of scratch")
    if torch.cuda.is_available():
        print(f"chosen: {_run_once(text)}")


def _run_once(text: str) -> str:
    """The plan that a real call takes, which a tuning file may have changed."""
    dtype, output, _, m, n, k, _, b_layout = text.split()[:8]
    a, b = (torch.zeros(int(rows), int(k), dtype=getattr(torch, output), device="cuda") for rows in (m, n))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    vector = a.new_zeros(int(n))  # the listed plans are for an epilogue with bias and slopes
    matmul_prelu(a, b.t() if b_layout.startswith("col") else b.t().contiguous(), vector, vector)
    return planner.last_plan()[1]


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){2}", text):
        raise argparse.ArgumentTypeError(f"expected MxNxK, such as 1024x640x256, got {text!r}")
    return tuple(map(int, text.split("x")))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m ops info", description=__doc__.partition(": ")[2])
    parser.add_argument("--problem", type=_sizes, metavar="MxNxK", help="also show the CUDA plans for this product")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32", "tf32"], default="float32")
    parser.add_argument("--layout", choices=["nk", "kn"], default="nk", help="how b is stored; nk is weight.t()")
    arguments = parser.parse_args(argv)

    print(f"fusedops {__version__}, torch {torch.__version__}")
    for backend in BACKENDS.values():
        print(f"{backend.name:<7} {describe(backend)}")
    print("cpu     live, on PyTorch's own ops")
    try:
        if path := os.environ.get("FUSEDOPS_TUNING_FILE"):
            print(f"tuning file: {path}")
            if torch.cuda.is_available():
                load_tuning_file(torch.device("cuda", torch.cuda.current_device()))
        if arguments.problem:
            show_plans(signature(arguments.problem, arguments.dtype, arguments.layout))
    except (Unavailable, ValueError, torch.OutOfMemoryError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    return 0
