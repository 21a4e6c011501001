"""One problem to time, as plain data."""

from dataclasses import dataclass, fields

import torch

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "tf32": torch.float32}

# The words that each field accepts. The first is the default.
CHOICES = {
    "dtype": ("bfloat16", "float16", "float32", "tf32"),
    "out": ("same", "float32"),
    "layout": ("nk", "kn"),
    "view": ("dense", "transposed", "sliced", "offset"),
    "way": ("inference", "training", "autocast", "compile"),
    "clock": ("device", "call"),
}
SIZES = ("m", "n", "k", "batch", "groups")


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

    def __post_init__(self) -> None:
        for name in SIZES:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if self.way == "autocast" and self.compute_dtype == torch.float32:
            raise ValueError(f"autocast needs dtype float16 or bfloat16, got {self.dtype}")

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
        spellings = {"out": "to {}", "batch": "batch={}", "groups": "groups={}"}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in ("m", "n", "k", "dtype", "family") and value != field.default:
                words.append(spellings.get(field.name, "{}").format(value))
        return " ".join(words)


ELEMENTWISE = ("tanh", "sigmoid", "add")
