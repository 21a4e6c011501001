"""Every private name of PyTorch's that the package uses. tests/api/test_compat.py pins what each one does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import compute_elementwise_output_strides
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

Function = Callable[..., Any]
Operator = torch._ops.OpOverload
LeafNode = _C._functions.AccumulateGrad  # type: ignore[attr-defined]

TRACING_TENSORS = (FakeTensor, FunctionalTensor)  # what stands for a plain tensor in the compiler

is_autocast_on = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowAutograd
is_func_transforming = _C._are_functorch_transforms_active
wants_every_gradient = torch.autograd._is_checkpoint_valid  # whether the running backward pass was given no `inputs`
cuda_device_index = torch.cuda._get_device_index
elementwise_strides = compute_elementwise_output_strides
broadcasting_prelu = torch.ops.aten._prelu_kernel  # F.prelu runs the slopes along axis 1
unsafe_view = torch.ops.aten._unsafe_view  # a view that autograd takes for a new tensor

_PLAIN_OPERANDS = frozenset([Tensor, nn.Parameter, type(None)])
_PLAIN_TYPES = _PLAIN_OPERANDS | {bool, int, float, str, torch.dtype}
_OLD_VMAP: Any = _C._parse_dispatch_key("VmapMode")
_is_grad_enabled, _has_function_mode = _C.is_grad_enabled, _C._is_torch_function_mode_enabled
_fp32_precision = _C._get_fp32_precision_getter
_unwrap_if_dead = _C._functorch.unwrap_if_dead


def allows_tf32(switch: str) -> bool:
    """Whether "matmul" or "conv" may use TF32 now. The old spellings of each switch set what is read here too."""
    return switch != "off" and _fp32_precision("cuda", switch) == "tf32"


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether torch.func is at work, or the older vmap behind torch.autograd's `vectorize` and `is_grads_batched`."""
    return is_func_transforming() or (
        not is_dynamo_compiling() and _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
    )


def is_plain_eager(*arguments: Any) -> bool:
    """Whether no compiler, tracer, transform, mode or tensor subclass wants to see a call."""
    return (
        not is_dynamo_compiling()
        and _PLAIN_TYPES.issuperset(map(type, arguments))
        and not _C._len_torch_dispatch_stack()
        and not _has_function_mode()
        and not _C._is_tracing()
        and not is_func_transforming()
        and not _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
    )


def is_plain_input(is_cuda: bool | None, x: Any) -> bool:
    """Whether it is a plain tensor on that side, for which there is no autograd or compiler to ask."""
    return (
        not is_dynamo_compiling()
        and type(x) is Tensor
        and x.is_cuda is is_cuda
        and not (x.requires_grad and _is_grad_enabled())
        and forward_ad._current_level < 0
        and not _has_function_mode()
    )


def needs_no_dispatch(is_cuda: bool | None, x: Any, y: Any = None, bias: Any = None, alpha: Any = None) -> bool:
    """The same for a product's operands, and there is no autocast to ask either."""
    if is_dynamo_compiling() or type(x) is not Tensor or x.is_cuda is not is_cuda or forward_ad._current_level >= 0:
        return False
    is_recording = _is_grad_enabled()
    return (
        (y is None or (type(y) in _PLAIN_OPERANDS and not (is_recording and y.requires_grad)))
        and (bias is None or (type(bias) in _PLAIN_OPERANDS and not (is_recording and bias.requires_grad)))
        and (alpha is None or (type(alpha) in _PLAIN_OPERANDS and not (is_recording and alpha.requires_grad)))
        and not (is_recording and x.requires_grad)
        and not is_autocast_on()
        and not _has_function_mode()
    )


def are_plain_operands(x: Any, y: Any, bias: Any, alpha: Any) -> bool:
    """The same, but for backward-mode autograd and autocast; and no mode, transform or tracer is at work."""
    return (
        is_plain_eager()
        and type(x) in (Tensor, nn.Parameter)
        and _PLAIN_OPERANDS.issuperset((type(y), type(bias), type(alpha)))
        and forward_ad._current_level < 0
    )


def native_function(operator: Operator) -> Function:
    """The cheapest call of the operator. It goes to the dispatcher with no look for `__torch_function__`."""
    return partial(_C._dispatch_call_boxed, operator._handle)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def autograd_apply(name: str, **rules: Function | None) -> Function:
    """`apply` of an autograd.Function with these methods, for calls outside torch.func."""
    methods = {key: staticmethod(rule) for key, rule in rules.items() if rule}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return super(torch.autograd.Function, function).apply  # Function's own costs microseconds


def single_level_apply(name: str, forward: Function, **rules: Function | None) -> Function:
    """The same for an op's autograd kernel, which torch.func calls once for each of its levels."""

    def forward_for_outer_levels(*arguments: Any) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # `apply` has turned both off
            return forward(*arguments)

    methods = {key: staticmethod(rule) for key, rule in {"forward": forward_for_outer_levels, **rules}.items() if rule}
    function: Any = type(name, (_SingleLevelFunction,), methods)

    def apply(*arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return function.apply(*arguments)

    return apply


def without_dead_wrappers(arguments: tuple[Any, ...]) -> list[Any]:
    """Tensors that outlive their torch.func level, as those saved for `vjp` do, must be unwrapped for `apply`."""
    return [_unwrap_if_dead(x) if type(x) is Tensor else x for x in arguments]


def is_in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


def will_use_gradient(node: Any) -> bool:
    """Whether the running backward pass uses what is sent to the node. `ctx.needs_input_grad` does not look."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that torch.autograd.grad was asked about
        return True


def autocast_cached(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 leaf in autocast's dtype, from the cache that PyTorch's own ops share until the region ends.

    Only its ops reach that cache. An accelerator's einsum hands the cast back; on the CPU, it is caught being saved.
    """
    if weight.is_cpu:
        saved: list[Tensor] = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            torch.linalg.vecdot(weight, weight.new_empty(0, *weight.shape, dtype=dtype, requires_grad=True))
        cast = next((x for x in saved if x.dim() == weight.dim()), weight)
    else:
        cast = torch._C._VariableFunctions.einsum("...", [weight])._base  # type: ignore[attr-defined]
    # The cache does not notice a weight that changes inside the region.
    is_usable = cast is not None and cast.dtype == dtype and cast.requires_grad >= torch.is_grad_enabled()
    is_fresh = is_usable and vars(cast).setdefault("source_version", weight._version) == weight._version
    return cast if is_fresh else weight.to(dtype)


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward, so that the call cannot be left out."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def parameter(module: nn.Module, name: str) -> Any:
    """getattr, without the microsecond that Module.__getattr__ takes."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def stored(module: nn.Module, name: str) -> Any:
    """The same, but None for a parametrised tensor, which is computed afresh, perhaps with effects, when it is read."""
    parameters = module._parameters
    return parameters[name] if name in parameters else module.__dict__.get(name)


def submodules(module: nn.Module) -> dict[str, Any]:
    """Unlike named_children, this keeps a module that is held twice."""
    return module._modules


def convolve_without_bias(layer: Any, x: Tensor) -> Tensor:
    """What the forward of an nn.Conv1d, Conv2d or Conv3d would give if it had no bias."""
    return layer._conv_forward(x, parameter(layer, "weight"), None)


def hidden_from_dynamo(function: Any) -> Any:
    """Dynamo will trace neither the function nor its callees. torch.compiler.disable would slow each call."""
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
