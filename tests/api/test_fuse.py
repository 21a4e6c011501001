import copy
import inspect
import io
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from ops import planner


class FusedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.name().startswith("fusedops::fused_matmul")
        return op(*args, **kwargs or {})


def fused_calls(function, *inputs):
    with FusedCalls() as calls:
        function(*inputs)
    return calls.count


def assert_same(model, fused, *inputs, calls):
    outcomes = []
    for candidate in (model, fused):
        torch.manual_seed(1)
        out = candidate(*inputs)
        gradients = torch.autograd.grad(out.square().sum(), list(candidate.parameters()), allow_unused=True)
        outcomes.append((out, gradients))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert fused_calls(fused, *inputs) == calls


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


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


class Derived(Net):
    @torch.enable_grad()
    def forward(self, x):
        return self.head(torch.sigmoid(self.stack[0](super().forward(x))))

    def head(self, x):
        return self.stack[1](x).tanh()


# Bodies of forward(self, x), and how many products each runs fused.
STRAIGHT = {
    "return self.prelu(self.a(x))": 1,
    "x = self.a(x); x = self.relu(x); x = self.b(x); return self.relu(x)": 2,
    "x = self.a(x); return self.b(F.leaky_relu(x, -0.5)).sigmoid_() + 1": 2,
    "h = self.a(x); u = self.function(h); h = self.b(u); v = F.silu(h); return u * v": 2,
    "return F.prelu(self.a(x), self.prelu.weight) - F.gelu(self.stack[-1](x))": 2,
    "y = F.relu(self.a(x)) * 2; z = y; y += x; return F.dropout(z[:, 1:], training=self.training)": 1,
    "y = x + 0; size = y.shape; y.unsqueeze_(0); return torch.relu(self.a(x)).view(size) * (-2) ** x.dim()": 1,
    "return F.gelu(self.a(x), approximate='tanh') + F.elu(self.b(x))": 0,
    "z = self.a(x); return F.relu(z) + z": 0,
    "z = self.a(x); y = torch.tanh(z); return y + z": 0,
    "z = self.a(x); y = torch.tanh(z); z += y; return y": 0,
    "z = self.a(x); self.relu(z); return z": 0,
}
BRANCHING = {
    "for layer in self.stack:\n    x = F.relu(layer(x))\nreturn x": 2,
    "for i, layer in enumerate(self.stack[:-1]):\n    x = layer(x)\n    x = self.relu(x)\nreturn x": 1,
    "for i in range(2):\n    x = self.stack[i](x).relu()\nreturn x": 2,
    "for layer in self.mixed:\n    x = layer(x)\nreturn x": 1,
    "if x.sum() > 1e9:\n    return x\nreturn sum([torch.tanh(f(x)) for f in self.stack])": 2,
    "for layer in self.mixed:\n    x = layer(x)\nreturn layer(x)": 0,
    "z = x\nfor _ in range(2):\n    y = z\n    z = self.a(y)\n    x = F.relu(z)\nreturn x": 0,
    "for _ in range(2):\n    z = self.a(x)\n    x = F.relu(z)\n    if len(x):\n        break\n    z = x\nreturn z": 0,
    "late = lambda: z\nz = self.a(x)\ny = F.relu(z)\nreturn y + late()": 0,
    "z = self.a(x)\nreturn F.relu(z) + locals()['z']": 0,
    "z = self.a(x)\nreturn F.relu(z) if len(x) > 99 else z": 0,
    "z = self.a(x)\nself.kept = z\nreturn F.relu(z)": 0,
}


def written(body, folder):
    """A model with that forward: from a file, or with no folder from a string, as at a prompt."""
    text = f"class Written(Parts):\n    def forward(self, x):\n{textwrap.indent(body, ' ' * 8)}\n"
    path = folder / "written.py" if folder else "<stdin>"
    if folder:
        path.write_text(text)
    names = {"Parts": Parts, "torch": torch, "F": F, "__name__": "written"}
    exec(compile(text, str(path), "exec"), names)
    return names["Written"]()


