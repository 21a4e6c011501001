"""Small matmul problems that every backend and emulator must get right.

`case.build(device)` gives a Problem, and `assert_accurate(out, problem)` holds a result to the accuracy promise.
"""

from itertools import cycle, product

import torch

from ops._accuracy import assert_accurate
from ops._cases import LAYOUTS, Case

__all__ = ["CASES", "DTYPES", "Case", "assert_accurate"]

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SHAPES = [(1, 1, 1), (1, 200, 72), (7, 1, 400), (128, 128, 64), (129, 65, 33), (37, 264, 13), (260, 24, 136), (5, 3, 0)]
OPTIONS = [
    *({"activation": name} for name in ("none", "relu", "gelu", "silu", "tanh", "sigmoid")),
    {"alpha": "single"},
    {"alpha": "number", "bias": False},
    {"float32_terms": True},
    {"float32_terms": True, "float32_out": True},
    {"activation": "relu", "scale": -0.5, "beta": 2.0},
    {"activation": "none", "bias": False, "beta": 1.0, "a_layout": "col", "float32_terms": True},
    {"a_batch": (3,)},
    {"a_batch": (3,), "b_batch": (3,)},
    {"b_batch": (2,)},
    {"a_batch": (2,), "a_layout": "col", "transposed_out": True},
]

CASES = [
    *(Case(*shape, dtype) for shape, dtype in product(SHAPES, DTYPES)),
    *(Case(72, 40, 88, dtype, a, b) for dtype, a, b in product(DTYPES, LAYOUTS[:2], LAYOUTS[:2])),
    *(Case(35, 21, 43, dtype, layout, layout) for dtype, layout in product(DTYPES, LAYOUTS[2:])),
    *(Case(40, 24, 56, dtype, **options) for options, dtype in zip(OPTIONS, cycle(DTYPES[:2]))),
    *(Case(19, 27, 35, torch.float32, **options) for options in OPTIONS),
    Case(4, 24, 4100, torch.bfloat16),
]
