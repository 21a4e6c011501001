"""One problem to time, as plain data."""

import re
from dataclasses import dataclass, fields

import torch

from .real_data import KINDS

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "tf32": torch.float32}

# The words that each field accepts. The first is the default.
CHOICES = {
    "dtype": ("bfloat16", "float16", "float32", "tf32"),
    "out": ("same", "float32"),
    "layout": ("nk", "kn"),
    "view": ("dense", "transposed", "sliced", "offset"),
    "shared": ("none", "a", "b"),
    "data": ("normal", "even", *KINDS),
    "bias": ("true", "false"),
    "way": ("inference", "training", "autocast", "compile"),
    "clock": ("device", "call"),
}
SIZES = ("m", "n", "k", "batch", "groups")
MOST_ELEMENTS = 2**38  # half a terabyte of bfloat16
ELEMENTWISE = ("tanh", "sigmoid", "add")
DENSE_PRODUCTS = ("matmul", "matmul_prelu", "matmul_sigmoid", "matmul_gelu")


@dataclass(frozen=True)
class Case:
    """``[m, k] @ [k, n]``, or an ``[m, n]`` tensor for the elementwise ops."""

    m: int
    n: int
    k: int = 1
    dtype: str = "bfloat16"  # "tf32" is float32 with TF32 allowed
    layout: str = "nk"  # how b is stored; "nk" is weight.t()
    out: str = "same"
    op: str = "matmul_prelu"
    view: str = "dense"  # how the first operand lies in memory
    batch: int = 1
    groups: int = 1
    way: str = "inference"
    clock: str = "device"  # "call" is a Python loop, host time included
    family: str = "custom"
    shared: str = "none"  # the operand that is one matrix for the whole batch
    data: str = "normal"  # what the operands hold
    bias: str = "true"  # for the ops that take one
    hidden: str = "64"  # the widths of an MLP's hidden layers, such as "80-40"

    def __post_init__(self) -> None:
        for name in SIZES:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if not re.fullmatch(r"[1-9]\d{0,3}(-[1-9]\d{0,3})*", self.hidden):
            raise ValueError(f"hidden must be widths under 10000, such as 80-40, got {self.hidden!r}")
        if self.way == "autocast" and self.compute_dtype == torch.float32:
            raise ValueError(f"autocast needs dtype float16 or bfloat16, got {self.dtype}")
        if self.data in KINDS and (self.input_dtype != torch.float32 or self.op not in DENSE_PRODUCTS):
            raise ValueError(f"data {self.data} needs dtype float32 or tf32, and an op of {', '.join(DENSE_PRODUCTS)}")
        inner = 1 if self.op in ELEMENTWISE else self.k
        if self.batch * max(self.m * self.n, self.m * inner, self.groups * self.n * inner) > MOST_ELEMENTS:
            raise ValueError(f"{self.label} has a tensor of over 2^{MOST_ELEMENTS.bit_length() - 1} elements")

    @property
    def widths(self) -> tuple[int, ...]:
        """An MLP's, from its input to its output."""
        return self.k, *map(int, self.hidden.split("-")), self.n

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def input_dtype(self) -> torch.dtype:
        return torch.float32 if self.way == "autocast" else self.compute_dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.float32 if self.out == "float32" else self.compute_dtype

    @property
    def label(self) -> str:
        """The shape and dtype, then whatever differs from the defaults."""
        words = [f"{self.m}x{self.n}x{self.k}".removesuffix("x1" if self.op in ELEMENTWISE else ""), self.dtype]
        spellings = {
            "out": "to {}",
            "batch": "batch={}",
            "groups": "groups={}",
            "shared": "shared {}",
            "bias": "no bias",
            "hidden": "hidden {}",
        }
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in ("m", "n", "k", "dtype", "family") and value != field.default:
                words.append(spellings.get(field.name, "{}").format(value))
        return " ".join(words)
