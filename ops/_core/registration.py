"""Registers an op with PyTorch, with its rules for autograd, autocast, vmap, DTensors, lowering and counting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.export import ExportedProgram
from torch.utils.flop_counter import register_flop_formula

from . import compat
from .compat import Function, is_plain_eager
from .sharding import has_dtensor, run_sharded

LIBRARY = torch.library.Library("fusedops", "FRAGMENT")

_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS", "AutocastPrivateUse1")
_standard_forms: dict[compat.Operator, Function] = {}


def needs_autograd(*arguments: Any) -> bool:
    """Whether a call may have to record a gradient or carry a tangent."""
    if torch.is_grad_enabled():
        for x in arguments:
            if x is not None and getattr(x, "requires_grad", False):
                return True
    return compat.is_forward_ad_on() and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    )


def wanted_gradients(ctx: Any, weight: int) -> Sequence[bool]:
    """`ctx.needs_input_grad`, less what the running pass would drop, as torch.autograd.grad(y, x) does the weights'.

    Asking about a leaf can be slow. So a pass that wants argument number `weight` is taken to want the other leaves.
    """
    wanted = ctx.needs_input_grad
    if is_dynamo_compiling() or compat.wants_every_gradient() or wanted.count(True) == 1:
        return wanted
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    weight_node = nodes[wanted[:weight].count(True)] if wanted[weight] else None
    if weight_node is not None and compat.will_use_gradient(weight_node):
        nodes = [None if node is weight_node or type(node) is compat.LeafNode else node for node in nodes]
    is_used = [node is None or compat.will_use_gradient(node) for node in nodes]
    return wanted if all(is_used) else [is_needed and is_used.pop(0) for is_needed in wanted]


def define_composite(schema: str, function: Function) -> Any:
    """Registers an op that only calls other ops, and so inherits their rules. Returns it with its other overloads."""
    name, overload = _define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
        LIBRARY.impl(name, function, key)
    return overload.overloadpacket


def define(
    schema: str,
    compute: Function,
    fake: Function,
    *,
    spec: Any = None,
    setup_context: Function | None = None,
    backward: Function | None = None,
    jvp: Function | None = None,
    redirect: Function | None = None,
    autocast: Function | None = None,
    vmap: Function | None = None,
    sharding: Function | None = None,
    standard: Function | None = None,
    flops: Function | None = None,
) -> Any:
    """Registers torch.ops.fusedops.<name>, and returns a function that calls it.

    That function spares a plain eager call the dispatcher's trips through Python, by applying the same rules itself.
    A caller that has asked `is_plain_eager` may give the arguments to its attribute `eager`, as one `spec`.

    `spec` is a NamedTuple of the op's arguments. Each of these takes one, or without it the arguments by position:
      compute, fake  check them, and give results of the same strides; `compute` serves every device
      redirect       when a gradient is needed, gives None or an op that also returns what the backward pass needs
      autocast       gives them cast
      sharding       gives a sharding.Rule; without one, every rank runs the whole op
      standard       gives the result in standard ops, for `ops.lower`
      flops          gives FlopCounterMode's count
    `setup_context`, `backward` and `jvp` are those of an autograd.Function, and serve torch.func too; `vmap` is that of
    torch.library.register_vmap.
    """
    name, overload = _define(schema)
    # The dispatcher leaves out trailing defaults; the spec puts them back.
    named: Function = (lambda arguments: spec(*arguments)) if spec else tuple
    named_whole: Function = partial(tuple.__new__, spec or tuple)

    def on_tuple(rule: Any) -> Any:
        return rule if spec or rule is None else lambda arguments: rule(*arguments)

    def by_position(rule: Any) -> Any:
        return (lambda *arguments: rule(spec(*arguments))) if spec and rule else rule

    run, find_keeping, cast = on_tuple(compute), on_tuple(redirect), on_tuple(autocast)

    def below_autograd(arguments: tuple[Any, ...]) -> Any:
        with compat.below_autograd():
            result = overload(*arguments)
        return tuple(result) if isinstance(result, list) else result

    def recording(make_apply: Function, run: Function) -> Function:
        def forward(ctx: Any, *values: Any) -> Any:
            result = run(arguments := named_whole(values))
            if setup_context:
                setup_context(ctx, arguments, result)
            return result

        return make_apply(name.title().replace("_", ""), forward=forward, backward=backward, jvp=jvp)

    record_eager = recording(compat.autograd_apply, run)
    record_dispatched = recording(compat.autograd_apply, below_autograd)
    record_transformed = recording(compat.single_level_apply, below_autograd)

    def autograd_kernel(*values: Any) -> Any:
        arguments = named(values)
        if has_dtensor(arguments):
            return run_sharded(name, call, by_position(sharding), arguments)
        if not needs_autograd(*arguments):
            return below_autograd(arguments)
        if redirect and (keeping := find_keeping(arguments)):
            return keeping(*arguments)[0]
        return (record_transformed if compat.is_func_transforming() else record_dispatched)(*arguments)

    def autocast_kernel(*values: Any) -> Any:
        arguments = cast(named(values)) if autocast else values
        with compat.autocast_off():
            return overload(*arguments)

    def eager(arguments: tuple[Any, ...], is_cast: bool = False) -> Any:
        if not is_cast and compat.is_autocast_on():
            arguments = cast(arguments) if autocast else arguments
            with compat.autocast_off():
                return eager(arguments, is_cast=True)
        if not setup_context or not needs_autograd(*arguments):
            return run(arguments)
        if compat.is_in_backward():  # only there are tensors met that have outlived their transform
            arguments = named(compat.without_dead_wrappers(arguments))
        if redirect and (keeping := find_keeping(arguments)):
            return keeping.record(*arguments)[0]
        return record_eager(*arguments)

    def call(*values: Any) -> Any:
        if is_plain_eager(*values):
            return eager(named(values))
        return run_sharded(name, call, by_position(sharding), values) if has_dtensor(values) else overload(*values)

    LIBRARY.impl(name, by_position(compute), "CompositeExplicitAutograd")
    torch.library.register_fake(overload, by_position(fake), lib=LIBRARY)
    for key in _AUTOCAST_KEYS:
        LIBRARY.impl(name, autocast_kernel, key)
    if setup_context:
        LIBRARY.impl(name, autograd_kernel, "Autograd")
    if vmap:
        torch.library.register_vmap(overload, vmap, lib=LIBRARY)
    if standard:
        _standard_forms[overload] = by_position(standard)
    if count := by_position(flops):
        register_flop_formula(overload.overloadpacket, get_raw=True)(lambda *values, **_: count(*values))
    vars(call).update(eager=eager, record=record_eager)
    return call


def _define(schema: str) -> tuple[str, compat.Operator]:
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    return name, getattr(getattr(torch.ops.fusedops, packet), overload or "default")


def lower(program: ExportedProgram) -> ExportedProgram:
    """The same program in PyTorch's standard ops, for ONNX and other runtimes. They round after each op."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"lower: program must come from torch.export.export, got {type(program).__name__}")
    composites = {op: form for op, form in torch.export.default_decompositions().items() if op.namespace == "fusedops"}
    return program.run_decompositions(composites | _standard_forms)