@pytest.mark.parametrize(("body", "calls"), (STRAIGHT | BRANCHING).items())
@pytest.mark.parametrize("has_source", [True, False])
def test_hand_written_forward(body, calls, has_source, tmp_path):
    model = written(body, tmp_path if has_source else None)
    assert_same(model, ops.fuse(model), torch.randn(5, 6), calls=calls if has_source or body in STRAIGHT else 0)


def test_an_edited_file_is_not_believed(tmp_path):
    model = written("if len(x):\n    return F.relu(self.a(x)) * 2", tmp_path)
    (tmp_path / "written.py").write_text((tmp_path / "written.py").read_text().replace("* 2", "* 3"))
    assert_same(model, ops.fuse(model), torch.randn(5, 6), calls=0)
    assert "no up-to-date source" in ops.fusion_report(model).skipped["a"]


def test_flags_arguments_and_side_effects_stay_live(device):
    model, x = Net().to(device), torch.randn(5, 6, device=device)
    fused = ops.fuse(model)
    assert_same(model, fused, x, calls=2)
    assert_same(model.eval(), fused.eval(), x, x.abs(), calls=2)
    torch.testing.assert_close(fused.latest, model.latest)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)


def test_decorators_super_and_other_methods():
    model = Derived()
    fused = ops.fuse(model)
    assert_same(model, fused, torch.randn(5, 6), calls=2)
    with torch.no_grad():
        assert fused(torch.randn(5, 6)).requires_grad


@pytest.mark.parametrize(
    "activation", [prelu(1), prelu(7), nn.LeakyReLU(0.2), nn.ReLU(), nn.Sigmoid(), nn.Tanh()], ids=str
)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(4, 7), (3, 4)), (nn.Conv1d(4, 7, 1), (2, 4, 9)), (nn.Conv2d(4, 7, 1), (2, 4, 3, 5))],
    ids=["linear", "conv1d", "conv2d"],
)
def test_sequential(layer, shape, activation, device):
    model = copy.deepcopy(nn.Sequential(nn.Sequential(layer, activation), nn.Flatten())).to(device)
    assert_same(model, ops.fuse(model), torch.randn(shape, device=device), calls=1)


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (2, 4, 1, 1), (2, 4, 5, 1), (1, 4, 1, 5)])
def test_convolutions_keep_their_memory_format(shape, input_format, weight_format, device):
    model = nn.Sequential(nn.Conv2d(4, 7, 1), prelu(7)).to(device, memory_format=weight_format)
    fused, x = ops.fuse(model), torch.randn(shape, device=device).contiguous(memory_format=input_format)
    assert_same(model, fused, x, calls=1)
    for form in (torch.contiguous_format, torch.channels_last):
        assert fused(x).is_contiguous(memory_format=form) == model(x).is_contiguous(memory_format=form)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(4, 4), (2, 4, 4)), (nn.Conv1d(4, 4, 1), (4, 4))])
def test_slopes_on_another_axis_are_noticed_at_run_time(layer, shape):
    model = nn.Sequential(layer, prelu(4))
    assert_same(model, ops.fuse(model), torch.randn(shape), calls=0)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, out: out + 1)
    return module


@pytest.mark.parametrize(
    ("layer", "activation", "reason"),
    [
        (hooked(nn.Linear(4, 4)), nn.ReLU(), "hooks"),
        (nn.Linear(4, 4), hooked(nn.ReLU()), "ReLU has hooks"),
        (prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5), nn.ReLU(), "hooks"),
        (parametrizations.weight_norm(nn.Linear(4, 4)), nn.ReLU(), "subclass"),
        (nn.Linear(4, 5), prelu(4), "another axis"),
        (nn.Linear(4, 4), nn.ELU(), "no activation"),
        (nn.Conv1d(4, 4, 3), nn.ReLU(), "not 1x1"),
        (nn.Conv1d(4, 4, 1, stride=2), nn.ReLU(), "stride"),
        (nn.Conv1d(4, 4, 1, padding=1), nn.ReLU(), "padding"),
        (nn.Conv1d(4, 4, 1, groups=2), nn.ReLU(), "groups"),
    ],
)
def test_what_is_left_alone(layer, activation, reason):
    model = nn.Sequential(layer, activation)
    assert_same(model, ops.fuse(model), torch.randn(2, 4, 4), calls=0)
    assert reason in ops.fusion_report(model).skipped["0"]


