"""Checks a contender's results against float64."""

import math

import torch
from torch import Tensor

from .case import Case
from .contenders import bind
from .operation import Inputs, Variant
from .operations import OPERATIONS
from .real_data import KINDS

# Relative RMS error past which a result is wrong. Peers round twice or more, and must pass.
TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "tf32": 2e-3, "float32": 1e-5}
OUTLIER_FACTOR = 10  # how far one element may stray, in tolerances
MOST_CHECKED_ELEMENTS = 2**25  # past this, a random sample of rows is checked
KINK_WIDTH = 0.02


class Expectation:
    """The float64 results of a case on one set of inputs, and for training the upstream gradient that they assume."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        operation = OPERATIONS[case.op]
        self.tolerance = TOLERANCES[case.dtype] + operation.tolerance
        self.upstream: Tensor | None = None
        self._rows: Tensor | None = None
        self._device = device = inputs[0].device if inputs[0].is_cuda else torch.device("cpu")
        most_rows = max(1, MOST_CHECKED_ELEMENTS // (case.batch * max(case.n, case.k)))
        if operation.rows_are_independent and case.way != "training" and case.m > most_rows:
            self._rows = torch.randint(case.m, (most_rows,), device=inputs[0].device)
            self._rows[-1] = case.m - 1  # ragged last tiles are where kernels go wrong
        first, *rest = inputs
        exact = tuple(
            tensor.detach().to(device).double().requires_grad_(tensor.requires_grad)
            if tensor.is_floating_point()
            else tensor.to(device)
            for tensor in (self._sample(first), *rest)
        )
        reference = Variant(operation.reference or operation.eager(case).function)
        out = reference.function(*exact).detach()
        # Where magnitudes spread widely, an element's error goes with the sizes of its own terms.
        self._mass = reference.function(*(x.detach().abs() for x in exact)) if case.data in KINDS else None
        self._results: tuple[Tensor, ...] = (out,)
        if case.way == "training":
            # PReLU's gradient jumps at 0, so rounding may rightly pick either side: send no gradient there.
            upstream = (torch.randn_like(out) * (out.abs() > KINK_WIDTH)).to(case.out_dtype)
            self._results = bind(reference, exact, upstream.double())()
            self.upstream = upstream.to(first.device)

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor if self._rows is None else tensor.index_select(-2, self._rows)

    def judge(self, results: tuple[Tensor, ...]) -> tuple[float, bool]:
        """The largest relative RMS error among the results, and whether they are all right."""
        worst, right = 0.0, True
        for result, expected in zip(results, self._results, strict=True):
            result = self._sample(result).to(self._device)
            if result.shape != expected.shape:
                return math.inf, False
            difference = (result - expected).abs_()
            size = torch.linalg.vector_norm(expected).item() / expected.numel() ** 0.5
            rms = torch.linalg.vector_norm(difference).item() / expected.numel() ** 0.5
            if not math.isfinite(rms):
                return math.inf, False
            worst = max(worst, rms / (size or 1.0))
            scale = size if expected.numel() >= 64 else max(size, 1.0)  # a handful of sums may all nearly cancel
            magnitudes = expected.abs().add_(scale)
            if self._mass is not None and expected is self._results[0]:
                magnitudes += self._mass
            outliers = difference > magnitudes.mul_(OUTLIER_FACTOR * self.tolerance)
            right = right and rms <= self.tolerance * scale and not outliers.any().item()
        return worst, right
