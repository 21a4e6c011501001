"""The main loop's LDS accesses are free of bank conflicts, given which lanes the hardware serves together."""

import ctypes

import pytest
from wavefront_model import backends

from build_support.rocm import ARCHITECTURES

pytestmark = [pytest.mark.parametrize("architecture", ARCHITECTURES), pytest.mark.parametrize("half", [True, False])]

# The quads of lanes, out of each 32, whose 16-byte reads share a cycle; from published measurements.
PAIRED = [(0, 5), (1, 4), (2, 7), (3, 6)]
READ_PHASES = {"gfx950": [(0, 3, 5, 6), (1, 2, 4, 7)], "gfx1201": [(0, 1), (2, 3), (4, 5), (6, 7)]}


def assert_distinct_banks(offsets, row_bytes):
    """The accesses are aligned and of one size, so two conflict just when they start in the same bank."""
    assert len({offset % row_bytes for offset in offsets}) == len(set(offsets)) > 1


@pytest.mark.parametrize(("fragment", "step"), [(0, 0), (1, 1), (2, 1), (7, 0)])
def test_fragment_reads(fragment, step, half, architecture):
    probe = backends()[architecture].library.probe_read
    for first in range(0, 64 if architecture.startswith("gfx9") else 32, 32):
        for quads in READ_PHASES.get(architecture, PAIRED):
            lanes = [first + 4 * quad + lane for quad in quads for lane in range(4)]
            offsets = [probe(half, fragment, step, lane) for lane in lanes]
            assert_distinct_banks(offsets, 256 if architecture == "gfx950" else 128)


@pytest.mark.parametrize("k_dense", [True, False])
def test_tile_writes(k_dense, half, architecture):
    def stores(thread):
        offsets = (ctypes.c_int * 8)()
        return offsets[: backends()[architecture].library.probe_writes(half, thread, k_dense, offsets)]

    together = 16 if half and not k_dense else 8  # neighbouring lanes fill 128 bytes a cycle
    for first in range(0, 256, together):
        instructions = list(zip(*map(stores, range(first, first + together)), strict=True))
        assert len(instructions) == together // 2
        for offsets in instructions:
            assert_distinct_banks(offsets, 128)