def test_report(tmp_path):
    model = written("z = self.a(x); return F.relu(z) + z + self.relu(self.b(x))", tmp_path)
    report = ops.fusion_report(model)
    assert report.fused == {"b": "ReLU"} and "used elsewhere" in report.skipped["a"]
    assert "fused    b + ReLU" in str(report) and ops.fusion_report(ops.fuse(model)) == report
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        ops.fuse(F.relu)


def test_later_changes_are_followed():
    model, x = Net(), torch.randn(5, 6)
    fused = ops.fuse(model)
    hooked(model.a), hooked(fused.a)
    assert_same(model, fused, x, calls=1)
    model.b = fused.b = nn.Identity()
    assert_same(model, fused, x, calls=0)


def test_a_closure_over_a_module_is_not_separated_from_it():
    inner = Net()
    inner.function = lambda x: x * inner.training
    fused = ops.fuse(nn.Sequential(inner, nn.Linear(6, 6), nn.ReLU())).eval()
    assert fused[0].function(1) == 0 and fused_calls(fused, torch.randn(5, 6)) == 1


def test_same_parameters_and_the_original_untouched():
    model = nn.Sequential(Net(), nn.BatchNorm1d(6), nn.Linear(6, 2), nn.Sigmoid())
    fused = ops.fuse(model).eval()
    assert all(ours is theirs for ours, theirs in zip(fused.parameters(), model.parameters(), strict=True))
    assert list(fused.state_dict()) == list(model.state_dict()) and isinstance(fused[0], Net)
    fused.load_state_dict(model.state_dict()), model.load_state_dict(fused.state_dict())
    assert all(module.training for module in model.modules()) and fused_calls(model, torch.randn(5, 6)) == 0


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, ops.fuse])
def test_copies_stay_fused(clone):
    model = nn.Sequential(Net(), nn.Linear(6, 2), nn.Sigmoid())
    assert_same(model, clone(ops.fuse(model)), torch.randn(5, 6), calls=3)


def test_autocast(device):
    model, x = Net().to(device).eval(), torch.randn(5, 6, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(ops.fuse(model)(x), model(x), rtol=0.05, atol=0.05)


def test_compiles_whole_and_stays_fused():
    graphs = []
    model = nn.Sequential(nn.Conv1d(3, 2, 1), prelu(2), nn.Flatten(), Net()).eval()
    compiled = torch.compile(ops.fuse(model), fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for rows in (5, 9):
        x = torch.randn(rows, 3, 3)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.fusedops") == 3


@pytest.mark.cuda
def test_convolutions_follow_cudnns_tf32_switch():
    model = nn.Sequential(nn.Conv1d(128, 128, 1, bias=False), nn.ReLU()).cuda()
    model[0].weight.data = torch.eye(128, device="cuda").unsqueeze(-1)
    fused, x = ops.fuse(model), torch.full((2, 128, 512), 2049.0, device="cuda")
    assert (fused(x) == 2049).all() and planner.last_plan()[0].startswith("float32")
    torch.backends.cudnn.allow_tf32 = True
    fused(x)
    assert planner.last_plan()[0].startswith("tf32")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_see_the_original():
    model, x = nn.Sequential(Block(), nn.Linear(6, 2), nn.Sigmoid()), torch.randn(5, 6)
    for convert in (torch.jit.script, torch.fx.symbolic_trace):
        torch.testing.assert_close(convert(ops.fuse(model))(x), model(x))


class Block(Parts):
    def forward(self, x):
        return self.prelu(self.a(x))


def test_a_traced_model_can_be_fused_and_saved():
    model, x = torch.fx.symbolic_trace(Block()), torch.randn(5, 6)
    assert_same(model, ops.fuse(model), x, calls=1)
    torch.testing.assert_close(pickled(ops.fuse(model))(x), model(x))
