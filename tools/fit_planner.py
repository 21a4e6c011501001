"""Refits the CUDA planner's constants to an H100's timings, and rewrites backends/cuda/planner/costs.inc.

python -m ops tune --sweep 2000 --json plans.json
python tools/fit_planner.py --add plans.json
"""

import argparse
import ctypes
import gzip
import itertools
import json
import os
import re
import shlex
import subprocess
import tempfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[1]
PLANNER = ROOT / "backends/cuda/planner"
COSTS, TIMINGS = PLANNER / "costs.inc", ROOT / "tools/h100_timings.json.gz"
CONSTANT = re.compile(r"(?<== )\d+(?:\.\d+(?:e-\d+)?|e-\d+)")

CHOICE_WIDTH = 0.025  # plans modelled this close are about equally likely to be chosen
TIME_WEIGHT = 0.35  # of errors in the times, beside the loss from wrong choices
LEVEL_WEIGHT = 0.7  # of an error that all of a problem's plans share, which changes no choice
USUAL_ERROR = 0.3  # larger ones count for less than their square
ANCHOR_WEIGHT = 0.3  # holds a constant that the timings say little about where it was

Array = NDArray[Any]
Result = dict[str, Any]  # one problem, as `tune --json` saves it


def read_timings(path: Path) -> list[Result]:
    """The problems of a file, with only what the fit needs."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as stream:
        document = json.load(stream)
    if (document["capability"], document["multiprocessors"]) != (90, 132):
        raise SystemExit(f"{path} was timed on {document['card']}, and the constants are an H100's")
    return [
        {
            **{name: result[name] for name in ("signature", "op")},
            "plans": {
                plan: {"microseconds": float(f"{time:.4g}")}
                for plan, figures in result["plans"].items()
                if (time := figures["microseconds"]) and time > 0
            },
        }
        for result in document["results"]
    ]


def is_held_out(result: Result) -> bool:
    """One problem in four is never fitted to. Which ones does not depend on what else the file holds."""
    return zlib.crc32(result["signature"].partition(" shared")[0].encode()) % 4 == 0


def without_hopper(results: list[Result]) -> list[Result]:
    """The choices of a build for other cards, in which the portable kernels meet only the library."""
    fewer = [{**x, "plans": {k: v for k, v in x["plans"].items() if not k.startswith("hopper")}} for x in results]
    return [result for result in fewer if len(result["plans"]) > 3]


def build_probe(folder: Path) -> ctypes.CDLL:
    index = itertools.count()
    (folder / "variable_costs.inc").write_text(CONSTANT.sub(lambda _: f"values[{next(index)}]", COSTS.read_text()))
    sources = [
        ROOT / "tools/planner_probe.cpp",
        *(PLANNER / f"{x}.cpp" for x in ("candidates", "cost_model", "signature")),
    ]
    flags = [
        "-O2",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-DFUSEDOPS_HOPPER",
        f"-I{folder}",
        "-o",
        str(folder / "probe.so"),
    ]
    subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *flags, *sources], check=True)
    probe = ctypes.CDLL(str(folder / "probe.so"))
    probe.start_problem.restype = probe.add_plan.restype = ctypes.c_bool
    probe.library_as_ranked.restype, probe.library_as_ranked.argtypes = ctypes.c_double, [ctypes.c_double]
    probe.add_plan.count = 0  # type: ignore[attr-defined]
    return probe


def constants() -> Array:
    return np.array([float(text) for text in CONSTANT.findall(COSTS.read_text())])


class Timings:
    """The timed plans that the planner still offers, problem after problem."""

    def __init__(self, probe: Any, results: list[Result]) -> None:
        self._probe = probe
        self.plans: list[str] = []
        self.signatures: list[str] = []
        times, problems = [], []
        for result in results:
            traits = result["op"] == "matmul", result["op"] in ("matmul_gelu", "matmul_sigmoid")
            if not probe.start_problem(result["signature"].encode(), *traits):
                continue
            if plans := [plan for plan in result["plans"] if probe.add_plan(plan.encode())]:
                times += [result["plans"][plan]["microseconds"] for plan in plans]
                problems += [len(self.signatures)] * len(plans)
                self.plans += plans
                self.signatures.append(result["signature"])
        self._indices = probe.add_plan.count + np.arange(len(times))
        probe.add_plan.count += len(times)
        self.problem = np.array(problems)
        ranked = [
            probe.library_as_ranked(x) if plan == "library" else x for plan, x in zip(self.plans, times, strict=True)
        ]
        self.measured = np.log(ranked)  # what a perfect model would say
        self._starts = np.flatnonzero(np.diff(self.problem, prepend=-1))
        self.regret = self.over_least(np.log(times))

    def total(self, values: Array) -> Array:
        """The sum over each problem's plans."""
        return np.add.reduceat(values, self._starts)

    def over_least(self, values: Array) -> Array:
        return values - np.minimum.reduceat(values, self._starts)[self.problem]

    def modelled(self, values: Array, rows: Array | slice = slice(None)) -> Array:
        """The logarithms of the modelled times."""
        indices = np.ascontiguousarray(self._indices[rows])
        times = np.empty(len(indices))
        self._probe.model(values.ctypes, indices.ctypes, ctypes.c_int64(len(indices)), times.ctypes)
        return np.log(times)

    def choices(self, values: Array) -> Array:
        """The row of the plan that the planner takes for each problem."""
        return np.lexsort((self.modelled(values), self.problem))[self._starts]

    def loss(self, values: Array) -> float:
        """The geometric mean of the chosen plan's time over the best plan's."""
        return float(np.exp(self.regret[self.choices(values)].mean()))

    def residuals(self, modelled: Array, slopes: Array) -> tuple[Array, Array]:
        """What the fit minimises the squares of, and its derivatives, given those of the modelled times."""
        behind, regret = self.over_least(modelled), self.over_least(self.measured)
        # A plan's time matters if the plan is among the best, or is taken to be.
        weight = TIME_WEIGHT * np.exp(-2 * np.minimum(regret, behind))
        errors = np.column_stack([modelled - self.measured, slopes])
        # A wild time must not bend the model.
        errors[:, 1:] /= np.hypot(1, errors[:, :1] / USUAL_ERROR)
        errors[:, 0] = USUAL_ERROR * np.arcsinh(errors[:, 0] / USUAL_ERROR)
        levels = self.total(weight[:, None] * errors) / self.total(weight)[:, None]
        errors = weight[:, None] * (errors - (1 - LEVEL_WEIGHT) * levels[self.problem])

        chance = np.exp(-behind / CHOICE_WIDTH)
        chance /= self.total(chance)[self.problem]
        expected = self.total(chance * regret)
        pull = chance * (expected[self.problem] - regret) / CHOICE_WIDTH
        root = np.sqrt(expected + CHOICE_WIDTH)
        choices = np.column_stack([root, self.total(pull[:, None] * slopes) / (2 * root[:, None])])
        both = np.vstack([errors, choices])
        return both[:, 0], both[:, 1:]


