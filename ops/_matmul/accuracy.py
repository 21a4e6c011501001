"""The accuracy promise as code: a result against float64. Tests, `python -m ops check` and first-use checks use it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.activations import TABLE
from .reference import evaluate, preactivation
from .spec import Problem


def in_float64(problem: Problem, device: torch.device | str | None = None) -> Problem:
    """The same problem in float64: on `device`, or by default where it is, unless that device has no float64."""
    device = device or (problem.a.device if problem.a.is_cuda else "cpu")
    moved = problem.map(lambda x: x.detach().to(device))._replace(out_dtype=None, transposed_out=False)
    return moved.map(lambda x: x.double() if x.is_floating_point() else x)


def reference(problem: Problem) -> Tensor:
    return evaluate(in_float64(problem))[0]


def error_bound(problem: Problem, expected: Tensor, *, tf32: bool = False) -> Tensor:
    """How far each element may be from `expected` before it is rounded to the output's dtype."""
    if problem.b_up is not None:
        parts = (problem._replace(b_up=None), problem.up_part())
        gate, up = map(reference, parts)
        gate_bound, up_bound = error_bound(parts[0], gate, tf32=tf32), error_bound(parts[1], up, tf32=tf32)
        return (gate_bound * (up.abs() + up_bound) + gate.abs() * up_bound + expected.abs() * 2**-23).nan_to_num(0, 0)
    exact = in_float64(problem)
    magnitudes = exact.map(lambda x: x.abs() if x.is_floating_point() else x)
    mass = preactivation(magnitudes._replace(scale=abs(exact.scale), beta=abs(exact.beta)))
    slopes = mass.new_tensor(exact.slope) if exact.alpha is None else exact.alpha
    mass *= slopes.abs().nan_to_num(1, 1).clamp(min=1)
    bound = mass * (2**-9 if tf32 else 2**-18 if problem.a.dtype == torch.float32 else 2**-14)
    if not TABLE[problem.activation].is_exact:  # the function itself may be 4 float32 ulp off
        bound = bound.nan_to_num(0, 0) + expected.abs() * 2**-21 + 2**-147
    return bound.nan_to_num(0, 0)


def relative_rms_error(out: Tensor, expected: Tensor) -> float:
    error = torch.linalg.vector_norm(out.detach().to(expected.device).double() - expected)
    return float(error / torch.linalg.vector_norm(expected).clamp(min=1e-300))


def assert_within(out: Tensor, expected: Tensor, bound: Tensor | float) -> None:
    """Each element must be the rounding of a value within `bound` of `expected`, and NaN where that is NaN."""
    if out.shape != expected.shape:
        raise AssertionError(f"the result has shape {list(out.shape)}, expected {list(expected.shape)}")
    out = out.detach().to(expected.device)
    low, high = (expected - bound).to(out.dtype), (expected + bound).to(out.dtype)
    wrong = ~torch.where(expected.isnan(), out.isnan(), (low <= out) & (out <= high))
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {list(index)} got {out[index].item():.9g}, "
            f"expected {low[index].item():.9g} to {high[index].item():.9g}"
        )


def assert_accurate(out: Tensor, problem: Problem, *, tf32: bool = False) -> None:
    if out.dtype != (problem.out_dtype or problem.a.dtype):
        raise AssertionError(f"the result has dtype {out.dtype}, expected {problem.out_dtype or problem.a.dtype}")
    expected = reference(problem)
    assert_within(out, expected, error_bound(problem, expected, tf32=tf32))


def assert_gradients_accurate(run: Callable[..., Tensor], problem: Problem) -> None:
    """Holds each gradient of `run(*problem)` to a few roundings of its dtype, as a relative RMS error."""
    exact = in_float64(problem)
    z = preactivation(exact)
    # Where z is within its error of 0, either side of a kink is right: send no gradient there.
    is_clear = z.abs() > error_bound(problem._replace(activation="none"), z) + torch.finfo(torch.float16).tiny
    generator = torch.Generator().manual_seed(0)
    grad = (torch.rand(z.shape, generator=generator) + 0.5).bfloat16().to(z) * is_clear

    names = [name for name, x in problem._asdict().items() if isinstance(x, Tensor) and x.is_floating_point()]

    def gradients(function: Callable[..., Tensor], arguments: Problem) -> Sequence[Tensor]:
        leaves = {name: getattr(arguments, name).detach().requires_grad_() for name in names}
        out = function(*arguments._replace(**leaves))
        return torch.autograd.grad(out, list(leaves.values()), grad.to(out))

    expected = gradients(lambda *arguments: evaluate(Problem(*arguments))[0], exact)
    limit = max(4 * torch.finfo(problem.a.dtype).eps, 1e-5)
    for name, found, wanted in zip(names, gradients(run, problem), expected, strict=True):
        if not (error := relative_rms_error(found, wanted)) <= limit:
            raise AssertionError(f"the gradient of {name} has a relative RMS error of {error:.2g}, over {limit:.2g}")
