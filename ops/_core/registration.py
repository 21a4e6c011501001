"""Registers an op with PyTorch, and gives plain eager calls a way round the cost of Python dispatch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function, unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

LIBRARY = torch.library.Library("fusedops", "FRAGMENT")

_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS", "AutocastPrivateUse1")
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype])
_OLD_VMAP: Any = _C._parse_dispatch_key("VmapMode")

Function = Callable[..., Any]


def needs_autograd(*arguments: Any) -> bool:
    """Whether a call may have to record a gradient or carry a tangent."""
    return (_C.is_grad_enabled() and _C._any_requires_grad(*arguments)) or (
        forward_ad._current_level >= 0
        and any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments)
    )


def is_plain_eager(*arguments: Any) -> bool:
    """Whether no compiler, tracer, transform, mode or tensor subclass wants to see a call."""
    return (
        not is_dynamo_compiling()
        and _PLAIN_TYPES.issuperset(map(type, arguments))
        and not _C._len_torch_dispatch_stack()
        and not _C._is_torch_function_mode_enabled()
        and not _C._is_tracing()
        and not is_transformed()
    )


def is_transformed() -> bool:
    """Whether torch.func is at work, or the older vmap behind torch.autograd's `vectorize` and `is_grads_batched`."""
    return _C._are_functorch_transforms_active() or (
        not is_dynamo_compiling() and _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
    )


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give the tensor for a matrix product; None if it would leave it alone."""
    kind = tensor.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if enabled and eligible else None


def define_composite(schema: str, function: Function) -> torch._ops.OpOverload:
    """Registers an op that only calls other ops, and so inherits their rules."""
    name, overload = _define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(name, function, key)
    return overload


def define(
    schema: str,
    compute: Function,
    fake: Function,
    *,
    setup_context: Function | None = None,
    backward: Function | None = None,
    jvp: Function | None = None,
    vmap: Function | None = None,
    autocast: Function | None = None,
    redirect: Function | None = None,
) -> Any:
    """Registers torch.ops.fusedops.<name>, and returns a quicker function that does the same.

    The schema has no defaults and no keyword-only arguments. `compute` (every device) and `fake` check the arguments,
    and give results of the same strides. `setup_context`, `backward` and `jvp` are those of an autograd.Function, and
    serve torch.func too; `vmap` is that of torch.library.register_vmap. `autocast` maps the arguments to a tuple of
    cast ones. `redirect` is tried first when a gradient is needed, and returns the result or None.

    The returned function's `record` is for callers that have made sure of a plain eager call that needs a gradient.
    """
    name, overload = _define(schema)
    LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    if vmap:
        torch.library.register_vmap(overload, vmap, lib=LIBRARY)

    def below_autograd(*arguments: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return overload(*arguments)

    def below_transform(*arguments: Any) -> Any:
        # Function.forward turns both modes off, but the transforms outside this one still have to see the call.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return below_autograd(*arguments)

    def recording(run: Function) -> Function:
        if setup_context is None:
            return run
        apply = _autograd_function(name, run, setup_context, backward, jvp)

        def record(*arguments: Any) -> Any:
            result = redirect(*arguments) if redirect else None
            return apply(*arguments) if result is None else result

        return record

    record_eager, record_dispatched, record_transformed = map(recording, (compute, below_autograd, below_transform))

    def sharded(arguments: tuple[Any, ...]) -> Any:
        from .._matmul.sharding import run_sharded  # torch.distributed.tensor is slow to import

        return run_sharded(name, call, arguments)

    def autograd_kernel(*arguments: Any) -> Any:
        if _has_dtensor(arguments):
            return sharded(arguments)
        if not needs_autograd(*arguments):
            return below_autograd(*arguments)
        if not _C._are_functorch_transforms_active():
            return record_dispatched(*arguments)
        with enable_single_level_autograd_function():
            return record_transformed(*arguments)

    def without_autocast(run: Function, arguments: tuple[Any, ...]) -> Any:
        arguments = autocast(*arguments) if autocast else arguments
        with _C._DisableAutocast():
            return run(*arguments)

    if setup_context:
        LIBRARY.impl(name, autograd_kernel, "Autograd")
    for key in _AUTOCAST_KEYS:
        LIBRARY.impl(name, lambda *arguments: without_autocast(overload, arguments), key)

    def eager(*arguments: Any) -> Any:
        return record_eager(*unwrap_dead_wrappers(arguments)) if needs_autograd(*arguments) else compute(*arguments)

    def call(*arguments: Any) -> Any:
        if not is_plain_eager(*arguments):
            return sharded(arguments) if _has_dtensor(arguments) else overload(*arguments)
        return without_autocast(eager, arguments) if _C._is_any_autocast_enabled() else eager(*arguments)

    call.record = record_eager  # type: ignore[attr-defined]
    return call


def _has_dtensor(arguments: tuple[Any, ...]) -> bool:
    return any(type(argument).__name__ == "DTensor" for argument in arguments)


def _define(schema: str) -> tuple[str, torch._ops.OpOverload]:
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    return name, getattr(getattr(torch.ops.fusedops, packet), overload or "default")


def _autograd_function(
    name: str, run: Function, setup_context: Function, backward: Function | None, jvp: Function | None
) -> Function:
    def forward(ctx: Any, *arguments: Any) -> Any:
        result = run(*arguments)
        setup_context(ctx, arguments, result)
        return result

    rules = {"forward": forward, "backward": backward, "jvp": jvp}
    methods = {key: staticmethod(rule) for key, rule in rules.items() if rule}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply would route torch.func calls through the transforms a second time.
    return super(torch.autograd.Function, function).apply
