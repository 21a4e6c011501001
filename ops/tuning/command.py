"""``python -m ops tune``: time the planner's candidates for the user's shapes, and save the winners."""

import argparse
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from rich.text import Text

from .. import planner
from .._core.atomic import save_json
from .._native.backends import Unavailable
from ..bench import report, selection
from ..bench.case import ELEMENTWISE, Case
from ..bench.contenders import bind, make_inputs, settings
from ..bench.operations import OPERATIONS
from ..bench.runner import Result, race
from . import file

NOISE = 1.01  # a rival must beat the planner's choice by this factor


class Trial(NamedTuple):
    signature: str
    candidates: list[planner.Candidate]
    default: str
    result: Result  # with a contender for each plan

    @property
    def winner(self) -> str:
        times = {plan: time for plan in self.result.measurements if (time := self.result.time(plan))}
        return min(times, key=lambda plan: times[plan] * (1 if plan == self.default else NOISE), default="")

    @property
    def gain(self) -> float | None:
        default, best = self.result.time(self.default), self.result.time(self.winner)
        return default / best if default and best else None


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m ops tune", description="Finds the fastest plan for each shape.")
    selection.add_arguments(parser)
    add = parser.add_argument
    add("--file", type=selection.output_path, default="fusedops-tuning.json", help="to add to (default: %(default)s)")
    add("--candidates", type=selection.positive_int, default=24, help="most plans timed for a shape (default: 24)")
    add("--json", type=selection.output_path, metavar="FILE", help="save every plan's modelled and measured time")
    args = parser.parse_args(argv)
    os.environ.pop("FUSEDOPS_TUNING_FILE", None)  # the planner's own choice is the baseline
    device, cases = selection.resolve(args)
    try:
        _check(cases, device)
        identity = file.Identity.of(device.index)
        entries = file.read_for(args.file, identity) if args.file.exists() else []
    except (ValueError, OSError, Unavailable) as error:
        selection.refuse(error)

    trials: list[Trial] = []
    try:
        for case in selection.with_progress(cases, "Tuning", len(cases)):
            trials.append(trial := try_plans(case, device, args.candidates, args.seconds))
            if trial.winner:
                entries.append(file.Entry(trial.signature, trial.winner))
                file.write(args.file, identity, entries)
            if args.json:
                save_json(args.json, {"version": 1, **identity._asdict(), "results": list(map(_as_json, trials))})
    except KeyboardInterrupt:
        return selection.INTERRUPTED
    finally:
        _show(trials, args.file)
    return int(bool(report.failures([trial.result for trial in trials])))


def _check(cases: list[Case], device: torch.device) -> None:
    if not cases:
        raise ValueError("nothing to tune: give MxNxK, --csv, --family or --sweep")
    for case in cases:
        if case.op in ELEMENTWISE:
            raise ValueError(f"{case.op} has no plans to choose between")
        if case.way not in ("inference", "autocast") or case.clock != "device":
            raise ValueError(f"tuning compares the device time of one product, which {case.label!r} is not")
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"tuning needs an NVIDIA GPU, and the device is {device}")


def try_plans(case: Case, device: torch.device, most: int, seconds: float) -> Trial:
    ours = OPERATIONS[case.op].ours(case)
    with settings(case, device):
        bind(ours, make_inputs(case, device), None)()
    signature, default = planner.last_plan()
    ranked = planner.candidate_plans(signature, planner.card(device))
    # The library's time is the hardest to foresee, so it is always tried.
    candidates = [x for place, x in enumerate(ranked) if place < most or x.plan in (default, "library")]

    def run_with(plan: str, *arguments: Any) -> Any:
        with planner.force_plan(plan):
            return ours.function(*arguments)

    plans = dict.fromkeys([default, *(candidate.plan for candidate in candidates)])
    contenders = {plan: [replace(ours, function=partial(run_with, plan))] for plan in plans}
    return Trial(signature, candidates, default, race(case, contenders, device, seconds))


def _as_json(trial: Trial) -> dict[str, Any]:
    plans = {
        plan: {"modelled_microseconds": modelled, **vars(trial.result.measurements[plan])}
        for plan, modelled, _ in trial.candidates
    }
    return {**asdict(trial.result.case), "signature": trial.signature, "default": trial.default, "plans": plans}


def _show(trials: list[Trial], path: Path) -> None:
    table = report.new_table(["MxNxK", "fastest plan"], ["planner's us", "fastest us", "gain"])
    for trial in trials:
        times = (report.number(trial.result.time(plan), ".1f") for plan in (trial.default, trial.winner))
        table.add_row(trial.result.case.label, trial.winner, *times, report.number(trial.gain, ".2f"))
    console = selection.make_console()
    console.print(table, *report.failures([trial.result for trial in trials]), sep="\n")
    if gains := [trial.gain for trial in trials if trial.gain]:
        console.print(f"Geometric mean of the gains over the planner's choice: {geometric_mean(gains):.3f}")
        console.print(Text(f"Saved. To use it, set FUSEDOPS_TUNING_FILE to {path.resolve()}"))
