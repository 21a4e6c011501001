"""Random problems, which no kernel was tuned on."""

from dataclasses import replace
from random import Random

from .case import CHOICES, Case
from .grouped import MOST_LOOPED_GROUPS

LARGEST_SIZE, LARGEST_BATCH, MOST_GROUPS = 16384, 2**20, 8192
MOST_BATCH_ELEMENTS = 2**26  # of any one operand
QUANTIZED = ("matmul_int4", "matmul_int8", "matmul_fp8")


def random_sweep(count: int, seed: int, op: str | None = None) -> list[Case]:
    """Log-uniform sizes in every dtype and layout. Every second problem has rows that are not 16-byte aligned.

    Of ten problems, six are single products, three are batches and one is grouped, unless an `op` is named.
    """
    random = Random(seed)
    kinds = [_single] * 6 + [_batched] * 3 + [_grouped]
    if op:
        kinds = [_grouped] if op == "grouped_matmul" else [_packed] if op in QUANTIZED else kinds[:-1]
    cases = [kinds[index // 2 % len(kinds)](random, index % 2 == 0) for index in range(count)]
    return [replace(case, op=op or case.op, family="sweep") for case in cases]


def _log_uniform(random: Random, least: int, most: int) -> int:
    return round(least * (most / least) ** random.random())


def _single(random: Random, aligned: bool, largest: int = LARGEST_SIZE) -> Case:
    m, n, k = (_log_uniform(random, 1, largest) for _ in range(3))
    view = random.choice(("dense", "transposed"))
    if aligned:
        n, k = _round_up(n, 8), _round_up(k, 8)
        m = _round_up(m, 8) if view == "transposed" else m
    elif n % 4 == 0:
        n -= 1
    return Case(m, n, k, random.choice(CHOICES["dtype"]), random.choice(CHOICES["layout"]), view=view)


def _one_of_many(random: Random, aligned: bool, count: int) -> Case:
    """The more matrices there are, the smaller each is."""
    return _single(random, aligned, min(LARGEST_SIZE, int((MOST_BATCH_ELEMENTS / count) ** 0.5)))


def _batched(random: Random, aligned: bool) -> Case:
    batch = _log_uniform(random, 2, LARGEST_BATCH)
    shared = random.choice(("none", "none", "none", "a", "b"))
    return replace(_one_of_many(random, aligned, batch), batch=batch, shared=shared)


def _grouped(random: Random, aligned: bool) -> Case:
    groups = _log_uniform(random, 1, MOST_GROUPS)
    case = _one_of_many(random, aligned, groups)
    data = "even" if groups > MOST_LOOPED_GROUPS else "normal"  # so that PyTorch has something better than a loop
    return replace(case, m=case.m * groups, op="grouped_matmul", view="dense", groups=groups, data=data)


def _packed(random: Random, aligned: bool) -> Case:
    m, n, k = _log_uniform(random, 1, LARGEST_SIZE // 2), *(_log_uniform(random, 256, LARGEST_SIZE) for _ in range(2))
    return Case(m, _round_up(n, 8) if aligned else n, _round_up(k, 128), random.choice(("bfloat16", "float16")))


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
