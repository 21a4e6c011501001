"""What describes a product, dense, gated or grouped, and the one place where it is checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.activations import NEEDS_PREACTIVATION
from .._core.checks import FLOAT_DTYPES, check_activation, check_operand, check_out_dtype, check_tensor, product_shape
from .._core.tensors import wide_dtype


class Problem(NamedTuple):
    """activation(z) * (a @ b_up), with z = scale * (a @ b) + bias + beta * c.

    The fields are the arguments of fusedops::fused_matmul, which exported programs name: add new ones at the end.
    """

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    alpha: Tensor | None = None  # PReLU's slopes
    c: Tensor | None = None
    activation: str = "none"
    slope: float = 0.0  # PReLU's slope where alpha is None
    scale: float = 1.0
    beta: float = 1.0  # 0 ignores c, whatever it holds
    out_dtype: torch.dtype | None = None
    transposed_out: bool = False  # the result's last two axes are stored the other way round
    tf32_switch: str = "matmul"  # whose TF32 setting applies: "matmul", "conv", or "off" for nobody's
    caller: str = "matmul"  # the name in error messages
    b_up: Tensor | None = None  # gates the product
    offsets: Tensor | None = None  # groups it: where the rows of a that meet each matrix of b end
    row_index: Tensor | None = None  # a[row_index] takes the place of a grouped product's a

    def map(self, function: Callable[[Tensor], Any]) -> "Problem":
        """With `function` applied to each tensor."""
        values: list[Any] = [function(x) if isinstance(x, Tensor) else x for x in self]
        return Problem(*values)

    def linear_part(self) -> "Problem":
        """The problem whose result is z, before any rounding."""
        return self._replace(alpha=None, activation="none", b_up=None, out_dtype=wide_dtype(self.a.dtype))

    def up_part(self) -> "Problem":
        """The same for a @ b_up."""
        return self.linear_part()._replace(b=self.b_up, bias=None)  # type: ignore[arg-type]

    def needs_preactivation(self) -> bool:
        return self.activation in NEEDS_PREACTIVATION or self.b_up is not None


SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, Tensor? alpha, Tensor? c, str activation, float slope, float scale, "
    "float beta, ScalarType? out_dtype, bool transposed_out, str tf32_switch, str caller, Tensor? b_up=None, "
    "Tensor? offsets=None, Tensor? row_index=None)"
)

_OPTIONAL = ("bias", "alpha", "c", "b_up", "offsets", "row_index")
_INDEX_DTYPES = {"offsets": (torch.int32,), "row_index": (torch.int64, torch.int32)}


class PackedWeight(nn.Module):
    """What may stand for b and b_up in place of tensors. It does its own products."""

    bypass: Callable[..., Tensor | None]  # takes the other arguments of `bypass.bypass`
    multiply: Callable[[Problem], Tensor]


def name_of_b(problem: Problem) -> str:
    return "b_gate" if problem.caller == "matmul_gated_silu" else "b"


def _given(problem: Problem) -> list[tuple[str, Any]]:
    """The optional tensors that are there, by name."""
    return [(name, value) for name in _OPTIONAL if (value := getattr(problem, name)) is not None]


def check_types(problem: Problem) -> None:
    """What must hold before the dispatcher sees a problem. Packed weights pass."""
    op = problem.caller
    check_tensor(op, "a", problem.a)
    if not isinstance(problem.b, PackedWeight):
        check_tensor(op, name_of_b(problem), problem.b)
    for name, value in _given(problem):
        if name != "b_up" or not isinstance(value, PackedWeight):
            check_tensor(op, name, value, optional=True)
    if problem.out_dtype is not None and not isinstance(problem.out_dtype, torch.dtype):
        raise TypeError(f"{op}: out_dtype must be a torch.dtype or None, got {problem.out_dtype!r}")


def check(problem: Problem) -> tuple[int, ...]:
    """Returns the result's shape, or raises an error that names the bad argument."""
    check_types(problem)
    op, dtype, device = problem.caller, problem.a.dtype, problem.a.device
    check_operand(op, "a", problem.a, FLOAT_DTYPES, device)
    check_operand(op, name_of_b(problem), problem.b, (dtype,), device)
    for name, tensor in _given(problem):
        allowed = (dtype,) if name == "b_up" else _INDEX_DTYPES.get(name, (dtype, torch.float32))
        check_operand(op, name, tensor, allowed, device)
    check_out_dtype(op, dtype, problem.out_dtype)
    _check_options(problem)
    shape = _dense_shape(problem) if problem.offsets is None else _grouped_shape(problem, problem.offsets)
    if problem.b_up is not None:
        check_same_shape(problem)
    return shape


