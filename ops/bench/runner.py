"""Runs one case: every contender is checked against float64, then the right ones are timed in turn."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import planner
from . import timing
from .accuracy import Expectation
from .case import Case
from .contenders import OURS, YARDSTICK, bind, make_inputs, settings, variants_of
from .operation import Inputs, Variant
from .operations import OPERATIONS


@dataclass
class Measurement:
    """A contender's showing: a time, or else a failure."""

    microseconds: float | None = None
    error: float | None = None  # relative RMS, against float64
    scratch_bytes: int | None = None
    variant: str = ""
    plan: str = ""  # ours, for a product on CUDA
    failure: str = ""


@dataclass
class Result:
    case: Case
    measurements: dict[str, Measurement]
    flops: float = 0.0
    bytes: float = 0.0  # each input read and each output written once

    def time(self, contender: str) -> float | None:
        return self.measurements.get(contender, Measurement()).microseconds

    @property
    def by_library(self) -> bool:
        """Whether the planner gave our product to the vendor's library."""
        return OURS in self.measurements and self.measurements[OURS].plan.startswith("library")

    def speedup(self, peer: str | None = None) -> float | None:
        """A peer's time over ours; by default the best peer's."""
        peers = [peer] if peer else set(self.measurements) - {OURS, YARDSTICK}
        times, ours = [time for name in peers if (time := self.time(name))], self.time(OURS)
        return min(times) / ours if times and ours else None


def run_case(case: Case, peers: Sequence[str], device: torch.device, seconds: float) -> Result:
    names = (OURS, *peers)
    if case.way == "compile" or "compiled" in peers:
        torch.compiler.reset()  # one function meets many shapes, and Dynamo gives up after a few
    try:
        return race(case, {name: variants_of(name, case, device) for name in names}, device, seconds)
    except RuntimeError as error:  # such as memory running out: the other cases are still wanted
        return Result(case, {OURS: Measurement(failure=_describe(error))})


def race(case: Case, contenders: Mapping[str, Sequence[Variant]], device: torch.device, seconds: float) -> Result:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the pools of earlier graphs cannot be reclaimed during a capture
    torch.manual_seed(0)
    uses_graph = case.clock == "device" and device.type == "cuda"
    with timing.capturable_stream(device):
        first_set = make_inputs(case, device)
        expectation = Expectation(case, first_set)
        result = Result(case, {}, *_work(case, first_set))
        count = timing.input_set_count(result.bytes) if uses_graph else 1
        sets = [first_set, *(make_inputs(case, device) for _ in range(count - 1))]
        entrants: list[tuple[str, Measurement, timing.Calls]] = []
        with settings(case, device):
            for name, variants in contenders.items():
                for variant in variants:
                    measurement, calls = _qualify(variant, sets, expectation, checked=name != YARDSTICK)
                    if calls and name == OURS and "matmul" in case.op and device.type == "cuda":
                        measurement.plan = planner.last_plan()[1]
                    result.measurements.setdefault(name, measurement)
                    if calls:
                        entrants.append((name, measurement, calls))
            times = timing.measure([calls for *_, calls in entrants], device, uses_graph, seconds) if entrants else []
    for time, (name, measurement, _) in zip(times, entrants, strict=True):
        measurement.microseconds = time
        if time <= (result.time(name) or math.inf):
            result.measurements[name] = measurement
    return result


def _qualify(
    variant: Variant, sets: Sequence[Inputs], expectation: Expectation, checked: bool
) -> tuple[Measurement, timing.Calls]:
    """Warms a variant up and checks it. Its calls come back only if it may be timed."""
    measurement = Measurement(variant=variant.name)
    try:
        calls = [bind(variant, inputs, expectation.upstream) for inputs in sets]
        calls[0]()
        results, measurement.scratch_bytes = _call_and_count_scratch(calls[0], sets[0][0].device)
    except Exception as error:  # each peer has its own ways to refuse a case, and the rest of the run is still wanted
        measurement.failure = _describe(error)
        return measurement, []
    if checked:
        relative_error, right = expectation.judge(results)
        measurement.error = relative_error if math.isfinite(relative_error) else None
        if not right:
            measurement.failure = f"wrong result (relative RMS error {relative_error:.1e})"
            return measurement, []
    return measurement, calls


def _call_and_count_scratch(call: Callable[[], Any], device: torch.device) -> tuple[tuple[Tensor, ...], int | None]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    returned, scratch = call(), None
    if device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        scratch = allocated["peak"] - allocated["current"]
    return returned if isinstance(returned, tuple) else (returned,), scratch


def _work(case: Case, inputs: Inputs) -> tuple[float, float]:
    """The least arithmetic and memory traffic that the case needs."""
    operation = OPERATIONS[case.op]
    sizes = [float(tensor.nbytes) for tensor in inputs]
    if operation.weight_bits:
        sizes[1] = inputs[1].numel() * operation.weight_bits / 8
    read, written = sum(sizes), case.batch * case.m * case.n * case.out_dtype.itemsize
    if case.way == "training":  # backward reads the inputs and the upstream gradient, and writes their gradients
        return 3 * operation.flops(case), 3 * read + 2 * written
    return operation.flops(case), read + written


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
