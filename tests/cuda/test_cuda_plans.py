"""Every kernel instance and plan option, forced, on the GPU.

FUSEDOPS_STRESS_CASES raises the number of random problems, and FUSEDOPS_STRESS_SEED changes them.
"""

import os
import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from hard_inputs import HARD, all_positive
from matmul_cases import DTYPES, Case, random_case, tf32_switch

from ops import planner
from ops._matmul.accuracy import assert_within, error_bound, reference
from ops._matmul.operator import fused_matmul, with_preactivation
from ops._native.backends import BACKENDS

pytestmark = pytest.mark.cuda

BUILT = planner.kernel_names() if BACKENDS["cuda"].path and torch.cuda.is_available() else ["none"]
KERNELS = [name for name in BUILT if "quantized" not in name]  # test_quantized_cuda.py forces the others
POISON = 0xFF  # as a float of any width, NaN
SMALL_BLOCK = 1 << 19  # the allocator packs at least three blocks of this size side by side

# Between them these reach every option: swapped sides, multicast, split K, slices, swizzles and several waves.
CASES = [
    Case(264, 272, 200),
    Case(264, 272, 200, a_layout="col", b_layout="row", activation="sigmoid"),
    Case(136, 72, 72, b_layout="row", float32_terms=True, float32_out=True),
    Case(131, 67, 45, a_layout="row-offset", b_layout="strided", activation="gelu", scale=0.5, beta=2.0),
    Case(5, 136, 2056, alpha="single"),
    Case(70, 41, 1032, a_layout="col-padded", alpha="number"),
    Case(136, 48, 64, a_layout="col", a_batch=(3,), transposed_out=True),
    Case(40, 24, 136, a_batch=(2,), b_batch=(2,), activation="relu", bias=False),
    Case(2952, 3336, 136),
    Case(36000, 136, 136, activation="gelu"),  # several tiles share one copy of the right operand
    Case(1100, 520, 1096, b_layout="row"),
    Case(262, 202, 330),  # rows that start on four bytes, and outputs with whole steps at every misalignment
    Case(390, 331, 134, a_layout="col", b_layout="row"),
    Case(264, 136, 72, a_batch=(2,), transposed_out=True),
    Case(3, 1, 3, a_batch=(700,), b_batch=(700,), activation="tanh", beta=1.0),
    Case(1, 2, 40001, a_layout="strided"),
    Case(4, 136, 201, a_layout="col", a_batch=(70,), transposed_out=True),  # stacked, as on a convolution's 2x2 maps
    Case(72, 7, 136, b_batch=(30,), activation="gelu", beta=2.0),  # stacked after a swap
    Case(8, 24, 17000),  # a sum that leaves the tensor cores on its way
]


@contextmanager
def guarded_slot(size):
    """Leaves a poisoned free block between two others, for the next allocation of that size to take."""
    block = -(-size // 512) * 512
    blocks = []
    while len(blocks) < 3 or blocks[-1].data_ptr() - blocks[-3].data_ptr() != 2 * block:
        blocks.append(torch.full((block,), POISON, dtype=torch.uint8, device="cuda"))
    blocks.pop(-2)
    yield
    assert (torch.cat(blocks[-2:]) == POISON).all(), "the kernel wrote outside its output"


@contextmanager
def poisoned_memory(size):
    """The next output and scratch start as NaN, and a small output lies between guard bands."""
    for length in (4 << 20, SMALL_BLOCK, size):
        torch.full((length,), POISON, dtype=torch.uint8, device="cuda")
    has_blocks = size <= SMALL_BLOCK and torch.cuda.memory_reserved() > 0  # not if the allocator's cache is off
    with guarded_slot(size) if has_blocks else nullcontext():
        yield


class Trial:
    """One problem, its float64 answer, and the plans that can run it."""

    def __init__(self, case, tf32=False, change=None):
        self.name, self.tf32 = f"{case}{' with TF32' * tf32}", tf32
        self.problem = case.build("cuda")._replace(tf32_switch="matmul")
        if change:
            self.name += f", {change.__name__}"
            change(self.problem.a, self.problem.b)
        self.expected = reference(self.problem)
        self.bound = error_bound(self.problem, self.expected, tf32=tf32)
        with tf32_switch(tf32), planner.force_plan("portable"):
            fused_matmul(*self.problem)
        self.plans = [candidate.plan for candidate in planner.candidate_plans(planner.last_plan()[0])]

    def run(self, plan, keep_z=False):
        size = self.expected.numel() * (self.problem.out_dtype or self.problem.a.dtype).itemsize
        try:
            with tf32_switch(self.tf32), planner.force_plan(plan), poisoned_memory(size):
                out, z = with_preactivation(*self.problem) if keep_z else (fused_matmul(*self.problem), None)
            assert planner.last_plan()[1] == plan
            assert_within(out, self.expected, self.bound)
            if keep_z:
                linear = self.problem._replace(activation="none")
                expected = reference(linear)
                assert_within(z, expected, error_bound(linear, expected, tf32=self.tf32))
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"{self.name} on {plan}{', keeping z' * keep_z}: {error}") from None

    def plans_of(self, kernel):
        """As few of the kernel's plans as have each value of each option between them."""
        seen = set()
        for plan in self.plans:
            if plan.split()[0] == kernel and not seen.issuperset(plan.split()):
                seen.update(plan.split())
                yield plan


