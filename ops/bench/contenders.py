"""Who runs a case, and under which of PyTorch's settings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import real_data
from .case import Case
from .operation import Inputs, Variant
from .operations import OPERATIONS

OURS = "ours"
YARDSTICK = "bare"  # the product alone: it computes something else, so it is neither checked nor a rival
PEERS = ("eager", "compiled", "triton", "torch-int4", "layers", YARDSTICK)


def variants_of(contender: str, case: Case, device: torch.device) -> Sequence[Variant]:
    operation = OPERATIONS[case.op]
    if contender == "compiled":
        return [_compiled(operation.eager(case), "max-autotune-no-cudagraphs")]
    with device:
        others = operation.others[contender](case) if contender in operation.others else []
    if contender not in (OURS, "eager"):
        return others
    variant = operation.ours(case) if contender == OURS else operation.eager(case)
    return [_compiled(variant, "default")] if case.way == "compile" else [variant, *others]


def needs_compiling(contender: str, case: Case) -> bool:
    return contender in ("compiled", "triton") or (case.way == "compile" and contender in (OURS, "eager"))


def _compiled(variant: Variant, mode: str) -> Variant:
    from torch._inductor import list_mode_options

    options = {**list_mode_options(mode), "max_autotune_report_choices_stats": False}
    return replace(variant, function=torch.compile(variant.function, options=options, fullgraph=True, dynamic=False))


def make_inputs(case: Case, device: torch.device) -> Inputs:
    with device:
        inputs = OPERATIONS[case.op].inputs(case)
        if case.data in real_data.KINDS:
            real_data.fill(case.data, *inputs[:2])
    if case.way == "training":
        for tensor in inputs:
            tensor.requires_grad_(tensor.is_floating_point() and tensor.numel() > 0)
    return inputs


def bind(variant: Variant, inputs: Inputs, upstream: Tensor | None) -> Callable[[], Any]:
    """The call to time. With an upstream gradient it runs forward and backward, and returns the gradients too."""
    forward = partial(variant.function, *variant.prepare(*inputs))
    if upstream is None:
        return forward
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def step() -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, leaves, upstream)

    return step


@contextmanager
def settings(case: Case, device: torch.device) -> Iterator[None]:
    """Sets TF32 and autocast as the case asks, whatever the process had chosen."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = case.dtype == "tf32"
    autocasts = case.way == "autocast"
    try:
        with torch.autocast(device.type, case.compute_dtype if autocasts else None, autocasts, cache_enabled=False):
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
