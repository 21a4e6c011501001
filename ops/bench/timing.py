"""Clocks. Contenders take turns, so that drifting clock rates and power throttling hit them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

Calls = Sequence[Callable[[], Any]]  # one contender's call on each input set

COLD_CACHE_BYTES = 200e6  # four times an H100's L2
MOST_INPUT_SETS = 64
FEWEST_ROUNDS, MOST_ROUNDS = 3, 41
HOST_LOOP_SECONDS = 2e-3  # long enough to hide the one synchronisation that ends a loop


def input_set_count(bytes_per_call: float) -> int:
    """How many input sets to rotate through, so that each call finds the cache cold."""
    return min(math.ceil(COLD_CACHE_BYTES / bytes_per_call), MOST_INPUT_SETS)


def device_times(
    functions: Mapping[str, Callable[..., Any]], sets: Sequence[Sequence[Any]], seconds: float = 0.01
) -> dict[str, float]:
    """Microseconds of ``function(*inputs)`` on the current CUDA device, for scripts. Results are not checked."""
    device = torch.device("cuda", torch.cuda.current_device())
    contenders = [[partial(function, *inputs) for inputs in sets] for function in functions.values()]
    torch.cuda.empty_cache()  # the pools of earlier graphs cannot be reclaimed during a capture
    with capturable_stream(device):
        for calls in contenders:
            calls[0]()
        return dict(zip(functions, measure(contenders, device, True, seconds), strict=True))


def measure(contenders: Sequence[Calls], device: torch.device, uses_graph: bool, seconds: float) -> list[float]:
    """Each contender's median microseconds a call, from about `seconds` of timing each, on equally many input sets."""
    if not uses_graph:
        return _take_turns([LoopTimer(calls, device) for calls in contenders], seconds)
    # In a model, another kernel runs before each of ours. Back to back, dependent launch would hide our start-up.
    spacer = partial(torch.zeros(1, device=device).add_, 1)
    spacer()
    idle = [lambda: None] * len(contenders[0])
    pool = torch.cuda.graph_pool_handle()  # the graphs never overlap, so they can share their memory
    spacers_alone, *times = _take_turns([GraphTimer(calls, spacer, pool) for calls in (idle, *contenders)], seconds)
    return [time - spacers_alone for time in times]


def _take_turns(timers: Sequence["GraphTimer | LoopTimer"], seconds: float) -> list[float]:
    trial = [timer.start() for timer in timers]
    round_seconds = sum(read() * timer.calls_per_turn for read, timer in zip(trial, timers, strict=True))
    rounds = min(max(int(seconds * len(timers) / round_seconds), FEWEST_ROUNDS), MOST_ROUNDS)
    # Nothing is read until the end, so the device's queue stays full.
    pending: list[list[Callable[[], float]]] = [[] for _ in timers]
    for first in range(rounds):
        for turn in range(len(timers)):
            index = (first + turn) % len(timers)
            pending[index].append(timers[index].start())
    return [1e6 * statistics.median(read() for read in readings) for readings in pending]


class GraphTimer:
    """Device time: one CUDA graph holds the spacer and a call for each input set."""

    def __init__(self, calls: Calls, spacer: Callable[[], Any], pool: Any) -> None:
        self.calls_per_turn = len(calls)
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool)  # torch.cuda.graph would also collect garbage, which takes longer than a case
        try:
            outputs = []  # alive until the last call, so that they too miss the cache
            for call in calls:
                spacer()
                outputs.append(call())
        finally:
            self._graph.capture_end()
        self._graph.replay()

    def start(self) -> Callable[[], float]:
        """Takes one turn. The function returned gives its seconds a call."""
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        self._graph.replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return begin.elapsed_time(end) / 1e3 / self.calls_per_turn

        return read


class LoopTimer:
    """Call time: a plain Python loop with one synchronisation at its end."""

    def __init__(self, calls: Calls, device: torch.device) -> None:
        self._device = device
        self._loop(calls)
        self._calls = list(calls) * math.ceil(HOST_LOOP_SECONDS / self._loop(calls))
        self.calls_per_turn = len(self._calls)

    def _loop(self, calls: Calls) -> float:
        synchronize(self._device)
        begin = time.perf_counter()
        for call in calls:
            call()
        synchronize(self._device)
        return time.perf_counter() - begin

    def start(self) -> Callable[[], float]:
        seconds = self._loop(self._calls) / self.calls_per_turn
        return lambda: seconds


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def capturable_stream(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream, and warm-up calls must run on the stream that captures."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)  # inputs may still be in the making on another stream
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