def check_same_shape(problem: Any) -> None:
    if problem.b_up.shape != problem.b.shape:
        expected = f"the shape of {name_of_b(problem)}, {list(problem.b.shape)}"
        raise ValueError(f"{problem.caller}: b_up must have {expected}, got {list(problem.b_up.shape)}")


def _check_options(problem: Problem) -> None:
    op, activation = problem.caller, problem.activation
    check_activation(op, activation)
    is_gated, is_grouped = problem.b_up is not None, problem.offsets is not None
    has_dense_options = activation == "prelu" or problem.c is not None or problem.scale != 1 or problem.transposed_out
    if (is_gated or is_grouped) and has_dense_options:
        raise ValueError(f"{op}: a gated or grouped product takes no PReLU, c, scale or transposed_out")
    if is_gated and not is_grouped and (activation != "silu" or problem.bias is not None):
        raise ValueError(f"{op}: a gated product that is not grouped takes SiLU and no bias")
    if problem.row_index is not None and not is_grouped:
        raise ValueError(f"{op}: row_index needs offsets")


def _refuse(problem: Problem, name: str, expected: str) -> ValueError:
    return ValueError(f"{problem.caller}: {name} must {expected}, got {list(getattr(problem, name).shape)}")


def _dense_shape(problem: Problem) -> tuple[int, ...]:
    shape = product_shape(problem.caller, problem.a, problem.b, name_of_b(problem))
    bias, alpha, c, n = problem.bias, problem.alpha, problem.c, shape[-1]
    if bias is not None and bias.shape != (n,):
        raise _refuse(problem, "bias", f"have shape [{n}], one value for each column of b")
    if alpha is not None and not (alpha.dim() <= 1 and _stretches(alpha.numel(), n)):
        raise _refuse(problem, "alpha", f"have shape [], [1] or [{n}] (along the last axis)")
    if c is not None and not (c.dim() <= len(shape) and all(map(_stretches, c.shape[::-1], shape[::-1]))):
        raise _refuse(problem, "c", f"broadcast to the result's shape {list(shape)}")
    return shape


def _stretches(size: int, target: int) -> bool:
    return size == target or size == 1


def _grouped_shape(problem: Problem, offsets: Tensor) -> tuple[int, int]:
    a, b, bias, row_index = problem.a, problem.b, problem.bias, problem.row_index
    if a.dim() != 2:
        raise _refuse(problem, "a", "have shape [T, K]")
    if b.dim() != 3 or b.shape[0] < 1 or b.shape[1] != a.shape[1]:
        raise _refuse(problem, "b", f"have shape [G, {a.shape[1]}, N] with G > 0, to match a of shape {list(a.shape)}")
    groups, _, n = b.shape
    if offsets.shape != (groups,):
        raise _refuse(problem, "offsets", f"have shape [{groups}], one end for each matrix of b")
    if bias is not None and bias.shape != ((n,) if bias.dim() == 1 else (groups, n)):
        raise _refuse(problem, "bias", f"have shape [{n}] or [{groups}, {n}]")
    if row_index is not None and row_index.dim() != 1:
        raise _refuse(problem, "row_index", "have shape [rows]")
    return (a if row_index is None else row_index).shape[0], n
