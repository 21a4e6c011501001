"""ops.fuse on hand-written methods: what it reads in their source, and when it leaves a class alone."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from fused_models import FusedCalls, Net, assert_fusing_keeps_results, assert_same, fused_calls, fused_copy, written
from torch import nn

import ops
from ops._mlp import chain

pytestmark = pytest.mark.usefixtures("small_calls_fused")


class Derived(Net):
    @torch.enable_grad()
    def forward(self, x):
        return self.head(torch.sigmoid(self.stack[0](super().forward(x))))

    def head(self, x):
        return self.stack[1](x).tanh()


# Bodies of forward(self, x), and how many products each runs fused.
BODIES = {
    "return self.prelu(self.a(x))": 1,
    "x = self.a(x); x = self.relu(x); x = self.b(x); return self.relu(x)": 2,
    "x = self.a(x); return self.b(F.leaky_relu(x, -0.5)).sigmoid_() + 1": 2,
    "h = self.a(x); u = self.function(h); h = self.b(u); v = F.silu(h); return u * v": 2,
    "return F.prelu(self.a(x), self.prelu.weight) - F.gelu(self.stack[-1](x))": 2,
    "y = F.relu(self.a(x)) * 2; z = y; y += x; return F.dropout(z[:, 1:], training=self.training)": 1,
    "y = x + 0; size = y.shape; y.unsqueeze_(0); return torch.relu(self.a(x)).view(size) * (-2) ** x.dim()": 1,
    "return F.gelu(self.a(x), approximate='tanh') + F.elu(self.b(x))": 1,
    "z = self.a(x); return F.relu(z) + z": 0,
    "z = self.a(x); y = torch.tanh(z); return y + z": 0,
    "z = self.a(x); y = torch.tanh(z); z += y; return y": 0,
    "z = self.a(x); self.relu(z); return z": 0,
    "for layer in self.stack:\n    x = F.relu(layer(x))\nreturn x": 2,
    "for i, layer in enumerate(self.stack[:-1]):\n    x = layer(x)\n    x = self.relu(x)\nreturn x": 1,
    "for i in range(2):\n    x = self.stack[i](x).relu()\nreturn x": 2,
    "for layer in self.mixed:\n    x = layer(x)\nreturn x": 1,
    "for i in range(0, len(self.mixed)):\n    x = self.mixed[i](x)\nreturn x": 1,
    "for i in range(3):\n    x = self.mixed[i](x)\nreturn x * i": 0,
    "for i in range(len(x) - 4):\n    z = self.stack[i](x)\n    x = F.leaky_relu(z, i + 0.5)\nreturn self.b(x)": 1,
    "for i, f in enumerate(self.stack):\n    x = F.relu(f(x))\nreturn self.a(x) * i": 2,
    "for f in self.stack:\n    x = F.prelu(f(x), x[0])\nreturn x": 2,
    "y = F.relu(self.a(x * 2))\nx = self.stack[0](torch.tanh(self.b(y)))\nreturn x + y": 2,
    "x = F.relu(self.a(x))\nx = F.prelu(self.b(x), weight=x[0])\nreturn torch.exp(x)": 2,
    "if len(x):\n    pass\nreturn self.b(self.relu(self.a(x)))": 1,
    "if x.sum() > 1e9:\n    return x\nreturn sum([torch.tanh(f(x)) for f in self.stack])": 2,
    "for layer in self.mixed:\n    x = layer(x)\nreturn layer(x)": 0,
    "z = x\nfor _ in range(2):\n    y = z\n    z = self.a(y)\n    x = F.relu(z)\nreturn x": 0,
    "for _ in range(2):\n    z = self.a(x)\n    x = F.relu(z)\n    if len(x):\n        break\n    z = x\nreturn z": 0,
    "late = lambda: z\nz = self.a(x)\ny = F.relu(z)\nreturn y + late()": 0,
    "z = self.a(x)\nreturn F.relu(z) + locals()['z']": 0,
    "z = self.a(x)\nreturn F.relu(z) if len(x) > 99 else z": 0,
    "z = self.a(x)\nself.kept = z\nreturn F.relu(z)": 0,
}


@pytest.mark.parametrize(("body", "calls"), BODIES.items())
def test_hand_written_forward(body, calls, tmp_path):
    assert_fusing_keeps_results(written(body, tmp_path), torch.randn(5, 6), calls=calls)


def test_a_method_with_no_source_runs_as_written():
    model = written("return F.relu(self.a(x))", None)
    assert_fusing_keeps_results(model, torch.randn(5, 6), calls=0)
    assert "no up-to-date source" in ops.fusion_report(model).skipped["a"]


@pytest.mark.parametrize(
    ("body", "before", "after"),
    [
        ("return F.relu(self.a(x)) * 2 - y", "* 2", "* 3"),
        ("return F.relu(self.a(x)) * 2 - y", "x, y", "y, x"),
        ("return F.relu(self.a(x)) * 2 - y", "x, y", "x, *y"),
        ("return (F.relu(self.a(x)) + 1) / 0.0", "0.0", "-0.0"),
    ],
)
def test_an_edited_file_is_not_believed(body, before, after, tmp_path):
    model, path = written(body, tmp_path, "x, y"), tmp_path / "written.py"
    path.write_text(path.read_text().replace(before, after))
    inputs = torch.randn(2, 5, 6)
    expected = model(*inputs)
    assert torch.equal(ops.fuse(model)(*inputs), expected) and fused_calls(model, *inputs) == 0
    assert "no up-to-date source" in ops.fusion_report(model).skipped["a"]


def test_flags_arguments_and_side_effects_stay_live(device):
    model, x = Net().to(device), torch.randn(5, 6, device=device)
    fused = fused_copy(model)
    assert_same(model, fused, x, calls=2)
    assert_same(model.eval(), fused.eval(), x, x.abs(), calls=2)
    torch.testing.assert_close(fused.latest, model.latest)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)


def test_decorators_super_and_other_methods():
    model = Derived()
    fused = fused_copy(model)
    assert_same(model, fused, torch.randn(5, 6), calls=2)
    with torch.no_grad():
        assert fused(torch.randn(5, 6)).requires_grad


class OldStyleSuper(Net):
    def forward(self, x):
        return F.relu(self.a(super(self.__class__, self).forward(x)))


class Counting(Net):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return F.relu(self.a(x))


class Registering(Net):
    def __init_subclass__(cls):
        raise TypeError("final")


@pytest.mark.parametrize("kind", [OldStyleSuper, Counting])
def test_a_class_that_would_notice_a_subclass_is_kept(kind):
    model = kind()
    assert_fusing_keeps_results(model, torch.randn(5, 6), calls=0)
    assert type(model) is kind and kind.__name__ in ops.fusion_report(model).skipped["a"]


def test_a_class_is_not_told_of_its_stand_in():
    assert_fusing_keeps_results(Registering(), torch.randn(5, 6), calls=2)


def test_tests_of_a_layers_class_keep_their_answers(tmp_path):
    model = written("return self.a(x) * (type(self.a) is nn.Linear)", tmp_path)
    assert_fusing_keeps_results(model, torch.randn(5, 6), calls=0)
    kind = type(ops.fuse(nn.Linear(2, 2)))
    assert kind is not nn.Linear and kind == nn.Linear and kind in {nn.Linear} and kind != nn.Conv1d


# Bodies of forward(self, x), how many chains each runs, and how many layers those and the lone pairs hold.
CHAINS = {
    "for layer in self.mixed:\n    x = layer(x)\nreturn x": (1, 2),
    "for layer in self.stack:\n    x = self.prelu(layer(x))\nreturn self.b(x)": (1, 3),
    "for i in range(11):\n    x = self.stack[i % 2](x)\n    x = torch.tanh(x)\nreturn x": (2, 11),
    "x = F.relu(self.a(x))\ny = F.leaky_relu(self.b(x), 0.3)\nreturn self.a(y)": (1, 3),
    "return self.relu(self.b(F.gelu(self.a(x)))) * 2": (0, 2),
    "y = F.relu(self.a(x))\nx = F.relu(self.b(y))\nreturn x + y": (0, 2),
}


@pytest.mark.parametrize(("body", "expected"), CHAINS.items())
def test_narrow_layers_in_a_row_share_a_kernel(body, expected, device, tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "has_kernel", lambda x: True)  # elsewhere its op runs the layers one by one
    model, x = written(body, tmp_path).to(device), torch.randn(5, 6, device=device)
    assert_fusing_keeps_results(model, x, calls=expected[1])
    with FusedCalls() as calls:
        model(x)
    assert calls.chains == expected[0]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
