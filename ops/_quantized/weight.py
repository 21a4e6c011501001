"""The packed weight, and the ways to make one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._matmul.spec import FLOAT_DTYPES, check_operand, check_tensor
from .codes import decode_fp8, decode_integers, encode_fp8, encode_integers
from .packing import BITS, KINDS, group_count, pack_fp8, pack_integers, packed_shapes, unpack_fp8, unpack_integers

FORMAT_VERSION = 1
GROUP_SIZES = (32, 64, 128)
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_STORED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # a saved weight holds an index


def quantize(b: Tensor, kind: str, group_size: int | None = 128) -> "QuantizedWeight":
    """Rounds b, [K, N] or [G, K, N], to "int4", "int8" or "fp8". The result serves as b in the products.

    Each run of `group_size` values along K (32, 64, 128, or None for a whole column) gets its own scale.
    """
    check_tensor("quantize", "b", b)
    check_operand("quantize", "b", b, FLOAT_DTYPES, b.device)
    size = _check_format("quantize", "b", b, kind, group_size)
    values = _side_by_side(b.detach())
    _require(values.isfinite(), "quantize: b must be finite, but it has a NaN or an infinity")
    unpacked = encode_fp8(values, size) if kind == "fp8" else encode_integers(values, kind, size)
    weight = QuantizedWeight._packed("quantize", kind, size, b.shape, b.dtype, *unpacked)
    weight.requires_grad = b.requires_grad and torch.is_grad_enabled()
    return weight


class QuantizedWeight(nn.Module):
    """A packed weight. As an attribute of a module, it moves, casts and saves with that module.

    The constructor makes one of zeros, for `load_state_dict` to fill; see also `ops.quantize` and `from_codes`.
    """

    codes: Tensor
    scales: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        kind: str,
        group_size: int | None = 128,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        like = torch.empty(shape, dtype=dtype, device="meta")
        check_operand("QuantizedWeight", "the weight", like, FLOAT_DTYPES, like.device)
        self.group_size = _check_format("QuantizedWeight", "the weight", like, kind, group_size) or None
        self.shape, self.kind, self.dtype = tuple(like.shape), kind, like.dtype
        # Whether it was made from a tensor that wanted a gradient. If so, backward passes refuse to run.
        self.requires_grad = False
        code_shape, scale_shape = packed_shapes(*self._layout())
        self.register_buffer("codes", torch.zeros(code_shape, dtype=torch.uint8, device=device))
        scale_dtype = torch.int32 if kind == "fp8" else like.dtype
        self.register_buffer("scales", torch.zeros(scale_shape, dtype=scale_dtype, device=device))

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        kind: str,
        group_size: int | None = 128,
        *,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """The weight (codes - zeros) * scales, from another quantiser such as GPTQ or AWQ.

        codes is [K, N], one code an element; scales and zeros are [groups, N]. Codes count from 0, and zeros of None
        means the middle of their range. kind is "int4" or "int8". dtype is by default that of the scales.
        """
        op = "QuantizedWeight.from_codes"
        for name, tensor in (("codes", codes), ("scales", scales), ("zeros", zeros)):
            check_tensor(op, name, tensor, optional=name == "zeros")
        size = _check_format(op, "codes", codes, kind, group_size)
        if kind not in BITS:
            raise ValueError(f"{op}: kind must be one of {tuple(BITS)}, got {kind!r}")
        check_operand(op, "codes", codes, _INTEGER_DTYPES, codes.device)
        check_operand(op, "scales", scales, FLOAT_DTYPES, codes.device)
        dtype, shape = dtype or scales.dtype, codes.shape
        expected = [*shape[:-2], group_count(shape[-2], size), shape[-1]]
        for name, tensor in (("scales", scales), ("zeros", zeros)):
            if tensor is not None and list(tensor.shape) != expected:
                raise ValueError(
                    f"{op}: {name} must have shape {expected}, one for each group, got {list(tensor.shape)}"
                )
        scales = _side_by_side(scales.detach()).to(dtype)
        _require(scales.isfinite(), f"{op}: scales must be finite in {scales.dtype}")
        levels = 2 ** BITS[kind]
        zeros = codes.new_full(expected, levels // 2, dtype=torch.int32) if zeros is None else zeros.detach()
        check_operand(op, "zeros", zeros, (*_INTEGER_DTYPES, *FLOAT_DTYPES), codes.device)
        for name, tensor, top in (("codes", codes, levels - 1), ("zeros", zeros, levels)):
            values = tensor.float()
            _require(values == values.round().clamp(0, top), f"{op}: {name} must be whole numbers from 0 to {top}")
        unpacked = _side_by_side(codes).to(torch.uint8), scales, _side_by_side(zeros).to(dtype)
        return cls._packed(op, kind, size, shape, dtype, *unpacked)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedWeight":
        """The weight that was saved under `prefix`, such as "layers.0.weight.", on the device of its codes."""
        shape, kind, group_size, dtype = _read_header(state[f"{prefix}_extra_state"])
        weight = cls(shape, kind, group_size, dtype=dtype, device=state[f"{prefix}codes"].device)
        weight.load_state_dict({name: state[prefix + name] for name in ("codes", "scales", "_extra_state")})
        return weight

    @classmethod
    def _packed(
        cls, op: str, kind: str, size: int, shape: torch.Size, dtype: torch.dtype, *unpacked: Any
    ) -> "QuantizedWeight":
        weight = cls(shape, kind, size or None, dtype=dtype, device="meta")
        if kind == "fp8":
            weight.codes, weight.scales = pack_fp8(size, *unpacked)
            largest = weight.dequantize()
        else:
            weight.codes, weight.scales = pack_integers(kind, size, *unpacked)
            # The kernels also decode the codes that pad a weight, and hold bfloat16 scales at 64 times their size.
            largest = unpacked[1] * (2 ** BITS[kind] if dtype == torch.float16 else 256)
        _require(largest.isfinite(), f"{op}: the weight is too large to be quantised in {dtype}")
        return weight

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self) -> Tensor:
        """The values that the products multiply by."""
        values = dequantize(self.codes, self.scales, *self._layout()).to(self.dtype)
        return values if len(self.shape) == 2 else values.unflatten(1, self.shape[::2]).transpose(0, 1)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":
        if requires_grad:
            raise RuntimeError("a quantised weight has no gradient: train the original, then quantise it again")
        self.requires_grad = False
        return self

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.kind!r}, group_size={self.group_size}, dtype={self.dtype}"

    def get_extra_state(self) -> Tensor:
        header = [FORMAT_VERSION, KINDS.index(self.kind), self.group_size or 0, _STORED_DTYPES.index(self.dtype)]
        return torch.tensor([*header, *self.shape], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if self.kind != "fp8":
            self.dtype = self.scales.dtype  # which `assign=True` may have changed

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        header = state.get(f"{prefix}_extra_state")
        own = (self.shape, self.kind, self.group_size)
        if header is not None and (saved := _read_header(header)[:3]) != own:
            raise ValueError(f"{prefix or 'QuantizedWeight'}: expected shape, kind and group size {own}, got {saved}")
        super()._load_from_state_dict(state, prefix, *arguments)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        self.dtype = convert(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(convert, recurse)

    def _layout(self) -> tuple[str, int, int, int]:
        """The kind, group size, K and N of the packed matrix."""
        columns = self.shape[-1] * (self.shape[0] if len(self.shape) == 3 else 1)
        return self.kind, self.group_size or 0, self.shape[-2], columns


torch.serialization.add_safe_globals([QuantizedWeight])


def dequantize(codes: Tensor, scales: Tensor, kind: str, group_size: int, k: int, n: int) -> Tensor:
    """[K, N], in float32 for fp8."""
    if kind == "fp8":
        return decode_fp8(*unpack_fp8(k, n, codes, scales), 32)
    return decode_integers(*unpack_integers(kind, group_size, k, n, codes, scales), group_size)


def _side_by_side(matrices: Tensor) -> Tensor:
    """Columns are quantised on their own, so a stack [G, K, N] is packed as one matrix [K, G * N]."""
    return matrices if matrices.dim() == 2 else matrices.transpose(0, 1).flatten(1)


def _require(condition: Tensor, message: str) -> None:
    if not condition.is_meta and not condition.all():
        raise ValueError(message)


def _check_format(op: str, name: str, like: Tensor, kind: object, group_size: object) -> int:
    """Returns the group size as the packed format has it."""
    if like.dim() not in (2, 3):
        raise ValueError(f"{op}: {name} must have shape [K, N] or [G, K, N], got {list(like.shape)}")
    if kind not in KINDS:
        raise ValueError(f"{op}: kind must be one of {KINDS}, got {kind!r}")
    if group_size is None or (type(group_size) is int and group_size in (*GROUP_SIZES, -1, like.shape[-2] or -1)):
        return group_size if group_size in GROUP_SIZES else 0  # type: ignore[return-value]
    raise ValueError(
        f"{op}: group_size must be 32, 64, 128, or None (or -1, or K) for a whole column, got {group_size!r}"
    )


def _read_header(header: Tensor) -> tuple[tuple[int, ...], str, int | None, torch.dtype]:
    fields = header.tolist() if header.dtype == torch.int64 and header.dim() == 1 else []
    if fields and fields[0] > FORMAT_VERSION:
        raise ValueError(f"this quantised weight has format version {fields[0]}; upgrade fusedops to open it")
    if len(fields) not in (6, 7) or fields[0] < 1 or fields[1] not in range(3) or fields[3] not in range(4):
        raise ValueError(f"a quantised weight's _extra_state must be the int64 header that was saved, got {header}")
    return tuple(fields[4:]), KINDS[fields[1]], fields[2] or None, _STORED_DTYPES[fields[3]]