def fit(timings: Timings, start: Array, steps: int) -> Array:
    """Levenberg-Marquardt on the constants' logarithms, which keeps them positive."""
    shift, damping, nudge, unit = np.zeros(len(start)), 1.0, 1e-3, np.eye(len(start))
    no_slopes = np.empty((len(timings.measured), 0))

    def cost(shift: Array) -> float:
        residuals, _ = timings.residuals(timings.modelled(start * np.exp(shift)), no_slopes)
        return residuals @ residuals + ANCHOR_WEIGHT**2 * shift @ shift

    # Most constants bear on few plans.
    reach = [np.flatnonzero(timings.modelled(start * (1 - row / 2)) != timings.modelled(start)) for row in unit]
    for _ in range(steps):
        values = start * np.exp(shift)
        modelled, slopes = timings.modelled(values), np.zeros((len(timings.measured), len(start)))
        for column, rows in enumerate(reach):
            slopes[rows, column] = (
                timings.modelled(values * np.exp(nudge * unit[column]), rows) - modelled[rows]
            ) / nudge
        residuals, jacobian = timings.residuals(modelled, slopes)
        curvature, gradient = jacobian.T @ jacobian, jacobian.T @ residuals + ANCHOR_WEIGHT**2 * shift
        now = cost(shift)
        while damping < 1e5:
            trial = shift - np.linalg.solve(curvature + (damping + ANCHOR_WEIGHT**2) * unit, gradient)
            if cost(trial) < now:
                shift, damping = trial, damping / 4
                break
            damping *= 4
        else:
            break
    return np.array([float(f"{value:.3g}") for value in start * np.exp(shift)])


def show_kernels(timings: Timings) -> None:
    """A kernel whose removal would cost nothing should go."""
    kernels = np.array([plan.split()[0] for plan in timings.plans])
    wins = Counter(kernels[timings.regret == 0])
    print(f"{'kernel':<36}{'timed':>7}{'wins':>6}  without it: mean loss, worst loss")
    for name in sorted(set(kernels)):
        others = np.where(kernels == name, 10, timings.regret)
        losses = others[timings.over_least(others) == 0]
        losses = np.exp(losses[losses < 10])
        mean = np.exp(np.log(losses).mean())
        print(f"{name:<36}{(kernels == name).sum():>7}{wins[name]:>6}  {mean:.4f} {losses.max():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--add", nargs="+", type=Path, default=[], metavar="FILE", help=f"to {TIMINGS.name}")
    parser.add_argument("--replace", action="store_true", help="first drop its timings, after kernels have changed")
    parser.add_argument("--steps", type=int, default=25, help="of the fit; 0 only reports (default: 25)")
    args = parser.parse_args()
    results = [result for path in [TIMINGS][args.replace :] + args.add for result in read_timings(path)]
    if args.add:
        document = {"card": "NVIDIA H100 80GB HBM3", "capability": 90, "multiprocessors": 132, "results": results}
        TIMINGS.write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))

    with tempfile.TemporaryDirectory() as folder:
        probe = build_probe(Path(folder))
    seen, unseen = ([result for result in results if is_held_out(result) == held] for held in (False, True))
    before = constants()
    after = fit(Timings(probe, seen + without_hopper(seen)), before, args.steps) if args.steps else before
    show_kernels(Timings(probe, results))
    show_kernels(Timings(probe, without_hopper(results)))
    for name, part in {
        "fitted": seen,
        "held out": unseen,
        "held out, without Hopper's": without_hopper(unseen),
    }.items():
        timings = Timings(probe, part)
        size = f"{len(timings.signatures)} problems, {len(timings.plans)} plans"
        print(f"{name} ({size}): chosen over best plan {timings.loss(before):.4f} -> {timings.loss(after):.4f}")
    values = iter(after)
    COSTS.write_text(CONSTANT.sub(lambda _: str(next(values)), COSTS.read_text()))


if __name__ == "__main__":
    main()
