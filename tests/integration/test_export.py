import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import ops


class Everything(nn.Module):
    """Each op, with axes of one size, so that slopes on the wrong axis would go unrefused."""

    def __init__(self):
        super().__init__()
        self.convolution = ops.fuse(nn.Sequential(nn.Conv2d(8, 8, 1), nn.PReLU(8)))
        self.linear = ops.nn.LinearPReLU(8, 8, num_parameters=8)
        self.b = nn.Parameter(torch.randn(8, 8) / 3)
        self.register_buffer("offsets", torch.tensor([1, 7], dtype=torch.int32))
        self.int4 = ops.quantize(torch.randn(8, 8), "int4")
        for slopes in (self.convolution[1].weight, self.linear.alpha):
            nn.init.uniform_(slopes, -1, 1)

    def forward(self, x):
        x = self.linear(self.convolution(x).view(-1, 8, 8))
        x = ops.matmul(x, self.b, self.linear.bias, activation="gelu", scale=0.5, c=x, beta=2.0)
        x = ops.matmul_prelu(x, self.b, None, -0.5)
        x = ops.matmul(ops.matmul_gated_silu(x, self.b, self.b.t()), self.int4)
        x = x + ops.grouped_matmul(x[0], torch.stack([self.b, -self.b]), self.offsets, activation="relu")
        return ops.add(ops.add(ops.tanh(x), ops.sigmoid(x)), 1.0) + ops.matmul_sigmoid(x, self.b)


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model, x = Everything().eval(), torch.randn(5, 8, 2, 4)
    program = torch.export.export(model, (x[:3],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    return program, x, model(x).detach()


def test_reloads_in_a_new_process(exported, tmp_path):
    program, x, expected = exported
    assert "fusedops.fused_matmul" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, expected), tmp_path / "data.pt")
    script = """
import sys, torch, ops
x, expected = torch.load(sys.argv[1] + "/data.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/model.pt2").module()(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[2])


def test_lowers_to_standard_ops_and_onnx(exported, tmp_path):
    program, x, expected = exported
    lowered = ops.lower(program)
    assert "fusedops" not in str(lowered.graph)
    torch.testing.assert_close(lowered.module()(x), expected)
    torch.onnx.export(lowered, f=tmp_path / "model.onnx", verbose=False)
    (out,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), expected, rtol=1e-4, atol=1e-4)


def test_lower_wants_a_program():
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        ops.lower(nn.Linear(2, 2))
