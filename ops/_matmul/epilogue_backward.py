"""The epilogue's backward pass: dz and the sums for bias and alpha, in one pass over memory."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .._core.registration import define, is_transformed, needs_autograd
from .._native.backends import SERVING, Kernel
from . import reference as _definition
from .accuracy import assert_within
from .cases import Case
from .spec import ACTIVATIONS, empty_result

Gradients = tuple[Any, Any, Any]  # dz, dbias and dalpha: each a tensor, or None if it was not wanted

DTYPE_CODES = {None: -1, torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}  # as in abi.h
_KERNEL_TYPES = (Tensor, FakeTensor, FunctionalTensor)  # other subclasses know PyTorch's ops better than ours


def is_transposed(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


def epilogue_gradients(
    grad: Any,
    grad_z: Tensor | None,
    saved: Tensor | None,
    alpha: Tensor | None,
    activation: str,
    slope: float,
    transposed: bool,
    dz_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    wants_alpha: bool,
) -> Gradients:
    """A dtype of None says that the gradient is not wanted. grad_z, and no grad, come only in second derivatives."""
    wants_alpha = wants_alpha and activation == "prelu" and grad is not None
    arguments = (grad, saved, alpha, activation, slope, transposed, dz_dtype, bias_dtype, wants_alpha)
    is_differentiated = grad_z is not None or needs_autograd(grad, saved, alpha) or is_transformed()
    if is_differentiated or type(grad) not in _KERNEL_TYPES:
        return _by_definition(*arguments, grad_z)
    if saved is None and dz_dtype in (None, grad.dtype) and (grad.stride(-1) == 1 or is_transposed(grad)):
        dbias = bias_dtype and _operator(grad, None, None, activation, slope, transposed, None, bias_dtype, False)[1]
        return dz_dtype and grad, dbias, None  # with no activation, dz is grad itself
    return _operator(*arguments)


def _by_definition(*arguments: Any) -> Gradients:
    grad, saved, alpha, activation, slope, _, dz_dtype, bias_dtype, wants_alpha, grad_z = arguments
    dz = grad_z
    if grad is not None:
        dz = _definition.through_activation(grad, saved, activation, slope if alpha is None else alpha)
        dz = dz if grad_z is None else dz + grad_z
    dbias = bias_dtype and _definition.widen(dz).sum_to_size(dz.shape[-1]).to(bias_dtype)
    dalpha = _definition.through_slopes(grad, saved).sum_to_size(alpha.shape).to(alpha.dtype) if wants_alpha else None
    return dz_dtype and dz.to(dz_dtype), dbias, dalpha


def _fake(*arguments: Any) -> Gradients:
    grad, _, alpha, _, _, transposed, dz_dtype, bias_dtype, wants_alpha = arguments
    dz = dz_dtype and empty_result(grad, grad.shape, dz_dtype, transposed)
    dbias = bias_dtype and grad.new_empty(grad.shape[-1], dtype=bias_dtype)
    return dz, dbias, alpha.new_empty(alpha.shape) if wants_alpha else None


def _trial(device: torch.device) -> None:
    z, grad = Case(72, 72, 72, torch.bfloat16, b_layout="row").build()[:2]
    alpha = grad[0] * 8
    options = ("prelu", 0.0, False, torch.bfloat16, torch.float32, True)
    found = _compute(grad.to(device), z.to(device), alpha.to(device), *options)
    expected = _by_definition(grad.double(), z.double(), alpha.double(), *options[:3], *[torch.float64] * 2, True, None)
    for result, exact in zip(found, expected, strict=True):
        assert_within(result, exact, 1e-4)


KERNEL = Kernel("epilogue_backward", backends=("cuda", "rocm"), trial=_trial)


def _compute(*arguments: Any) -> Gradients:
    grad, saved, alpha, activation, slope, transposed, dz_dtype, bias_dtype, wants_alpha = arguments
    # Ascend has no kernel for this pass, and PyTorch's elementwise ops are its ordinary route.
    if grad.is_cuda or ("cpu" in SERVING and grad.is_cpu):
        options = (slope, transposed, DTYPE_CODES[dz_dtype], DTYPE_CODES[bias_dtype], wants_alpha)
        results = KERNEL.run("the backward pass", grad, grad, saved, alpha, ACTIVATIONS[activation], *options)
        if results is not None:
            return results
    dz, dbias, dalpha = _by_definition(*arguments, None)
    if dz is not None and (dz is grad or transposed or not dz.is_contiguous()):
        dz = empty_result(dz, dz.shape, None, transposed).copy_(dz)
    # A sum over nothing is a view of its input, which an op must not return.
    return dz, None if dbias is None else dbias.clone(), dalpha


_operator = define(
    "epilogue_backward(Tensor grad, Tensor? saved, Tensor? alpha, str activation, float slope, bool transposed, "
    "ScalarType? dz_dtype, ScalarType? bias_dtype, bool wants_alpha) -> (Tensor?, Tensor?, Tensor?)",
    _compute,
    _fake,
)
