"""Results as a table and as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from .._version import __version__
from .contenders import OURS
from .runner import Result

LAUNCH_MICROSECONDS = 2.0
LABEL_WIDTH, FIGURE_WIDTH = 24, 9


class Peak(NamedTuple):
    """What a card really reaches in a copy and in a large half-precision product."""

    terabytes: float
    teraflops: float


KNOWN_PEAKS = {"NVIDIA H100 80GB HBM3": Peak(3.0, 800), "NVIDIA H200": Peak(4.3, 800)}


def describe_machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    triton = {found.name: found.version for found in distributions(name="triton")}
    return {"device": name, "fusedops": __version__, "torch": torch.__version__, **triton}


def rates(result: Result, peak: Peak | None) -> dict[str, float | None]:
    """Our TFLOP/s, GB/s and share of the floor, the least time in which the card could do the work."""
    time, floor = result.time(OURS), None
    if peak:
        # Full float32 accuracy takes three half-precision products; fp8 runs at twice the rate.
        cost = 3 if result.case.dtype == "float32" else 0.5 if result.case.op == "matmul_fp8" else 1
        floor = max(
            result.bytes / peak.terabytes / 1e6, cost * result.flops / peak.teraflops / 1e6, LAUNCH_MICROSECONDS
        )
    return {
        "tflops": result.flops / time / 1e6 if time and result.flops else None,
        "gigabytes_per_second": result.bytes / time / 1e3 if time else None,
        "floor_microseconds": floor,
        "share_of_floor": floor / time if floor and time else None,
    }


def by_family(results: Sequence[Result]) -> dict[str, list[Result]]:
    families = defaultdict(list)
    for result in results:
        families[result.case.family].append(result)
    return families


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    over_best = [speedup for result in results if (speedup := result.speedup())]
    over_eager = [speedup for result in results if (speedup := result.speedup("eager"))]
    return {
        "cases": len(results),
        "failed": sum(result.time(OURS) is None for result in results),
        "by_library": sum(result.by_library for result in results),
        "speedup": geometric_mean(over_best) if over_best else None,
        "speedup_over_eager": geometric_mean(over_eager) if over_eager else None,
        "worst_speedup": min(over_best, default=None),
    }


def title_of(machine: dict[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in machine.items())


def as_json(results: Sequence[Result], machine: dict[str, str], peak: Peak | None, planned: int) -> dict[str, Any]:
    return {
        "version": 1,
        "machine": machine,
        "complete": len(results) == planned,
        "overall": summarize(results),
        "families": {name: summarize(members) for name, members in by_family(results).items()},
        "results": [
            {
                **asdict(result.case),
                **rates(result, peak),
                "speedup": result.speedup(),
                "contenders": {name: vars(measurement) for name, measurement in result.measurements.items()},
            }
            for result in results
        ],
    }


def new_table(labels: Sequence[str], numbers: Sequence[str], title: str = "") -> Table:
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in labels:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def results_tables(
    family: str, results: Sequence[Result], contenders: Sequence[str], peak: Peak | None, width: int
) -> list[Table]:
    """One table, or where that would cut figures short, one of times and one of our rates."""

    def time_cell(result: Result, name: str) -> str:
        failed = name in result.measurements and result.measurements[name].failure
        return "[red]failed" if failed else number(result.time(name), ".1f")

    shown = [name for name in contenders if any(name in result.measurements for result in results)]
    times = {f"{name}\nus": [time_cell(result, name) for result in results] for name in shown}
    times["speed-\nup"] = [number(result.speedup(), ".2f") for result in results]
    ours = {
        heading: [number(rates(result, peak)[key], spec) for result in results]
        for heading, key, spec in (
            ("TFLOP/s", "tflops", ".2f"),
            ("GB/s", "gigabytes_per_second", ".1f"),
            ("of\nfloor", "share_of_floor", ".0%"),
        )
    }
    ours["RMS\nerror"] = [number(result.measurements[OURS].error, ".1e") for result in results]

    def table_of(columns: dict[str, list[str]], title: str) -> Table:
        table = new_table(["MxNxK"], list(columns), title)
        for result, *cells in zip(results, *columns.values(), strict=True):
            table.add_row(result.case.label + " (library)" * result.by_library, *cells)
        return table

    if LABEL_WIDTH + FIGURE_WIDTH * (len(times) + len(ours)) <= width:
        return [table_of(times | ours, family)]
    return [table_of(times, family), table_of(ours, "")]


def summary_table(results: Sequence[Result]) -> Table:
    table = new_table(
        ["family"], ["cases", "failed", "by library", "over best peer", "over eager", "worst"], "Geometric means"
    )
    families = list(by_family(results).items())
    for name, members in [*families, ("all", results)] if len(families) > 1 else families:
        summary = summarize(members)
        ratios = (number(summary[key], ".2f") for key in ("speedup", "speedup_over_eager", "worst_speedup"))
        table.add_row(Text(name), *(str(summary[key]) for key in ("cases", "failed", "by_library")), *ratios)
    return table


def failures(results: Sequence[Result]) -> list[Text]:
    return [
        Text(f"{result.case.label}: {name}: {measurement.failure}")
        for result in results
        for name, measurement in result.measurements.items()
        if measurement.failure
    ]
