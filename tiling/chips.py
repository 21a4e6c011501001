"""The supported chips. All are of NPU architecture 2201 and differ only in their number of cores."""

from typing import NamedTuple

from .problem import TilingError

VECTOR_CORES_PER_CUBE = 2
L1_BYTES = 512 * 1024 - 256  # the runtime keeps 256
L0_OPERAND_BYTES = 64 * 1024  # L0A and L0B alike
L0C_BYTES = 128 * 1024
BIAS_TABLE_BYTES = 1024
UB_BYTES = 184 * 1024  # the top 8 KiB of 192 belong to Select and to Matmul's messages
SYSTEM_WORKSPACE_BYTES = 16 * 1024 * 1024
LONGEST_PLAIN_ROW = 65_535  # Matmul reads longer rows correctly only with its intrinsicsCheck option
ALIGNMENT_BYTES = 512  # copies from and to global memory reach their full rate at multiples of this
TALLEST_COPY = 1024  # stored rows that our MDL tilings have Matmul copy at once; it works out their offsets in int32

# What the kernel in backends/ascend takes of each vector core's unified buffer, whatever the tiling.
KERNEL_UB_BYTES = 152_064


class Chip(NamedTuple):
    name: str
    cube_cores: int

    @property
    def vector_cores(self) -> int:
        return self.cube_cores * VECTOR_CORES_PER_CUBE

    @property
    def is_known_to_cann(self) -> bool:
        """Whether CANN's kernel tools take the name. On a chip that they do not know, a launch runs nothing."""
        return self.name not in ("Ascend910_93", "Ascend910_9363")


_MODELS_BY_CUBE_CORES = {
    24: ("B1", "B2", "B2C", "_9381", "_9382", "_9391", "_9392"),
    20: ("B3", "B4", "B4-1", "_9362", "_9363", "_9372", "_93"),  # the bare family name gets what every member has
}
CHIPS = [Chip(f"Ascend910{model}", cores) for cores, models in _MODELS_BY_CUBE_CORES.items() for model in models]
_BY_SHORT_NAME = {chip.name.lower().removeprefix("ascend"): chip for chip in CHIPS}


def chip_named(soc: str) -> Chip:
    """Takes names as npu-smi, torch-npu and SOC_VERSION spell them: 910B1, Ascend910B1, ascend910b1."""
    try:
        return _BY_SHORT_NAME[soc.strip().lower().removeprefix("ascend")]
    except KeyError:
        supported = ", ".join(sorted(chip.name for chip in CHIPS))
        raise TilingError(f"the SoC {soc!r} is not supported; these are: {supported}") from None
