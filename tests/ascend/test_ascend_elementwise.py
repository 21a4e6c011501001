"""tanh, sigmoid and add in emulation: the tests of every backend, collected again here, and what is Ascend's own."""

import pytest
import torch
from ascend_emulation import mapped, sparse_file
from test_elementwise import (  # noqa: F401
    test_activations_of_any_view,
    test_add_of_any_views,
    test_add_promotes_in_every_kernel,
    test_empty_tensors,
    test_every_half_value,
    test_float32_over_every_exponent,
    test_gradients,
    test_lengths_around_a_pack_and_a_tile,
    test_many_axes,
    test_scalars_are_not_rounded_first,
)

import ops
from ops._native.ascend.arguments import ElementwiseArguments
from ops._native.ascend.vector import CHUNK


@pytest.fixture
def where(emulator):
    return torch.device("cpu")


def test_dense_operands_go_uncopied_to_every_core_through_double_buffers(emulator):
    x, y = torch.randn(2, 2, 40, 80, 100).movedim(2, -1)
    assert torch.equal(ops.add(x, y), x + y)
    (launch,) = emulator.launches
    assert (launch["addresses"], launch["blocks"], launch["queue_buffers"]) == ([x.data_ptr(), y.data_ptr()], 48, 2)


@pytest.mark.parametrize(("name", "most"), [("tanh", 16), ("sigmoid", 8)])
def test_half_activations_take_few_vector_passes(emulator, name, most):
    getattr(ops, name)(torch.zeros(CHUNK, dtype=torch.bfloat16))
    assert emulator.launches[0]["vector_passes"] <= most  # both conversions included


def test_offsets_past_32_bits(emulator):
    # Told that 2^20 cores share the work, the one that is launched does only the first chunk and the last.
    cores = 2**20
    arguments = ElementwiseArguments(count=cores * CHUNK + 3, cores=cores, addend=1)
    x, out = (sparse_file(emulator.folder / name, 2 * arguments.count) for name in ("x", "out"))
    mapped(x, torch.float16)[-3:] = 4
    emulator.run("elementwise", 1, bytes(arguments), [x, "-", out])
    assert mapped(out, torch.float16)[-4:].tolist() == [0, 5, 5, 5]


def test_first_use_checks_the_kernel(emulator, checking_itself):
    emulator.elementwise, working = lambda x, y, out, *_: out.zero_(), emulator.elementwise
    with pytest.raises(RuntimeError, match="ascend backend's elementwise kernel failed its first-use check"):
        ops.tanh(torch.zeros(3))
    emulator.elementwise = working
    assert ops.tanh(torch.zeros(3)).tolist() == [0, 0, 0]
    assert len(emulator.launches) > 1
