"""Fills Inductor's and Triton's caches on disk from several processes, so that the timed run only loads from them."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from multiprocessing.synchronize import RLock
from typing import Any

import torch

from .case import Case
from .contenders import OURS, bind, make_inputs, needs_compiling, settings, variants_of

Task = tuple[str, Case]


def plan_tasks(cases: Sequence[Case], peers: Sequence[str]) -> list[Task]:
    """Each compilation once, with Triton's short ones last."""
    tasks = dict.fromkeys(
        (name, _representative(name, case)) for case in cases for name in (OURS, *peers) if needs_compiling(name, case)
    )
    return sorted(tasks, key=lambda task: task[0] == "triton")


def _representative(contender: str, case: Case) -> Case:
    case = replace(case, family="", clock="device")
    return replace(case, m=256, n=256, k=256) if contender == "triton" else case  # its kernels serve every size


def compile_all(tasks: Sequence[Task], device: torch.device, jobs: int, loads: bool) -> Iterator[None]:
    """Yields as each task ends. With `loads`, this process loads each result at once, to shorten the timed run."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (context.RLock(),))
    try:
        futures = {pool.submit(_compile, *task, device): task for task in tasks}
        for future in as_completed(futures):
            future.result()
            if loads:
                _compile(*futures[future], device)
            yield
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(device_lock: RLock) -> None:
    # The workers already fill the cores. Most other settings are part of the caches' keys, so must be the timed run's.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    from torch._inductor.runtime.benchmarking import benchmarker

    # Workers that timed their candidates at the same moment would pick poor ones, and flatter us.
    time_on_device = benchmarker.benchmark_gpu

    def time_alone(*arguments: Any, **options: Any) -> Any:
        with device_lock:
            return time_on_device(*arguments, **options)

    vars(benchmarker)["benchmark_gpu"] = time_alone


def _compile(contender: str, case: Case, device: torch.device) -> None:
    if contender != "triton":
        torch.compiler.reset()
    if device.index is not None:
        torch.accelerator.set_device_index(device)
    with settings(case, device):
        for variant in variants_of(contender, case, device):
            with suppress(Exception):  # the timed run meets the same failure, and reports it
                inputs = make_inputs(case, device)
                out = bind(variant, inputs, None)()
                if case.way == "training":
                    out.backward(torch.randn_like(out))
    if device.type == "cuda":
        torch.cuda.empty_cache()
