"""The derivatives of every product: one pass back through the epilogue, then products on our own kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import ACTIVATIONS, through_activation, through_gate, through_slopes
from .._core.checks import DTYPE_CODES
from .._core.compat import Function
from .._core.registration import needs_autograd, wanted_gradients
from .._core.tensors import is_transposed, wide_dtype
from .._native.backends import Kernel
from . import groups
from .epilogue_backward import KERNEL as EPILOGUE_KERNEL
from .epilogue_backward import epilogue_gradients, gate_gradients
from .native import DENSE
from .spec import Problem

NO_GRADIENTS: Any = Problem._make([None] * len(Problem._fields))
_OPTIONS = slice(Problem._fields.index("activation"), Problem._fields.index("b_up"))
WHOLE_PASS = Kernel("matmul_backward", backends=EPILOGUE_KERNEL.backends, trial=EPILOGUE_KERNEL.trial, optional=True)


class Forward(NamedTuple):
    """What the derivatives know of a call."""

    problem: Any  # with None for the tensors that they do not need
    kept: list[Tensor]  # z, the result or nothing, by the activation; then a gated product's a @ b_up
    dtype: torch.dtype
    a_shape: torch.Size
    a_is_transposed: bool
    b_shape: torch.Size
    b_is_transposed: bool
    bias_dtype: torch.dtype | None
    c_dtype: torch.dtype | None

    @staticmethod
    def describe(a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None) -> tuple[Any, ...]:
        """The fields from `dtype` on, which outlive the tensors."""
        bias_dtype, c_dtype = None if bias is None else bias.dtype, None if c is None else c.dtype
        return a.dtype, a.shape, is_transposed(a), b.shape, is_transposed(b), bias_dtype, c_dtype

    @classmethod
    def of(cls, ctx: Any) -> "Forward":
        a, b, alpha, z, *extension = ctx.saved_tensors
        options, description = ctx.call
        problem = Problem(a, b, None, alpha, None, *options, *extension[1:])
        return cls(problem, [x for x in (z, *extension[:1]) if x is not None], *description)


def setup_context(ctx: Any, problem: Problem, result: Any) -> None:
    """An operand is saved only for the other's gradient."""
    a, b, bias, alpha, c = problem[:5]
    results = result if type(result) is tuple else (result,)
    saved = [results[1] if problem.needs_preactivation() else None if problem.activation == "none" else results[0]]
    if problem.b_up is not None or problem.offsets is not None:
        saved += [None if problem.b_up is None else results[2], problem.b_up, problem.offsets, problem.row_index]
    needs_a = b.requires_grad or (problem.b_up is not None and problem.b_up.requires_grad)
    ctx.save_for_backward(a if needs_a else None, b if a.requires_grad else None, alpha, *saved)
    ctx.set_materialize_grads(False)
    ctx.call = problem[_OPTIONS], Forward.describe(a, b, bias, c)
    if compat.is_forward_ad_on():
        ctx.save_for_forward(a, b, alpha, *saved)


