"""Plans and launches the fused product."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tiling
from ..._core.activations import ACTIVATIONS
from ..._core.checks import product_shape
from ..._core.tensors import empty_result
from ...tiling.chips import SYSTEM_WORKSPACE_BYTES, VECTOR_CORES_PER_CUBE
from ...tiling.problem import ACCUMULATOR_BYTES, INT32_MAX, ceil_div
from ..library import Unavailable
from . import binding, layouts
from .arguments import MatmulArguments, dtype_code, on_host

SCRATCH_BYTES_PER_CORE = 2 << 20  # exceeded only where one row of base tiles needs more
MOST_KEPT_LAUNCHES = 4096

# Each addition to a float32 sum can lose 2^-24 of the mass, and the cube may round after every 4 float32 products. With
# these, a float32 K of 16,384 meets 32 roundings in a slice, 15 in a plane and 7 between planes: under the promised 64.
SLICE_DEPTH = {torch.float32: 128, torch.float16: 8192, torch.bfloat16: 8192}
SLICES_PER_PLANE, MOST_PLANES = 16, 8
LARGE_BLOCK_SIDE = 128  # from here on, a float32 slice's sums weigh half as much as its operands


class Inputs(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    alpha: Tensor | None = None
    c: Tensor | None = None


class Epilogue(NamedTuple):
    activation: int = ACTIVATIONS["none"]
    out_dtype: torch.dtype | None = None
    gated: bool = False  # c multiplies the result, and is not added to z
    slope: float = 0.0
    scale: float = 1.0
    beta: float = 1.0


class Launch(NamedTuple):
    blocks: int
    workspace_bytes: int
    arguments: Tensor


# A launch depends on its tensors' forms, never on their addresses or values.
_launches: dict[tuple[Any, ...], tuple[tuple[int, ...], Launch]] = {}


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    c: Tensor | None,
    activation: int,
    slope: float,
    scale: float,
    beta: float,
    float32_out: bool,
    transposed_out: bool,
    allow_tf32: bool,
    keep_preactivation: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result and, if asked for, z. The cube's own reduced float32 mode is never used."""
    epilogue = Epilogue(activation, torch.float32 if float32_out else None, slope=slope, scale=scale, beta=beta)
    out, z = _run(Inputs(a, b, bias, alpha, c), epilogue, keep_preactivation)
    if transposed_out:
        out = empty_result(out, out.shape, None, True).copy_(out)
        z = z if z is None else empty_result(z, z.shape, None, True).copy_(z)
    return out, z


