"""Plans and launches the fused product."""

import torch
from torch import Tensor

from ... import tiling
from ..._matmul.spec import Problem, check, empty_result
from ...tiling.chips import SYSTEM_WORKSPACE_BYTES, VECTOR_CORES_PER_CUBE
from ...tiling.problem import ACCUMULATOR_BYTES, INT32_MAX, ceil_div
from ..backends import Unavailable
from . import binding, layouts
from .arguments import MatmulArguments, dtype_code, on_host

SCRATCH_BYTES_PER_CORE = 2 << 20  # exceeded only where one row of base tiles needs more

# Each addition to a float32 sum can lose 2^-24 of the mass, and the cube may round after every 4 float32 products. With
# these, a float32 K of 16,384 meets 32 roundings in a slice, 15 in a plane and 7 between planes: under the promised 64.
SLICE_DEPTH = {torch.float32: 128, torch.float16: 8192, torch.bfloat16: 8192}
SLICES_PER_PLANE, MOST_PLANES = 16, 8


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
    shape = check(Problem(a, b))
    out = empty_result(a, shape, torch.float32 if float32_out else None, False)
    z = torch.empty_like(out) if keep_preactivation else None
    if out.numel():
        a, b = layouts.as_batches(binding.plain(a), binding.plain(b), shape)
        if c is not None:
            c = binding.plain(c).expand(shape).reshape(*a.shape[:2], shape[-1])
        _launch(
            a, b, bias, alpha, c, out, z, MatmulArguments(activation=activation, slope=slope, scale=scale, beta=beta)
        )
    if transposed_out:
        out = empty_result(out, shape, None, True).copy_(out)
        z = z if z is None else empty_result(z, shape, None, True).copy_(z)
    return out, z


def _launch(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    c: Tensor | None,
    out: Tensor,
    z: Tensor | None,
    arguments: MatmulArguments,
) -> None:
    (batch, m, k), n = a.shape, b.shape[2]
    if max(m, k) > INT32_MAX or n > layouts.LONGEST_COPY_PITCH:
        raise Unavailable("the Ascend kernel takes M and K below 2^31 and N up to 2^30; split the product")
    chip = binding.chip_of(a.device)
    if k:
        a, arguments.a_pitch, arguments.transpose_a = layouts.for_cube(a)
        b, arguments.b_pitch, arguments.transpose_b = layouts.for_cube(b)
    else:
        arguments.a_pitch = arguments.b_pitch = n
    if c is not None:
        c, arguments.c_pitch, _ = layouts.for_vector_core(c)
        arguments.c_batch_stride = c.stride(0)
    bias, alpha = (x if x is None else binding.plain(x).contiguous() for x in (bias, alpha))

    cube_adds_bias = bias is not None and bias.dtype == torch.float32 and arguments.scale == 1 and k > 0
    transposes = bool(arguments.transpose_a), bool(arguments.transpose_b)
    slice_depth = min(max(k, 1), SLICE_DEPTH[a.dtype])
    problem = tiling.Problem(m, n, slice_depth, str(a.dtype).removeprefix("torch."), *transposes, cube_adds_bias)
    plan = tiling.generate(problem, chip.name, cores=max(chip.vector_cores // batch, 1))
    planes = min(ceil_div(k, slice_depth * SLICES_PER_PLANE), MOST_PLANES)
    row_bytes = max(planes, 1) * plan.singleCoreN * ACCUMULATOR_BYTES
    tiles_in_band = max(SCRATCH_BYTES_PER_CORE // (plan.baseM * row_bytes), 1)

    arguments.tiling[:] = plan
    arguments.batch, arguments.a_batch_stride, arguments.b_batch_stride = batch, a.stride(0), b.stride(0)
    arguments.depth, arguments.planes = k, planes
    arguments.cores = min(batch * plan.usedCoreNum, chip.vector_cores)
    arguments.band_rows = min(tiles_in_band * plan.baseM, plan.singleCoreM)
    arguments.alpha_per_column = alpha is not None and alpha.numel() > 1
    arguments.bias_dtype, arguments.alpha_dtype, arguments.c_dtype = map(dtype_code, (bias, alpha, c))
    arguments.out_dtype = dtype_code(out)
    blocks = ceil_div(arguments.cores, VECTOR_CORES_PER_CUBE)
    workspace_bytes = SYSTEM_WORKSPACE_BYTES + arguments.cores * arguments.band_rows * row_bytes
    binding.kernels.matmul(a, b, bias, alpha, c, out, z, blocks, workspace_bytes, on_host(arguments))
