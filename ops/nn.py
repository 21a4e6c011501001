"""Layers that run on our kernels. Each takes the arguments, inputs and state_dict of the modules that it stands for."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._core.compat import is_watched, parameter, submodules
from ._model import alone, layers, stand_in
from ._model.activations import epilogue_of
from ._model.source import variant

__all__ = ["Conv1dPReLU", "Conv2dPReLU", "Linear", "LinearPReLU", "LinearSigmoid", "PReLU"]


class Linear(nn.Linear):
    """nn.Linear, whose float32 product runs on our kernels."""

    forward = variant(nn.Linear.forward, alone.linear_alone)


class PReLU(nn.PReLU):
    """nn.PReLU, in one pass over memory forwards and one backwards."""

    forward = variant(nn.PReLU.forward, alone.prelu_alone)


for _kind in (Linear, PReLU):
    stand_in.mark(_kind, frozenset([stand_in.ALONE]))


class _FusedLayer(nn.Module):
    """Stands for nn.Sequential(layer, activation)."""

    _channel_axis: ClassVar[int] = -1
    _fusedops_sites = frozenset([stand_in.SEQUENTIAL])  # for ops.fusion_report

    def __init__(self, layer: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.add_module("0", layer)
        self.add_module("1", activation)

    def __getitem__(self, index: int) -> nn.Module:
        """The layer at 0 and the activation at 1."""
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(submodules(self).values())

    def __len__(self) -> int:
        return len(submodules(self))

    @property
    def weight(self) -> Tensor:
        return parameter(self[0], "weight")

    @property
    def bias(self) -> Tensor | None:
        return parameter(self[0], "bias")

    def reset_parameters(self) -> None:
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()

    def forward(self, input: Tensor) -> Tensor:
        layer, activation = submodules(self).values()
        # Pruning, an adapter or a user's hook may have changed either.
        rank = layers.rank_of(layer)
        epilogue = epilogue_of(activation) if rank and not is_watched(layer) else None
        out = epilogue and layers.fused(input, layer, rank, epilogue, type(self).__name__, _our_ops_take)
        return self._activate(layer(input), activation) if out is None else out

    def _activate(self, z: Tensor, activation: nn.Module) -> Tensor:
        """nn.PReLU wants the channels on axis 1."""
        if not isinstance(activation, nn.PReLU) or activation.num_parameters == 1:
            return activation(z)
        axis = self._channel_axis
        if isinstance(z, torch.fx.Proxy) or z.dim() == -axis:  # there may be no batch axis
            return activation(z.unsqueeze(0).movedim(axis, 1)).movedim(1, axis).squeeze(0)
        return activation(z.movedim(axis, 1)).movedim(1, axis)


def _our_ops_take(x: Any, weight: Any, _: Any) -> bool:
    """Sparse, nested, complex and quantised tensors are left to PyTorch."""
    return all(layers.is_plain(each) or type(each).__name__ == "DTensor" for each in (x, weight))


class _FusedPReLU(_FusedLayer):
    def __init__(self, layer: Any, num_parameters: int, init: float) -> None:
        weight = layer.weight
        if num_parameters not in (1, len(weight)):
            raise ValueError(f"{type(self).__name__}: num_parameters must be 1 or {len(weight)}, got {num_parameters}")
        super().__init__(layer, nn.PReLU(num_parameters, init, weight.device, weight.dtype))

    @property
    def alpha(self) -> Tensor:
        return parameter(self[1], "weight")


class LinearPReLU(_FusedPReLU):
    """nn.Linear, then PReLU with one slope or one for each output feature, whatever the input's rank."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        num_parameters: int = 1,
        init: float = 0.25,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), num_parameters, init)


class LinearSigmoid(_FusedLayer):
    """nn.Linear, then a sigmoid."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), nn.Sigmoid())


class _ConvPReLU(_FusedPReLU):
    _layer_type: ClassVar[type[nn.Module]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 1,
        *options: Any,
        num_parameters: int = 1,
        init: float = 0.25,
        **named_options: Any,
    ) -> None:
        layer = self._layer_type(in_channels, out_channels, kernel_size, *options, **named_options)
        super().__init__(layer, num_parameters, init)


class Conv1dPReLU(_ConvPReLU):
    """nn.Conv1d, with its arguments, then PReLU, on [B, C, T] or [C, T]."""

    _layer_type, _channel_axis = nn.Conv1d, -2


class Conv2dPReLU(_ConvPReLU):
    """nn.Conv2d, with its arguments, then PReLU, on [B, C, H, W] or [C, H, W] in either memory format."""

    _layer_type, _channel_axis = nn.Conv2d, -3
