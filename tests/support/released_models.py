"""The classes inside tests/data/released, whose files version 0.1.0 wrote. The pickles name this module: keep it."""

import torch
import torch.nn.functional as F
from torch import nn

import ops


class Methods(nn.Module):
    """A pair in each place where a method can hold one."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.act = nn.PReLU(16)
        self.layers = nn.ModuleList([nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4), nn.Sigmoid()])

    def features(self, x):
        z = self.second(self.act(self.first(x)))
        return F.gelu(z)

    def forward(self, x):
        x = self.third(self.features(x)).relu()
        for layer in self.layers:
            x = layer(x)
        return x


class Inherited(Methods):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 6), nn.SiLU())
        self.last = nn.Linear(6, 2)

    def forward(self, x):
        return F.leaky_relu(self.last(self.head(super().forward(x))), 0.2)


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = ops.fuse(nn.Sequential(nn.Linear(8, 32), nn.PReLU(32)))
        self.weight, self.experts = nn.Parameter(torch.randn(32, 32) / 6), nn.Parameter(torch.randn(2, 32, 32) / 6)
        self.bias = nn.Parameter(torch.randn(32))
        self.packed = ops.quantize(torch.randn(32, 8) / 6, "int8", 32)
        self.register_buffer("offsets", torch.tensor([2, 5], dtype=torch.int32))
        self.register_buffer("rows", torch.tensor([4, 0, 1, 1, 3]))

    def forward(self, x):
        weight, experts, bias = self.weight, self.experts, self.bias
        x = ops.matmul_prelu(ops.matmul_prelu(self.layer(x), weight, bias, bias), weight, None, 0.25)
        x = ops.matmul(ops.matmul_sigmoid(x, weight), weight, bias, activation="gelu", scale=0.5, c=x, beta=2.0)
        x = ops.matmul_gated_silu(x, weight, weight.t())
        x = ops.grouped_matmul(x, experts, self.offsets, bias, activation="tanh")
        x = ops.grouped_matmul(x, experts, self.offsets, activation="silu", b_up=experts.mT, row_index=self.rows)
        x = ops.matmul_prelu(x, self.packed, bias[:8], 0.5)
        return ops.add(ops.add(ops.tanh(x), ops.sigmoid(x)), 1.0)
