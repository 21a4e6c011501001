"""Small matmul problems that every backend and emulator must get right.

`case.build(device)` gives a Problem, and `assert_accurate(out, problem)` holds a result to the accuracy promise.
"""

import math
from contextlib import contextmanager
from itertools import cycle, product

import torch

from ops._matmul.accuracy import assert_accurate
from ops._matmul.cases import LAYOUTS, Case

__all__ = ["CASES", "DTYPES", "Case", "assert_accurate", "random_case", "tf32_switch"]

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SHAPES = [(1, 1, 1), (1, 200, 72), (7, 1, 400), (128, 128, 64), (129, 65, 33), (37, 264, 13), (260, 24, 136), (5, 3, 0)]
OPTIONS = [
    *({"activation": name} for name in ("none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")),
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


def random_case(rng, largest):
    """Any problem with sizes up to `largest`. Half are multiples of 8, so that aligned kernels get their share."""
    step = rng.choice([1, 8])
    m, n, k = (step * math.ceil(largest ** (rng.randint(0, 100) / 100) / step) for _ in range(3))
    a_batch, b_batch = rng.choice([((), ())] * 5 + [((3,), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (2,))])
    layouts = ("row", "col") * 3 + LAYOUTS
    return Case(
        *(m, n, k, rng.choice(DTYPES), rng.choice(layouts), rng.choice(layouts)),
        activation=rng.choice(["prelu"] * 5 + ["none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid"]),
        alpha=rng.choice(["columns", "single", "number"]),
        bias=rng.randint(0, 3) > 0,
        float32_terms=rng.randint(0, 1) == 1,
        float32_out=rng.randint(0, 3) == 3,
        transposed_out=rng.randint(0, 4) == 4,
        scale=rng.choice([1.0, 1.0, -0.375]),
        beta=rng.choice([None, None, None, 1.0, -2.0]),
        a_batch=a_batch,
        b_batch=b_batch,
    )


@contextmanager
def tf32_switch(allowed=True):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
