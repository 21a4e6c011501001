"""The emulation rejects kernels that break the documented rules. The kernels are in emulator/faulty_kernels.h."""

import pytest
import torch
from ascend_emulation import Rejected, mirror, sparse_file
from ops.tiling.chips import SYSTEM_WORKSPACE_BYTES

from ops.tiling import Problem, generate

VECTOR_FAULTS = {
    "buffers_too_large": "exceed the unified buffer",
    "local_overrun": "overruns its buffer",
    "global_overrun": "AddressSanitizer",
    "shared_output": "two cores write",
    "misaligned": "32-byte aligned",
    "partial_overlap": "overlap in part",
    "ragged_compare": "multiple of 256 bytes",
    "wrong_rounding": "RoundMode",
    "too_many_rows": "4,095 rows",
    "row_too_long": "2,097,151 bytes",
    "part_of_an_element": "whole elements",
    "rows_not_padded": "overruns its buffer",
    "no_free_buffer": "no free buffer",
    "queue_too_deep": "queue's depth",
    "empty_queue": "queue empty",
    "still_queued": "between EnQue and DeQue",
    "use_after_free": "after FreeTensor",
    "double_free": "needs a tensor in use",
    "wrong_queue": "another queue",
    "leak": "never freed",
    "queue_skipped": "no wait for an earlier write",
    "no_barrier": "no wait for an earlier write",
    "early_scalar_read": "no wait for an earlier write",
    "overwrite_during_copy": "no wait for an earlier read",
}
CUBE_FAULTS = {
    "idle_core_leaves": "would hang",
    "buffers_first": "after REGIST_MATMUL_OBJ",
    "user_workspace": "needs the system workspace",
    "system_workspace": "AddressSanitizer",
    "long_rows": "intrinsicsCheck",
    "undeclared_transpose": "differs from its MatmulType",
    "undeclared_bias": "needs isBias",
    "late_shape": "before the tensors",
    "tail_too_large": "single-core shape",
    "no_end": "End must follow",
    "sums_overwritten": "the cube overwrites",
}
TILING_FAULTS = [
    ({"usedCoreNum": 2}, "usedCoreNum"),
    ({"baseK": 20}, "alignment"),
    ({"depthA1": 3}, "L1 depth"),
    ({"baseM": 1024}, "L0A"),
    ({"baseN": 1024}, "L0B"),
    ({"baseM": 256, "baseN": 256}, "L0C"),
    ({"baseN": 272, "isBias": 1}, "bias table"),
    ({"stepKa": 512, "depthA1": 512}, "L1 overflows"),
    ({"singleCoreK": 32, "stepM": 2, "depthA1": 2}, "all of K"),
    ({"singleCoreK": 48, "stepKa": 2, "depthA1": 2}, "must divide"),
]


def run_vector_kernel(emulator, fault):
    data = mirror(emulator.folder / "data", torch.arange(-64.0, 64.0), copy=True)
    emulator.run(fault, 2, b"", [emulator.folder / "data"])
    return data


def run_cube_kernel(emulator, fault, **changes):
    mirror(emulator.folder / "data", torch.ones(16, 16), copy=True)
    workspace = sparse_file(emulator.folder / "workspace", SYSTEM_WORKSPACE_BYTES + 1024)
    tiling = generate(Problem(16, 16, 16, "float32", bias=False))._replace(**changes)
    return emulator.run(f"cube:{fault}", 1, tiling.to_bytes(), [emulator.folder / "data", workspace])


def test_the_kernels_pass_without_a_fault(emulator):
    assert run_vector_kernel(emulator, "none").tolist() == [*range(-64, 0), *range(0, 128, 2)]
    assert run_cube_kernel(emulator, "none")["products"] == 2


@pytest.mark.parametrize(("fault", "rule"), VECTOR_FAULTS.items())
def test_vector_fault_is_rejected(emulator, fault, rule):
    with pytest.raises(Rejected, match=rule):
        run_vector_kernel(emulator, fault)


@pytest.mark.parametrize(("fault", "rule"), CUBE_FAULTS.items())
def test_cube_fault_is_rejected(emulator, fault, rule):
    with pytest.raises(Rejected, match=rule):
        run_cube_kernel(emulator, fault)


@pytest.mark.parametrize(("changes", "rule"), TILING_FAULTS)
def test_bad_tiling_is_rejected(emulator, changes, rule):
    with pytest.raises(Rejected, match=f"tiling: .*{rule}"):
        run_cube_kernel(emulator, "none", **changes)
