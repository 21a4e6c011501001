"""Matmul problems described as plain data, to be built with random values on any device."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from .spec import Problem

LAYOUTS = ("row", "col", "row-padded", "col-padded", "row-offset", "col-offset", "strided")


def lay_out(values: Tensor, layout: str) -> Tensor:
    """A view with these values whose rows or columns are dense, or neither. NaN fills the rest of its buffer.

    "padded" lines start on 16 bytes whatever their length; "offset" ones start one element later.
    """
    if layout.startswith("col") and values.dim() > 1:
        return lay_out(values.mT, layout.replace("col", "row")).mT
    kind, length = layout.rpartition("-")[2], values.shape[-1]
    start, step = int(kind == "offset"), 2 if kind == "strided" else 1
    pitch = length if kind in ("row", "col") else (length * step + 16) // 8 * 8
    buffer = values.new_full((*values.shape[:-1], pitch), torch.nan)
    return buffer[..., start : start + length * step : step].copy_(values)


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.float32
    a_layout: str = "row"
    b_layout: str = "col"
    activation: str = "prelu"
    alpha: str = "columns"  # or "single" or "number"; only PReLU has one
    bias: bool = True
    float32_terms: bool = False  # bias, alpha and c are float32 whatever the inputs are
    float32_out: bool = False
    transposed_out: bool = False
    scale: float = 1.0
    beta: float | None = None  # if given, there is a c
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        default = vars(Case(self.m, self.n, self.k))
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != default[key]]
        return "-".join([f"{self.m}x{self.n}x{self.k}", *changed]).replace("torch.", "").replace(" ", "")

    def build(self, device: torch.device | str = "cpu") -> Problem:
        """The same values each time, with z near unit size and slopes on both sides of 0 and 1."""
        source = device if torch.device(device).type == "cuda" else "cpu"
        generator = torch.Generator(source).manual_seed(zlib.crc32(str(self).encode()))
        terms = torch.float32 if self.float32_terms else self.dtype

        def random(shape: tuple[int, ...], dtype: torch.dtype, layout: str, spread: float = 1.0) -> Tensor:
            values = torch.randn(shape, generator=generator, device=source, dtype=torch.float32) * spread
            return lay_out(values.to(device, dtype), layout)

        vectors = "row" if self.a_layout in ("row", "col") else self.a_layout
        has_alpha = self.activation == "prelu" and self.alpha != "number"
        return Problem(
            a=random((*self.a_batch, self.m, self.k), self.dtype, self.a_layout),
            b=random((*self.b_batch, self.k, self.n), self.dtype, self.b_layout, max(self.k, 1) ** -0.5),
            bias=random((self.n,), terms, vectors) if self.bias else None,
            alpha=random((self.n if self.alpha == "columns" else 1,), terms, vectors) if has_alpha else None,
            c=None if self.beta is None else random((*self.a_batch, self.m, self.n), terms, self.a_layout),
            activation=self.activation,
            slope=-1.5 if self.activation == "prelu" and not has_alpha else 0.0,
            scale=self.scale,
            beta=1.0 if self.beta is None else self.beta,
            out_dtype=torch.float32 if self.float32_out else None,
            transposed_out=self.transposed_out,
            tf32_switch="off",
        )