def precisions(kernel):
    """The (dtype, TF32) pairs that the kernel serves on this card."""
    for dtype, tf32 in [*((dtype, False) for dtype in DTYPES), (torch.float32, True)]:
        name = str(dtype).removeprefix("torch.")
        signature = f"{'tf32' if tf32 else name} {name} 1 8 272 200 row col row plain"
        if any(candidate.plan.split()[0] == kernel for candidate in planner.candidate_plans(signature)):
            yield dtype, tf32


def run_kernel(kernel, trials):
    runs = [
        trial.run(plan, keep_z=index % 2 == 1) for trial in trials for index, plan in enumerate(trial.plans_of(kernel))
    ]
    if not runs and planner.card()[0] != 90 and kernel.startswith("hopper"):
        pytest.skip("needs a Hopper card")
    assert runs, "no test problem can run on this kernel"


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_option_of_each_kernel(kernel):
    run_kernel(
        kernel, (Trial(replace(case, dtype=dtype), tf32) for dtype, tf32 in precisions(kernel) for case in CASES)
    )


@pytest.mark.parametrize("harden", HARD, ids=lambda function: function.__name__)
def test_hard_inputs_on_each_float32_kernel(harden):
    for case in (Case(264, 136, 16384 if harden is all_positive else 520), Case(9, 70, 200, b_layout="row")):
        trial = Trial(replace(case, bias=False, activation="none"), change=harden)
        for kernel in KERNELS:
            for plan in trial.plans_of(kernel):
                trial.run(plan)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kernel", KERNELS)
def test_small_pass(kernel):
    cases = [Case(19, 21, 45, a_layout="row-offset", b_layout="row", activation="sigmoid")]
    cases.append(Case(264, 72, 776))  # deep enough for multicast and stream-K
    cases.append(Case(34, 202, 202))  # copiers, shifted stores, and the last piece of a join
    cases.append(Case(3, 5, 4104))  # thin
    cases.append(Case(3, 21, 40, a_layout="col", a_batch=(5,), transposed_out=True))  # stacked
    served = list(precisions(kernel))[:1]
    run_kernel(kernel, (Trial(replace(case, dtype=dtype), tf32) for dtype, tf32 in served for case in cases))


@pytest.mark.parametrize("share", range(8))
def test_stress(share):
    """Each random problem runs on the planner's choice and on two other plans."""
    count, seed = int(os.environ.get("FUSEDOPS_STRESS_CASES", 320)), os.environ.get("FUSEDOPS_STRESS_SEED", "0")
    for index in range(share, count, 8):
        rng = random.Random(f"{seed}-{index}")
        case = random_case(rng, 3000)
        trial = Trial(case, tf32=case.dtype == torch.float32 and rng.random() < 0.3)
        for plan in (trial.plans[0], *rng.choices(trial.plans, k=2)):
            trial.run(plan, keep_z=rng.random() < 0.3)


def test_a_plan_that_cannot_run_is_an_error():
    problem = Case(8, 8, 8).build("cuda")
    with planner.force_plan("no_such_kernel"), pytest.raises(RuntimeError, match="plan"):
        fused_matmul(*problem)
