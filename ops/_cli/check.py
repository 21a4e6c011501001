"""python -m ops check: runs the ops on this machine's device against float64, then times a few beside PyTorch's."""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from .._matmul.accuracy import assert_accurate, assert_gradients_accurate
from .._matmul.cases import Case
from .._matmul.operator import fused_matmul
from .._native.backends import SERVING, Kernel
from .speed import print_timings

CASES = {
    "matmul_prelu": Case(1024, 640, 256, float32_terms=True, float32_out=True),
    "matmul_prelu, ragged": Case(129, 67, 13, a_layout="row-offset", b_layout="row", alpha="single"),
    "matmul_prelu, skinny": Case(3, 256, 4096, alpha="number"),
    "matmul_prelu, channels first": Case(203, 96, 64, a_layout="col", a_batch=(2,), transposed_out=True),
    "matmul_sigmoid": Case(300, 80, 144, activation="sigmoid", b_layout="row"),
    "matmul, batched with c": Case(70, 48, 96, activation="gelu", scale=0.5, beta=2.0, a_batch=(3,), b_batch=(3,)),
}


def _forward(case: Case, device: torch.device) -> None:
    problem = case.build(device)
    assert_accurate(fused_matmul(*problem), problem)


def _backward(case: Case, device: torch.device) -> None:
    assert_gradients_accurate(fused_matmul, case.build(device))


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[torch.device], None]]]:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        for title, case in CASES.items():
            yield f"{title}, {name}", partial(_forward, replace(case, dtype=dtype))
        yield f"matmul_prelu, gradients, {name}", partial(_backward, Case(200, 72, 136, dtype))
    backend = SERVING.get(device.type)
    for kernel in Kernel.instances:
        if kernel.trial and (backend is None or backend.name in kernel.backends):
            yield kernel.name, kernel.trial


def _device(text: str) -> torch.device:
    try:
        return torch.empty(1, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {str(error).splitlines()[0]}") from None


def main(argv: list[str]) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(prog="python -m ops check", description=__doc__.partition(": ")[2])
    parser.add_argument("--device", type=_device, default=str(accelerator or "cpu"), help="default: %(default)s")
    device = parser.parse_args(argv).device

    os.environ["FUSEDOPS_REQUIRE_NATIVE"] = "1"  # PyTorch's ops must not pass for our kernels
    backend = SERVING.get(device.type)
    print(f"checking {f'the {backend.name} backend' if backend else 'the PyTorch definitions'} on {device}")
    outcomes = []
    for title, run in checks(device):
        try:
            run(device)
            outcomes.append(True)
            print(f"ok      {title}")
        except (AssertionError, RuntimeError) as error:
            outcomes.append(False)
            print(f"FAILED  {title}: {error}")
    print(f"{sum(outcomes)} of {len(outcomes)} checks passed")
    # With no backend, both sides would be PyTorch's.
    return 0 if all(outcomes) and (backend is None or print_timings(device)) else 1
