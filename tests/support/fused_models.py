"""Small models for the tests of ops.fuse, and ways to see what they run."""

import copy
import textwrap
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from ops._native.backends import SERVING


class FusedCalls(TorchDispatchMode):
    count = 0  # a chain counts as its layers
    chains = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_chain = op.name().startswith("fusedops::fused_mlp")
        self.chains += is_chain
        self.count += sum(x is not None for x in args[2::5]) if is_chain else op.namespace == "fusedops"
        return op(*args, **kwargs or {})


def fused_calls(function, *inputs):
    with FusedCalls() as calls:
        function(*inputs)
    return calls.count


def fused_copy(model):
    return ops.fuse(copy.deepcopy(model))


def outcome(model, *inputs):
    torch.manual_seed(1)
    with nullcontext() if inputs[0].is_cuda or "cpu" in SERVING else FusedCalls():  # a mode gets our ops on the CPU too
        out = model(*inputs)
    return out, torch.autograd.grad(out.square().sum(), list(model.parameters()), allow_unused=True)


def assert_same(model, fused, *inputs, calls):
    torch.testing.assert_close(outcome(fused, *inputs), outcome(model, *inputs), rtol=1e-4, atol=1e-4)
    assert fused_calls(fused, *inputs) == calls


def assert_fusing_keeps_results(model, *inputs, calls):
    expected = outcome(model, *inputs)
    assert ops.fuse(model) is model
    torch.testing.assert_close(outcome(model, *inputs), expected, rtol=1e-4, atol=1e-4)
    assert fused_calls(model, *inputs) == calls


def prelu(count):
    module = nn.PReLU(count)
    nn.init.uniform_(module.weight, -1.3, 1.3)
    return module


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6, bias=False)
        self.prelu, self.relu, self.function = prelu(6), nn.ReLU(inplace=True), torch.tanh
        self.stack = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.mixed = nn.ModuleList([nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)])


class Net(Parts):
    __gain = 2

    def forward(self, x, mask=None):
        x = self.prelu(self.a(x))
        if mask is not None:
            x = x * mask
        x = self.b(x)
        x = F.relu(x)
        self.latest = x.detach()
        return F.dropout(x, 0.5, self.training) * self.__gain


def written(body, folder, parameters="x"):
    """A model with that forward: from a file, or with no folder from a string, as at a prompt."""
    text = f"class Written(Parts):\n    def forward(self, {parameters}):\n{textwrap.indent(body, ' ' * 8)}\n"
    path = folder / "written.py" if folder else "<stdin>"
    if folder:
        path.write_text(text)
    names = {"Parts": Parts, "nn": nn, "torch": torch, "F": F, "__name__": "written"}
    exec(compile(text, str(path), "exec"), names)
    return names["Written"]()
