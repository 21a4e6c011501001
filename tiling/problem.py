"""The product to be tiled."""

from dataclasses import dataclass

ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
TEMPLATES = ("mdl", "norm")  # of the Matmul that will run the tiling
ACCUMULATOR_BYTES = 4  # sums and bias are float32 whatever the inputs
FRACTAL = 16  # the cube unit works on 16 x 16 squares
INT32_MAX = 2**31 - 1


class TilingError(ValueError):
    """A request that no tiling can meet. The message names the limit."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int = FRACTAL) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Problem:
    """``[m, k] @ [k, n]``. A transposed operand is stored with its axes exchanged, as ``weight.t()`` is."""

    m: int
    n: int
    k: int
    dtype: str = "float16"
    transpose_a: bool = False
    transpose_b: bool = False
    bias: bool = True
    template: str = "mdl"

    def __post_init__(self) -> None:
        for name, size in (("M", self.m), ("N", self.n), ("K", self.k)):
            if not isinstance(size, int) or not 1 <= size <= INT32_MAX:
                raise TilingError(
                    f"{name} must be a whole number from 1 to {INT32_MAX:,} (TCubeTiling holds int32), got {size!r}"
                )
        if self.dtype not in ELEMENT_BYTES:
            raise TilingError(f"dtype must be one of {', '.join(ELEMENT_BYTES)}, got {self.dtype!r}")
        if self.template not in TEMPLATES:
            raise TilingError(f"template must be one of {', '.join(TEMPLATES)}, got {self.template!r}")

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def longest_row(self) -> int:
        """Elements in the longer of the two operands' stored rows."""
        return max(self.m if self.transpose_a else self.k, self.k if self.transpose_b else self.n)
