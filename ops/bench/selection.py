"""The command-line options that choose cases and a device, shared by ``bench`` and ``tune``."""

import argparse
import math
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from .case import CHOICES, ELEMENTWISE, Case
from .families import FAMILIES, family
from .operations import OPERATIONS
from .shapes_file import read_cases
from .sweep import random_sweep

Item = TypeVar("Item")
INTERRUPTED = 130  # the exit status after Ctrl-C
CASE_OPTIONS = {
    "op": "the op to time",
    "dtype": "tf32 is float32 with TF32 allowed",
    "out": "the result's dtype",
    "layout": "how b is stored; nk is weight.t()",
    "view": "how the first operand lies in memory",
    "way": "training is forward plus backward",
    "clock": "call is a Python loop, host time included",
    "batch": "matrices in a batched product",
    "shared": "the operand that is one matrix for the whole batch",
    "groups": "for grouped_matmul",
    "hidden": "an MLP's hidden widths, such as 80-40",
    "bias": "for the ops that take one",
    "data": "what the operands hold",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", type=_shape, metavar="MxNxK", help="sizes to time; MxN if elementwise")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="a case a row, under the headings m, n, k and so on")
    names = ["workloads", *FAMILIES]
    parser.add_argument("--family", nargs="+", default=[], choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument(
        "--sweep", type=positive_int, metavar="COUNT", help="random problems; --op limits them to one op"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sweep (default: 0)")
    parser.add_argument("--device", help="default: the accelerator if there is one, else cpu")
    parser.add_argument("--seconds", type=positive_float, default=0.02, help="of timing a contender (default: 0.02)")
    group = parser.add_argument_group("for your own shapes, and columns that the CSV file leaves out")
    for name, text in CASE_OPTIONS.items():
        default, choices = getattr(Case, name), OPERATIONS if name == "op" else CHOICES.get(name)
        group.add_argument(f"--{name}", type=type(default), choices=choices, help=f"{text} (default: {default})")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def chart_path(text: str) -> Path:
    if not text.lower().endswith((".png", ".svg", ".pdf")):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .png, .svg or .pdf, got {text!r}")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("a chart needs matplotlib: pip install matplotlib")
    return output_path(text)


def output_path(text: str) -> Path:
    """Checked before the run, so that a slip in the name does not cost the results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in an existing folder, got {text!r}")
    return path


def _shape(text: str) -> dict[str, int]:
    if not re.fullmatch(r"\d+(x\d+){1,2}", text.lower()):
        raise argparse.ArgumentTypeError(f"expected sizes such as 1024x640x256, got {text!r}")
    return dict(zip("mnk", map(int, text.lower().split("x")), strict=False))


def resolve(args: argparse.Namespace) -> tuple[torch.device, list[Case]]:
    os.environ["FUSEDOPS_REQUIRE_NATIVE"] = "1"  # a fallback must never be timed as our kernel
    try:
        return chosen_device(args), _chosen_cases(args)
    except (ValueError, OSError) as error:
        refuse(error)


def refuse(reason: object) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    raise SystemExit(2)


def _chosen_cases(args: argparse.Namespace) -> list[Case]:
    given = {name: getattr(args, name) for name in CASE_OPTIONS if getattr(args, name) is not None}
    unused = [name for name in given if not (args.shapes or args.csv or (args.sweep and name == "op"))]
    if unused:
        raise ValueError(f"--{unused[0]} applies to your own shapes: give MxNxK or --csv")
    defaults = Case(1, 1, **given)
    if defaults.op not in ELEMENTWISE and any("k" not in shape for shape in args.shapes):
        raise ValueError(f"{defaults.op} needs three sizes, MxNxK")
    cases = [replace(defaults, **shape) for shape in args.shapes]
    cases += read_cases(args.csv, defaults) if args.csv else []
    cases += [case for name in args.family for case in family(name)]
    return cases + random_sweep(args.sweep or 0, args.seed, args.op)


def chosen_device(args: argparse.Namespace) -> torch.device:
    try:
        device = torch.device(args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {args.device!r}: {str(error).splitlines()[0]}") from None


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    console = Console(stderr=True)
    # A refresh thread would compete with the loops that are being timed.
    return track(
        items, description, total, auto_refresh=False, console=console, transient=True, disable=not console.is_terminal
    )


def make_console() -> Console:
    """Standard output. Off a terminal no table is squeezed."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console