class Derivatives:
    """The rules for autograd. They call the registered ops, so that they can be differentiated and traced in turn.

    `wanted` is a Problem that has, for each tensor, whether its gradient is wanted. Autograd itself sums a term's
    gradient over the axes that the term lacks, and casts it.
    """

    def __init__(self, product: Function, outer: Function) -> None:
        self._product, self._outer = product, outer

    def backward(self, ctx: Any, grad: Any, grad_z: Any = None, grad_up: Any = None) -> Problem:
        """grad_z and grad_up, and no grad, come only in second derivatives."""
        if grad is None and grad_z is None and grad_up is None:
            return NO_GRADIENTS
        wanted = Problem._make(wanted_gradients(ctx, weight=1))
        return self.gradients(Forward.of(ctx), wanted, grad, grad_z, grad_up)

    def gradients(self, forward: Forward, wanted: Any, grad: Any, grad_z: Any = None, grad_up: Any = None) -> Problem:
        problem, kept, dtype = forward.problem, forward.kept, forward.dtype
        is_grouped = problem.offsets is not None
        if grad_z is None and len(kept) < 2 and not is_grouped and (in_one := _in_one_call(forward, wanted, grad)):
            return in_one
        dup = dbias = dalpha = dc = None
        if len(kept) == 2:
            dz, dup = gate_gradients(grad, grad_z, grad_up, kept[0], kept[1], problem.activation)
            dz, dup = (dz, dup) if dz.dtype == dtype else (dz.to(dtype), dup.to(dtype))
        else:
            needs_dz = wanted.a or wanted.b or is_grouped
            dz_dtype = (problem.out_dtype or dtype) if wanted.c else dtype if needs_dz else None
            bias_dtype = forward.bias_dtype if wanted.bias and not is_grouped else None
            epilogue = (problem.alpha, problem.activation, problem.slope, problem.transposed_out)
            wishes = (dz_dtype, bias_dtype, bool(wanted.alpha))
            dz, dbias, dalpha = epilogue_gradients(grad, grad_z, kept[0] if kept else None, *epilogue, *wishes)
        if wanted.c:
            dc, dz = dz.to(forward.c_dtype), dz.to(dtype)
            dc = dc if problem.beta == 1 else dc * problem.beta if problem.beta else torch.zeros_like(dc)
        through_product = self._through_groups if is_grouped else self._through_dense
        found = {"bias": dbias, "alpha": dalpha, "c": dc} | through_product(forward, wanted, dz, dup)
        return NO_GRADIENTS._replace(**found)

    def _through_dense(self, forward: Forward, wanted: Any, dz: Any, dup: Any) -> dict[str, Tensor]:
        problem, a, found = forward.problem, forward.problem.a, {}
        if len(forward.a_shape) == 1:  # a vector is one row
            a, dz, dup = (None if x is None else x.unsqueeze(-2) for x in (a, dz, dup))
        options = {"scale": problem.scale, "tf32_switch": problem.tf32_switch, "caller": problem.caller}

        def summed(left: Tensor, right: Tensor, shape: torch.Size, transposed: bool, c: Any = None) -> Tensor:
            return self._sum_to_shape(Problem(left, right, c=c, transposed_out=transposed, **options), shape)

        if wanted.a:
            found["a"] = summed(dz, problem.b.mT, forward.a_shape, forward.a_is_transposed)
            if dup is not None:
                found["a"] = summed(dup, problem.b_up.mT, forward.a_shape, forward.a_is_transposed, found["a"])
        if wanted.b:
            found["b"] = summed(a.mT, dz, forward.b_shape, forward.b_is_transposed)
        if wanted.b_up:
            found["b_up"] = summed(a.mT, dup, forward.b_shape, forward.b_is_transposed)
        return found

    def _sum_to_shape(self, problem: Problem, shape: torch.Size) -> Tensor:
        """a @ b + c, summed over the batch axes that `shape` lacks, in no more memory than the operands take."""
        a, b, rank = problem.a, problem.b, max(problem.a.dim(), problem.b.dim())
        if rank == len(shape) == 2:
            return self._multiply(problem)
        batch = a.shape[:-2] if b.dim() == 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        lacking = [axis for axis in range(-rank, -2) if -axis > len(shape) or shape[axis] == 1]
        summed = [axis for axis in lacking if batch[axis + 2] != 1]
        if summed and not _joins_cheaply(a.mT, b):
            parts = self._multiply(problem._replace(c=None).linear_part())
            total = parts.mT.sum(summed, keepdim=True).mT if problem.transposed_out else parts.sum(summed, keepdim=True)
            return (total if problem.c is None else total + problem.c).to(a.dtype).reshape(shape)
        if summed:
            problem = problem._replace(a=_joined(a.mT, summed, len(shape)).mT, b=_joined(b, summed, len(shape)))
        out = self._multiply(problem)
        return out if out.dim() == len(shape) else out.reshape(shape)

    def _through_groups(self, forward: Forward, wanted: Any, dz: Tensor, dup: Any) -> dict[str, Tensor]:
        problem = forward.problem
        offsets, row_index, wide, found = problem.offsets, problem.row_index, wide_dtype(dz.dtype), {}
        if wanted.a:
            out_dtype = None if dup is None and row_index is None else wide
            part = Problem(dz, problem.b.mT, out_dtype=out_dtype, caller=problem.caller, offsets=offsets)
            da = self._multiply(part)
            da = da if dup is None else da + self._multiply(part._replace(a=dup, b=problem.b_up.mT))
            da = da if row_index is None else groups.scatter_add(da, row_index, forward.a_shape[0])
            found["a"] = da.to(dz.dtype)
        rows = groups.gather(problem.a, row_index) if wanted.b or wanted.b_up else None
        for name, grad in (("b", dz), ("b_up", dup)):
            if getattr(wanted, name) and forward.b_is_transposed:
                found[name] = self._outer(grad, rows, offsets, None).mT
            elif getattr(wanted, name):
                found[name] = self._outer(rows, grad, offsets, None)
        if wanted.bias:
            found["bias"] = self._outer(dz.new_ones(dz.shape[0], 1), dz, offsets, wide).squeeze(1)
        return found

    @staticmethod
    def outer_setup_context(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
        ctx.save_for_backward(*arguments[:3])
        ctx.save_for_forward(*arguments[:3])
        ctx.out_dtype = arguments[3]

    def outer_jvp(self, ctx: Any, dleft: Tensor, dright: Tensor, *_: Any) -> Tensor:
        left, right, offsets = ctx.saved_tensors
        return self._outer(dleft, right, offsets, ctx.out_dtype) + self._outer(left, dright, offsets, ctx.out_dtype)

    def outer_backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, offsets = ctx.saved_tensors
        problem = Problem(left, grad.to(left.dtype), offsets=offsets)
        return self._multiply(problem._replace(a=right, b=problem.b.mT)), self._multiply(problem), None, None

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        change, (problem, kept) = Problem(*tangents), Forward.of(ctx)[:2]
        dz = self._tangent(problem.linear_part(), change)
        if problem.b_up is not None:
            dup = self._tangent(problem.up_part(), Problem(change.a, change.b_up))  # type: ignore[arg-type]
            results = [torch.add(*through_gate(dz, dup, kept[0], kept[1], problem.activation)), dz, dup]
        else:
            slopes = problem.slope if problem.alpha is None else problem.alpha
            results = [through_activation(dz, kept[0] if kept else None, problem.activation, slopes), dz]
            if change.alpha is not None and problem.activation == "prelu":
                results[0] = results[0] + through_slopes(change.alpha, kept[0])
        results = [x.to(problem.out_dtype or problem.a.dtype) for x in results]
        return tuple(results) if problem.needs_preactivation() else results[0]

    def _tangent(self, linear: Problem, change: Problem) -> Tensor:
        # A product with K = 0 gives the terms the result's shape, and its groups.
        a, b = linear.a.narrow(-1, 0, 0), linear.b.narrow(-2, 0, 0)
        total = self._multiply(linear._replace(a=a, b=b, bias=change.bias, c=change.c))
        if change.a is not None:
            total = total + self._multiply(linear._replace(a=change.a))
        return total if change.b is None else total + self._multiply(linear._replace(b=change.b))

    def _multiply(self, problem: Problem) -> Tensor:
        if not compat.is_autocast_on():
            return self._product(problem)
        with compat.autocast_off():  # a derivative has the precision that the forward pass had
            return self._product(problem)


def _in_one_call(forward: Forward, wanted: Any, grad: Tensor) -> Problem | None:
    """The usual layer's backward pass is one call of the binding, which spares the host most of its work."""
    problem, saved = forward.problem, forward.kept[0] if forward.kept else None
    is_usual = (wanted.a or wanted.b) and len(forward.b_shape) == 2 and not wanted.c and not problem.transposed_out
    if not is_usual or grad.is_cuda is not DENSE.shortcut_is_cuda:
        return None
    tensors = (grad, problem.a if wanted.b else None, problem.b if wanted.a else None, problem.alpha, saved)
    if not compat.is_plain_eager(*tensors) or needs_autograd(*tensors):
        return None
    epilogue = (ACTIVATIONS[problem.activation], problem.slope, problem.scale)
    sums = (DTYPE_CODES[forward.bias_dtype if wanted.bias else None], bool(wanted.alpha))
    flags = (forward.a_is_transposed, forward.b_is_transposed, compat.allows_tf32(problem.tf32_switch))
    found = WHOLE_PASS.run(problem.caller, grad, *tensors, *epilogue, *sums, *flags)
    is_done = found and (found[0] is not None or found[1] is not None)
    return Problem._make(found + NO_GRADIENTS[len(found) :]) if is_done else None


def _joined(x: Tensor, summed: list[int], kept: int) -> Tensor:
    """x with the `summed` batch axes joined to its rows, so that a product sums over them too. `kept` axes remain."""
    x = x.reshape((1,) * (-min(summed) - x.dim()) + x.shape)
    others = [axis for axis in range(-x.dim(), -2) if axis not in summed]
    batch = [1 if axis in summed else x.shape[axis] for axis in range(-min(kept, x.dim()), -2)]
    rows = math.prod(x.shape[axis] for axis in (*summed, -2))
    return x.permute(*others, *summed, -2, -1).reshape(*batch, rows, x.shape[-1])


def _joins_cheaply(x: Tensor, y: Tensor) -> bool:
    """Whether joining batches of x and y by rows is free, or at least cheaper than a product for each batch."""
    rows, k, n = x.shape[-2], x.shape[-1], y.shape[-1]
    return not (is_transposed(x) or is_transposed(y)) or rows * (k + n) < k * n
