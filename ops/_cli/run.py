"""``python -m ops run``: runs an unchanged program under ops.enable(), and says which products that reached."""

import argparse
import atexit
import os
import runpy
import sys
from collections import defaultdict
from dataclasses import dataclass
from importlib.machinery import PathFinder
from math import prod

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from .._model.enable import OVERRIDES, enable

_USAGE = "python -m ops run (script.py | -m module) [args ...]"
_TAKEN = "our kernels"


@dataclass
class _Tally:
    calls: int = 0
    flop: int = 0
    most_flop: int = -1  # of one call
    largest: tuple[int, ...] = ()  # its sizes: batch, M, K and N


class Census:
    """Counts the products that reach the overrides, by who ran them and why."""

    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)

    def __call__(self, name: str, a: Tensor, b: Tensor, was_taken: bool) -> None:
        sizes = (*a.shape, *b.shape[-1:])
        flop = 2 * prod(sizes)
        if was_taken:
            outcome = _TAKEN
        elif a.dtype is not torch.float32:
            outcome = f"PyTorch: {str(a.dtype).removeprefix('torch.')}"
        else:
            outcome = "PyTorch: no win expected" if flop else "PyTorch: empty"
        tally = self.tallies[outcome, name.removesuffix(".out")]
        tally.calls += 1
        tally.flop += flop
        if flop > tally.most_flop:
            tally.most_flop, tally.largest = flop, sizes

    def show(self) -> None:
        console = Console(stderr=True, markup=False, highlight=False)
        if not self.tallies:
            console.print("fusedops: no matrix product of this process ran on a device that ops.enable() serves.")
            return
        table = Table(
            "ran on: why", "op", title="fusedops: matrix products", box=box.SIMPLE_HEAD, collapse_padding=True
        )
        for heading in ("calls", "FLOP", "largest MxKxN"):
            table.add_column(heading, justify="right")
        total = sum(tally.flop for tally in self.tallies.values()) or 1
        for key, tally in sorted(self.tallies.items(), key=lambda item: (item[0][0] != _TAKEN, -item[1].flop)):
            table.add_row(*key, f"{tally.calls:,}", f"{tally.flop / total:.1%}", "x".join(map(str, tally.largest)))
        console.print(table)


def _parse(argv: list[str]) -> tuple[bool, list[str]]:
    """Whether the program is a module, and its own argv. argparse sees only our part, as it would drop a `--`."""
    parser = argparse.ArgumentParser(usage=_USAGE, description="Runs a program with ops.enable() on.")
    parser.prog = "python -m ops run"
    parser.add_argument("-m", action="store_true", help="the program is a module, as for `python -m`")
    parser.add_argument("program", help="a script or module; all that follows it is the program's")
    ours = 2 if argv[:1] == ["-m"] else 1
    args = parser.parse_args(argv[:ours])
    if not args.m and not os.path.exists(args.program):
        parser.error(f"can't open file {args.program!r}: no such file")
    return args.m, [args.program, *argv[ours:]]


def _make_way_for_its_own_ops() -> None:
    """Many projects have a module of that name beside their scripts."""
    spec = PathFinder.find_spec("ops", sys.path[:1])
    if spec and spec.origin and not os.path.samefile(spec.origin, sys.modules["ops"].__file__ or ""):
        for name in [name for name in sys.modules if name.partition(".")[0] == "ops"]:
            del sys.modules[name]


def main(argv: list[str]) -> int:
    is_module, sys.argv = _parse(argv)
    program = sys.argv[0]
    OVERRIDES.observer = census = Census()
    enable()
    atexit.register(census.show)  # after the program's threads, exit handlers and traceback
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        _make_way_for_its_own_ops()
        runpy.run_path(program, run_name="__main__")
    return 0
