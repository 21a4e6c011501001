"""The end of `python -m ops check`: a short timing beside PyTorch, as Markdown to paste into a report."""

import torch

from .._version import __version__
from ..bench.case import Case
from ..bench.contenders import OURS
from ..bench.runner import Result, run_case

CASES = [
    Case(1024, 640, 256, "float16"),
    Case(16, 4096, 4096, "bfloat16"),
    Case(65536, 256, 256, "bfloat16"),
    Case(4096, 4096, 4096, "bfloat16"),
    Case(2048, 2048, 2048, "float32"),
    Case(16, 8192, 4096, "bfloat16", op="matmul_gated_silu"),
    Case(4096, 4096, dtype="float16", op="tanh"),
]
SECONDS_EACH = 0.02


def print_timings(device: torch.device) -> bool:
    """Returns whether every result of ours was right; the benchmark checks what it times."""
    name = "the CPU" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    clock = "device time in a graph" if device.type == "cuda" else "time of a call in a loop"
    print(f"\nfusedops {__version__}, torch {torch.__version__}, {name}; {clock}\n")
    print("| problem | ours, us | PyTorch, us | speed-up | plan |\n|---|--:|--:|--:|---|")
    results = []
    for case in CASES:
        results.append(run_case(case, ["eager"], device, SECONDS_EACH))
        print(_row(results[-1]), flush=True)
    return not any(result.measurements[OURS].failure for result in results)


def _row(result: Result) -> str:
    ours = result.measurements[OURS]
    figures = [(result.time(OURS), "{:.1f}"), (result.time("eager"), "{:.1f}"), (result.speedup(), "{:.2f}x")]
    note = f"FAILED: {ours.failure}" if ours.failure else ours.plan.partition(" ")[0]
    cells = [result.case.label, *("" if value is None else form.format(value) for value, form in figures), note]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
