"""The packed weight, and the ways to make one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, check_operand, check_tensor
from .._matmul.spec import PackedWeight
from .codes import dequantize, encode, integers_in_float16
from .packing import BITS, GROUP_SIZES, KINDS, group_count, matrix_shape, pack, packed_shapes, unpack_integers
from .product import bypass, multiply

FORMAT_VERSION = 1
HEADER = "_extra_state"
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def quantize(b: Tensor, kind: str, group_size: int | None = 128) -> "QuantizedWeight":
    """Rounds b, [K, N] or [G, K, N], to "int4", "int8" or "fp8". The result serves as b in the products.

    Each run of `group_size` values along K (32, 64, 128, or None for a whole column) gets its own scale.
    """
    check_tensor("quantize", "b", b)
    check_operand("quantize", "b", b, FLOAT_DTYPES, b.device)
    size = _check_format("quantize", "b", b, kind, group_size)
    values = _side_by_side(b.detach())
    _require(values.isfinite(), "quantize: b must be finite, but it has a NaN or an infinity")
    weight = QuantizedWeight._packed("quantize", kind, size, b.shape, b.dtype, *encode(values, kind, size))
    weight.requires_grad = b.requires_grad and torch.is_grad_enabled()
    return weight


class QuantizedWeight(PackedWeight):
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
        self.shape, self.kind, self._dtype = tuple(like.shape), kind, like.dtype
        # Whether it was made from a tensor that wanted a gradient. If so, backward passes refuse to run.
        self.requires_grad = False
        code_shape, scale_shape = packed_shapes(*self._layout())
        self.register_buffer("codes", torch.zeros(code_shape, dtype=torch.uint8, device=device))
        scale_dtype = torch.int32 if kind == "fp8" else like.dtype
        self.register_buffer("scales", torch.zeros(scale_shape, dtype=scale_dtype, device=device))
        self._register_header()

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
        for name, values in (("codes", codes.float()), ("zeros", zeros.float())):
            hint = f"; after adding 1 to GPTQ's, take them modulo {levels}" if name == "zeros" else ""
            is_valid = values == values.round().clamp(0, levels - 1)
            _require(is_valid, f"{op}: {name} must be whole numbers from 0 to {levels - 1}{hint}")
        unpacked = _side_by_side(codes).to(torch.uint8), scales, _side_by_side(zeros).to(dtype)
        return cls._packed(op, kind, size, shape, dtype, *unpacked)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedWeight":
        """The weight that was saved under `prefix`, such as "layers.0.weight.", on the device of its codes."""
        header, codes, scales = (state[prefix + name] for name in (HEADER, "codes", "scales"))
        shape, kind, group_size, dtype = _read_header(header)
        # Nothing is allocated on the header's word alone.
        expected = packed_shapes(kind, group_size or 0, *matrix_shape(shape))
        if (found := (tuple(codes.shape), tuple(scales.shape))) != expected:
            raise ValueError(
                f"{prefix or 'QuantizedWeight'}: the header describes a {kind} weight {list(shape)}, whose codes and "
                f"scales have shapes {expected}, got {found}"
            )
        weight = cls(shape, kind, group_size, dtype=dtype, device=codes.device)
        weight.load_state_dict({HEADER: header, "codes": codes, "scales": scales})
        return weight

    @classmethod
    def _packed(
        cls, op: str, kind: str, size: int, shape: torch.Size, dtype: torch.dtype, *unpacked: Any
    ) -> "QuantizedWeight":
        weight = cls(shape, kind, size or None, dtype=dtype, device="meta")
        weight.codes, weight.scales = pack(kind, size, *unpacked)
        weight._register_header()
        if kind == "fp8":
            _require(weight.dequantize().isfinite(), f"{op}: the weight is too large to be quantised in {dtype}")
        else:
            _check_scales(op, kind, unpacked[1], dtype)
        return weight

    @property
    def dtype(self) -> torch.dtype:
        """Loaders may replace the scales of an integer weight by those of another dtype."""
        return self._dtype if self.kind == "fp8" else self._buffers["scales"].dtype  # type: ignore[union-attr]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def forward(self) -> tuple[Any, Any]:
        """The codes and scales. The products ask here, since offloaders fetch a module's tensors around this method."""
        return self._buffers["codes"], self._buffers["scales"]

    bypass, multiply = bypass, staticmethod(multiply)

    def dequantize(self) -> Tensor:
        """The values that the products multiply by."""
        return dequantize(*self.forward(), self.kind, self.group_size or 0, self.shape).to(self.dtype)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":
        if requires_grad:
            raise RuntimeError("a quantised weight has no gradient: train the original, then quantise it again")
        self.requires_grad = False
        return self

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.kind!r}, group_size={self.group_size}, dtype={self.dtype}"

    def get_extra_state(self) -> Tensor:
        header = [FORMAT_VERSION, KINDS.index(self.kind), self.group_size or 0, FLOAT_DTYPES.index(self.dtype)]
        return torch.tensor([*header, *self.shape], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._check_header(state)
        if self.get_buffer(HEADER).is_meta:  # transformers loads it by this method alone
            self.register_buffer(HEADER, state)

    def _check_header(self, header: Tensor, prefix: str = "") -> None:
        own, saved = (self.shape, self.kind, self.group_size), _read_header(header)[:3]
        if saved != own:
            raise ValueError(f"{prefix or 'QuantizedWeight'}: expected shape, kind and group size {own}, got {saved}")

    def _register_header(self) -> None:
        """It is a buffer too, for the loaders that know nothing but parameters and buffers."""
        self.register_buffer(HEADER, self.get_extra_state().to(self.device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "dtype" in state:  # as version 0.1.0 pickled it
            self._dtype = vars(self).pop("dtype")
            self._register_header()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *arguments: Any) -> None:
        header, codes, scales = (state.get(prefix + name) for name in (HEADER, "codes", "scales"))
        if header is not None:
            self._check_header(header, prefix)
        shapes = tuple(getattr(tensor, "shape", None) for tensor in (codes, scales))
        if shapes == packed_shapes(*self._layout()) and not metadata.get("assign_to_params_buffers"):
            state[f"{prefix}codes"], state[f"{prefix}scales"] = self._ready_for(self.dtype, codes, scales)
        super()._load_from_state_dict(state, prefix, metadata, *arguments)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        dtype = convert(self.codes.new_empty(0, dtype=self.dtype)).dtype
        self.codes, self.scales = self._ready_for(dtype, self.codes, self.scales)
        self._dtype = dtype
        return super()._apply(convert, recurse)

    def _ready_for(self, dtype: torch.dtype, codes: Any, scales: Any) -> tuple[Tensor, Tensor]:
        """Codes and scales that survive a cast to `dtype`. Only float16 lacks the range of the others."""
        if dtype != torch.float16 or scales.dtype in (dtype, torch.int32) or scales.is_meta:
            return codes, scales
        kind, group_size, k, n = self._layout()
        unpacked = unpack_integers(kind, group_size, k, n, codes, scales)
        _check_scales("QuantizedWeight", kind, unpacked[1], dtype)
        return pack(kind, group_size, *integers_in_float16(kind, group_size, *unpacked))

    def _layout(self) -> tuple[str, int, int, int]:
        return self.kind, self.group_size or 0, *matrix_shape(self.shape)


torch.serialization.add_safe_globals([QuantizedWeight])


def _check_scales(op: str, kind: str, scales: Tensor, dtype: torch.dtype) -> None:
    # The kernels also decode the codes that pad a weight, and hold bfloat16 scales at 64 times their size.
    largest = scales.to(dtype) * (2 ** BITS[kind] if dtype == torch.float16 else 256)
    _require(largest.isfinite(), f"{op}: the weight is too large to be quantised in {dtype}")


def _side_by_side(matrices: Tensor) -> Tensor:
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
    is_whole = len(fields) in (6, 7) and fields[0] >= 1 and min(fields) >= 0
    if not (is_whole and fields[1] < len(KINDS) and fields[2] in (0, *GROUP_SIZES) and fields[3] < len(FLOAT_DTYPES)):
        raise ValueError(f"a quantised weight's _extra_state must be the int64 header that was saved, got {header}")
    return tuple(fields[4:]), KINDS[fields[1]], fields[2] or None, FLOAT_DTYPES[fields[3]]