def gated_matmul(
    a: Tensor, b: Tensor, b_up: Tensor, float32_out: bool, allow_tf32: bool, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """silu(a @ b) * (a @ b_up) in two launches, and if they are to be kept, both products."""
    up, _ = _run(Inputs(a, b_up), Epilogue(out_dtype=torch.float32), keep=False)
    gate = Epilogue(ACTIVATIONS["silu"], torch.float32 if float32_out else None, gated=True)
    out, z = _run(Inputs(a, b, c=up), gate, keep)
    return out, z, up.to(out.dtype) if keep else None


def _run(inputs: Inputs, epilogue: Epilogue, keep: bool) -> tuple[Tensor, Tensor | None]:
    inputs = Inputs._make(x if x is None else binding.plain(x) for x in inputs)
    # The numbers count by their bits, since -0.0 == 0.0.
    key = (*(x if x is None else layouts.form_of(x) for x in inputs), *epilogue[:3], struct.pack("3d", *epilogue[3:]))
    shape, launch = _launches.get(key) or (product_shape("matmul", inputs.a, inputs.b), None)
    out = inputs.a.new_empty(shape, dtype=epilogue.out_dtype)
    z = torch.empty_like(out) if keep else None
    if not out.numel():
        return out, z
    if launch is None:
        given, (inputs, launch) = inputs, _plan(inputs, epilogue, out)
        # Only a launch that needs no copy can take the next call's tensors as they come.
        if all(x is None or y is None or x.data_ptr() == y.data_ptr() for x, y in zip(given, inputs, strict=True)):
            if len(_launches) >= MOST_KEPT_LAUNCHES:
                _launches.clear()
            _launches[key] = shape, launch
    binding.kernels.matmul(*inputs, out, z, *launch)
    return out, z


def _plan(inputs: Inputs, epilogue: Epilogue, out: Tensor) -> tuple[Inputs, Launch]:
    """The inputs as the kernel must get them, views where it can follow their strides and else copies."""
    a, b = layouts.as_batches(inputs.a, inputs.b, out.shape)
    (batch, m, k), n = a.shape, b.shape[2]
    if max(m, k) > INT32_MAX or n > layouts.LONGEST_COPY_PITCH:
        raise Unavailable("the Ascend kernel takes M and K below 2^31 and N up to 2^30; split the product")
    arguments = MatmulArguments(batch=batch, depth=k, activation=epilogue.activation, gated=epilogue.gated)
    arguments.slope, arguments.scale, arguments.beta = epilogue.slope, epilogue.scale, epilogue.beta
    if k:
        a, arguments.a_pitch, arguments.transpose_a = layouts.for_cube(a)
        b, arguments.b_pitch, arguments.transpose_b = layouts.for_cube(b)
    else:
        arguments.a_pitch = arguments.b_pitch = n
    arguments.a_batch_stride, arguments.b_batch_stride = a.stride(0), b.stride(0)
    if (c := inputs.c) is not None:
        c, arguments.c_pitch, _ = layouts.for_vector_core(c.expand(out.shape).reshape(batch, m, n))
        arguments.c_batch_stride = c.stride(0)
    bias, alpha = (x if x is None else x.contiguous() for x in (inputs.bias, inputs.alpha))
    arguments.alpha_per_column = alpha is not None and alpha.numel() > 1
    arguments.bias_dtype, arguments.alpha_dtype, arguments.c_dtype = map(dtype_code, (bias, alpha, c))
    arguments.out_dtype = dtype_code(out)

    chip = binding.chip_of(a.device)
    cores = max(chip.vector_cores // batch, 1)
    cube_adds_bias = bias is not None and bias.dtype == torch.float32 and arguments.scale == 1 and k > 0
    transposes = bool(arguments.transpose_a), bool(arguments.transpose_b)
    depth = _slice_depth(m, n, k, a.dtype, cores)
    problem = tiling.Problem(m, n, depth, str(a.dtype).removeprefix("torch."), *transposes, cube_adds_bias)
    return Inputs(a, b, bias, alpha, c), _launch_for(arguments, tiling.generate(problem, chip.name, cores=cores), chip)


def _slice_depth(m: int, n: int, k: int, dtype: torch.dtype, cores: int) -> int:
    """The cube writes a block's sums once for each slice. A large block gets deeper slices, never more than a plane's.

    Its worst error is then the promised one for each SLICE_DEPTH * SLICES_PER_PLANE of K.
    """
    depth = SLICE_DEPTH[dtype]
    if min(m, n) >= LARGE_BLOCK_SIDE and m * n >= cores * LARGE_BLOCK_SIDE**2:
        depth *= ceil_div(k, depth * SLICES_PER_PLANE)
    return max(min(k, depth), 1)


def _launch_for(arguments: MatmulArguments, plan: tiling.CubeTiling, chip: tiling.Chip) -> Launch:
    arguments.tiling[:] = plan
    arguments.cores = min(arguments.batch * plan.usedCoreNum, chip.vector_cores)
    arguments.planes = min(ceil_div(arguments.depth, plan.singleCoreK * SLICES_PER_PLANE), MOST_PLANES)
    row_bytes = max(arguments.planes, 1) * plan.singleCoreN * ACCUMULATOR_BYTES
    tiles_in_band = max(SCRATCH_BYTES_PER_CORE // (plan.baseM * row_bytes), 1)
    arguments.band_rows = min(tiles_in_band * plan.baseM, plan.singleCoreM)
    workspace_bytes = SYSTEM_WORKSPACE_BYTES + arguments.cores * arguments.band_rows * row_bytes
    return Launch(ceil_div(arguments.cores, VECTOR_CORES_PER_CUBE), workspace_bytes, on_host(arguments))
