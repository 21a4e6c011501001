"""``python -m ops run``: runs an unchanged program under ops.enable(), and says which products that reached."""

import argparse
import atexit
import ctypes
import os
import runpy
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

from rich.console import Console

from .._model.enable import OVERRIDES, enable, served_device
from .._native.library import Unavailable
from ..bench.report import new_table

_USAGE = "python -m ops run (script.py | -m module) [args ...]"


class Tally(NamedTuple):
    """The calls of one op that met one fate: "taken", or the reason why not."""

    fate: str
    op: str
    calls: int
    flop: int
    largest: str


def take_census(goes_on_counting: bool) -> list[Tally]:
    """The products since the last census. Counting starts with the next ops.enable()."""
    OVERRIDES.offers_every_dtype = goes_on_counting
    try:
        take = served_device()[1].library.fusedops_take_census
    except Unavailable:
        return []
    take.restype = ctypes.c_char_p
    rows = (line.split("\t") for line in take(goes_on_counting).decode().splitlines())
    return [Tally(fate, op, int(calls), int(flop), largest) for fate, op, calls, flop, largest in rows]


def _show_census() -> None:
    console, tallies = Console(stderr=True, markup=False, highlight=False), take_census(goes_on_counting=False)
    if not tallies:
        console.print("fusedops: no matrix product of this process ran on a device that ops.enable() serves.")
        return
    table = new_table(["ran on: why", "op"], ["calls", "FLOP", "largest MxKxN"], "fusedops: matrix products")
    total = sum(tally.flop for tally in tallies) or 1
    for fate, op, calls, flop, largest in sorted(tallies, key=lambda tally: (tally.fate != "taken", -tally.flop)):
        ran_on = "our kernels" if fate == "taken" else f"PyTorch: {fate}"
        table.add_row(ran_on, op, f"{calls:,}", f"{flop / total:.1%}", largest)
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
    take_census(goes_on_counting=True)
    enable()
    atexit.register(_show_census)  # after the program's threads, exit handlers and traceback
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        _make_way_for_its_own_ops()
        runpy.run_path(program, run_name="__main__")
    return 0
