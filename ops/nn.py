"""Layers whose product, bias and activation run as one kernel.

Each has the state_dict of nn.Sequential(layer, activation), and is initialised as that would be.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._model import layers as _layers
from ._model.layers import is_watched, parameter

__all__ = ["Conv1dPReLU", "Conv2dPReLU", "LinearPReLU", "LinearSigmoid"]


class _FusedLayer(nn.Module):
    _layer_type: ClassVar[type[nn.Module]]
    _activation_type: ClassVar[type[nn.Module]] = nn.PReLU
    _channel_axis: ClassVar[int] = -1
    _product: Callable[..., Tensor]

    def __init__(self, layer: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.add_module("0", layer)
        self.add_module("1", activation)

    def __getitem__(self, index: int) -> nn.Module:
        """The layer at 0 and the activation at 1."""
        return list(self.children())[index]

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
        layer: Any
        activation: Any
        layer, activation = self._modules.values()
        replaced = type(layer) is not self._layer_type or type(activation) is not self._activation_type
        if replaced or is_watched(layer) or is_watched(activation):  # by pruning, an adapter or a user's hook
            return self._unfused(layer(input), activation)
        if self._activation_type is nn.PReLU:
            epilogue = ("prelu", parameter(activation, "weight"), 0.0)
        else:
            epilogue = ("sigmoid", None, 0.0)
        if self._channel_axis != -1 and not 0 <= input.dim() + self._channel_axis <= 1:
            rank = -self._channel_axis
            raise ValueError(f"{type(self).__name__}: input must have {rank} or {rank + 1} axes, got {input.dim()}")
        return self._product(input, parameter(layer, "weight"), parameter(layer, "bias"), epilogue, type(self).__name__)

    def _unfused(self, z: Tensor, activation: nn.Module) -> Tensor:
        """nn.PReLU wants the channels on axis 1."""
        axis = z.dim() + self._channel_axis
        if axis == 0:
            return activation(z.unsqueeze(0)).squeeze(0)
        return activation(z.movedim(axis, 1)).movedim(1, axis)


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

    _layer_type, _product = nn.Linear, staticmethod(_layers.linear)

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

    _layer_type, _activation_type, _product = nn.Linear, nn.Sigmoid, staticmethod(_layers.linear)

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
    _product = staticmethod(_layers.convolution)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,  # the third argument of nn.Conv1d is a kernel size, and must not pass for `bias`
        bias: bool = True,
        num_parameters: int = 1,
        init: float = 0.25,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layer = self._layer_type(in_channels, out_channels, 1, bias=bias, device=device, dtype=dtype)
        super().__init__(layer, num_parameters, init)


class Conv1dPReLU(_ConvPReLU):
    """nn.Conv1d of kernel size 1, then PReLU, on [B, C, T] or [C, T]."""

    _layer_type, _channel_axis = nn.Conv1d, -2


class Conv2dPReLU(_ConvPReLU):
    """nn.Conv2d of kernel size 1x1, then PReLU, on [B, C, H, W] or [C, H, W] in either memory format."""

    _layer_type, _channel_axis = nn.Conv2d, -3
