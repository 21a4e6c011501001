import copy
import inspect
import io
import textwrap
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from ops import planner
from ops._mlp import chain
from ops._model import host_time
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


@pytest.fixture(autouse=True)
def _exact_convolutions_and_small_calls_fused(monkeypatch):
    monkeypatch.setattr(host_time, "FEWEST_ELEMENTS", 0)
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


def written(body, folder, parameters="x"):
    """A model with that forward: from a file, or with no folder from a string, as at a prompt."""
    text = f"class Written(Parts):\n    def forward(self, {parameters}):\n{textwrap.indent(body, ' ' * 8)}\n"
    path = folder / "written.py" if folder else "<stdin>"
    if folder:
        path.write_text(text)
    names = {"Parts": Parts, "nn": nn, "torch": torch, "F": F, "__name__": "written"}
    exec(compile(text, str(path), "exec"), names)
    return names["Written"]()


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
    assert_fusing_keeps_results(model, torch.randn(shape, device=device), calls=1)


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (2, 4, 1, 1), (2, 4, 5, 1), (1, 4, 1, 5)])
def test_convolutions_keep_their_memory_format(shape, input_format, weight_format, native_device):
    device = native_device
    model = nn.Sequential(nn.Conv2d(4, 7, 1), prelu(7)).to(device, memory_format=weight_format)
    fused, x = fused_copy(model), torch.randn(shape, device=device).contiguous(memory_format=input_format)
    assert_same(model, fused, x, calls=1)
    for form in (torch.contiguous_format, torch.channels_last):
        assert fused(x).is_contiguous(memory_format=form) == model(x).is_contiguous(memory_format=form)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(4, 4), (2, 4, 4)), (nn.Conv1d(4, 4, 1), (4, 4))])
def test_slopes_on_another_axis_are_noticed_at_run_time(layer, shape):
    model = nn.Sequential(layer, prelu(4))
    assert_fusing_keeps_results(model, torch.randn(shape), calls=0)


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
    assert_fusing_keeps_results(model, torch.randn(2, 4, 4), calls=0)
    assert reason in ops.fusion_report(model).skipped["0"]


def test_later_changes_are_followed():
    model, x = Net(), torch.randn(5, 6)
    fused = fused_copy(model)
    hooked(model.a), hooked(fused.a)
    assert_same(model, fused, x, calls=1)
    model.b = fused.b = nn.Identity()
    assert_same(model, fused, x, calls=0)


def test_closures_hooks_and_handles_stay_attached():
    model, x, seen = Net(), torch.randn(5, 6), []
    model.steps = [lambda: model.training]
    model.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    handle = model.a.register_forward_hook(lambda *_: setattr(model, "was_called", True))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert not ops.fuse(model).eval().steps[0]()
    assert fused_calls(model, x) == 1 and model.was_called
    handle.remove()
    assert fused_calls(ops.fuse(model), x) == 2
    model.load_state_dict(model.state_dict())
    assert seen == [model] and list(model.state_dict()) == keys
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))


def test_a_sequential_keeps_its_own_order():
    class Backwards(nn.Sequential):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    model = Backwards(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU())
    assert_fusing_keeps_results(model, torch.randn(3, 4), calls=1)


@pytest.mark.parametrize("kind", [nn.Linear, nn.ReLU])
def test_a_patched_class_is_respected(kind, monkeypatch):
    monkeypatch.setattr(kind, "forward", lambda self, x, forward=kind.forward: forward(self, x) + 1)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh(), nn.Linear(4, 4), nn.ReLU())
    assert_fusing_keeps_results(model, torch.randn(2, 4, 4), calls=0)
    assert "patched" in ops.fusion_report(model).skipped["2"]


def test_lazy_layers_are_fused_once_they_have_run():
    model, x = ops.fuse(nn.Sequential(nn.LazyLinear(4), nn.ReLU())), torch.randn(3, 5)
    assert "lazy" in ops.fusion_report(model).skipped["0"] and fused_calls(model, x) == 0
    assert_fusing_keeps_results(model, x, calls=1)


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


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled, ops.fuse])
def test_copies_stay_fused(clone):
    model = nn.Sequential(Net(), nn.Linear(6, 2), nn.Sigmoid())
    assert_same(model, clone(fused_copy(model)), torch.randn(5, 6), calls=3)


def test_on_the_cpu_an_eager_call_is_pytorchs_own():
    model, x = Net().eval(), torch.randn(5, 6)
    expected = model(x)
    out = ops.fuse(model)(x)
    assert torch.equal(out, expected) and out.grad_fn.next_functions[0][0].name().startswith("Relu")


def test_autocast(any_device):
    device = any_device
    model, x = Net().to(device).eval(), torch.randn(5, 6, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(fused_copy(model)(x), model(x), rtol=0.05, atol=0.05)


def test_compiles_whole_and_stays_fused():
    graphs = []
    model = nn.Sequential(nn.Conv1d(3, 2, 1), prelu(2), nn.Flatten(), Net()).eval()
    compiled = torch.compile(
        fused_copy(model), fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for rows in (5, 9):
        x = torch.randn(rows, 3, 3)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.fusedops") == 3


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [3, 128])
def test_a_fused_convolution_never_uses_tf32(channels):
    torch.backends.cudnn.allow_tf32 = True
    model = nn.Sequential(nn.Conv1d(channels, channels, 1, bias=False), nn.ReLU()).cuda()
    model[0].weight.data = torch.eye(channels, device="cuda").unsqueeze(-1)
    x = torch.full((2, channels, 512), 2049.0, device="cuda")
    assert (ops.fuse(model)(x) == 2049).all() and planner.last_plan()[0].startswith("float32")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_see_the_original():
    model, x = nn.Sequential(Block(), nn.Linear(6, 2), nn.Sigmoid()), torch.randn(5, 6)
    for convert in (getattr(torch.jit, "script", copy.copy), torch.fx.symbolic_trace):  # torch 2.16 has no TorchScript
        torch.testing.assert_close(convert(fused_copy(model))(x), model(x))


class Block(Parts):
    def forward(self, x):
        return self.prelu(self.a(x))


def test_a_traced_model_runs_as_written_and_can_be_saved():
    model, x = torch.fx.symbolic_trace(Block()), torch.randn(5, 6)
    assert_fusing_keeps_results(model, x, calls=0)
    torch.testing.assert_close(pickled(model)(x), model(x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(6, 5), (2, 3, 6)), (prelu(3), (2, 3, 6)), (prelu(1), (7, 2))],
    ids=str,
)
def test_lone_layers_run_on_our_kernels(layer, shape, native_device):
    model, x = copy.deepcopy(layer).to(native_device), torch.randn(shape, device=native_device)
    assert_fusing_keeps_results(hooked(model), x, calls=1)
    assert list(ops.fusion_report(model).fused) == [""] and fused_calls(pickled(ops.fuse(layer)).to(x.device), x) == 1


@pytest.mark.parametrize("layer", [nn.Linear(6, 6), prelu(6)], ids=str)
def test_a_parametrisation_that_comes_later_is_computed_once_a_call(layer, native_device):
    model, x = ops.fuse(copy.deepcopy(layer)).to(native_device), torch.randn(4, 6, device=native_device)
    parametrize.register_parametrization(model, "weight", identity := nn.Identity())
    calls = []
    identity.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(model(x).cpu(), layer(x.cpu()))
    assert len(calls) == 1


def test_lone_half_precision_products_are_left_alone(native_device):
    model, x = ops.fuse(nn.Linear(6, 5, device=native_device)), torch.randn(4, 6, device=native_device)
    with torch.autocast(native_device.type, torch.bfloat16):
        assert fused_calls(model, x) == 0
    assert fused_calls(model.bfloat16(), x.bfloat16()) == 0 and "bfloat16" in ops.fusion_report(model).skipped[""]


@pytest.mark.parametrize("activation", [prelu(4), prelu(1), nn.LeakyReLU(0.2, inplace=True)], ids=str)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(2, 4, 3, padding="same", padding_mode="circular"), (2, 2, 9)),
        (nn.Conv2d(2, 4, 3, stride=2, groups=2, bias=False), (2, 2, 7, 5)),
        (nn.Conv3d(2, 4, 1), (1, 2, 3, 3, 2)),
        (nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, dilation=2), (2, 2, 3, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_convolutions_bias_moves_into_its_prelu(layer, shape, activation, native_device):
    model = copy.deepcopy(nn.Sequential(layer, activation)).to(native_device)
    assert_fusing_keeps_results(model, torch.randn(shape, device=native_device), calls=1)
    assert list(ops.fusion_report(model).fused) == ["0"]


@pytest.mark.parametrize(
    ("name", "calls"), [("gelu", 1), ("gelu_new", 1), ("gelu_pytorch_tanh", 1), ("silu", 1), ("quick_gelu", 0)]
)
def test_hugging_faces_activations_and_conv1d(name, calls, device):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 6)
    nn.init.normal_(layer.weight)
    model, x = nn.Sequential(layer, activation).to(device), torch.randn(2, 3, 6, device=device)
    assert_fusing_keeps_results(model, x, calls=calls or int(x.is_cuda))
    assert_same(model, pickled(model), x, calls=calls or int(x.is_cuda))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ((nn.Linear(4, 4), nn.ReLU()), (2, 3)),
        ((nn.Linear(4, 4),), (2, 3)),
        ((prelu(4),), (2, 3)),
        ((nn.Conv1d(4, 4, 1), nn.ReLU()), (2, 3, 5)),
        ((nn.Conv1d(4, 4, 1), nn.ReLU()), (2, 2, 4, 5)),
        ((nn.Conv1d(4, 4, 3), prelu(4)), (2, 3, 5)),
    ],
)
def test_a_shape_error_is_pytorchs_and_names_the_layer(layers, shape, any_device):
    model = nn.Sequential(nn.Identity(), nn.Sequential(*copy.deepcopy(layers))).to(any_device)
    x = torch.ones(shape, device=any_device)
    with pytest.raises(RuntimeError) as expected:
        model(x)
    with pytest.raises(RuntimeError) as found:
        ops.fuse(model)(x)
    assert str(found.value) == f"1.0: {expected.value}"


def test_the_report_tells_what_is_fused_now(tmp_path):
    model = written("z = self.a(x); return F.relu(z) + z + self.relu(self.b(x)) @ x.t()", tmp_path)
    assert not ops.fusion_report(model).fused and "not been called" in ops.fusion_report(model).skipped["b"]
    report = ops.fusion_report(ops.fuse(model))
    assert report.fused == {"b": "ReLU"} and "used elsewhere" in report.skipped["a"]
    assert "multiplies matrices" in report.skipped[""]
    assert all(text in str(report) for text in ("fused    b + ReLU", "ops.enable()", "on the CPU"))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        ops.fuse(F.relu)


def test_the_report_knows_the_encoders_fast_path(native_device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=native_device)
    model, x = ops.fuse(nn.TransformerEncoder(layer, 1)), torch.randn(2, 3, 8, device=native_device)
    assert list(ops.fusion_report(model).fused) == ["layers.0.linear1", "layers.0.linear2"]
    assert fused_calls(model, x) == 2
    report = ops.fusion_report(model.eval())
    assert not report.fused and "fast path" in report.skipped["layers.0.linear1"]
    assert "layers.0.self_attn" in report.skipped and "ops.enable()" in str(report)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "layers",
    [(nn.PReLU(),), (nn.Conv1d(64, 64, 1), nn.Tanh()), (nn.Linear(64, 256),), (nn.Linear(64, 256), nn.Tanh())],
    ids=["prelu", "1x1", "linear", "pair"],
)
def test_a_small_call_is_left_to_pytorch(layers, monkeypatch):
    monkeypatch.undo()
    model = ops.fuse(nn.Sequential(*layers)).cuda()
    for batch in (1, 8192):
        node = model(torch.randn(batch, 64, 64, device="cuda")).grad_fn
        while "View" in type(node).__name__ or "Transpose" in type(node).__name__:
            node = node.next_functions[0][0]
        assert isinstance(node, torch.autograd.function.BackwardCFunction) == (batch > 1)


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


def test_a_chain_ends_at_a_hook_and_names_a_layer_that_does_not_fit(device, monkeypatch):
    monkeypatch.setattr(chain, "has_kernel", lambda x: True)
    pairs = [(nn.Linear(6, 6), nn.Dropout(0.0), nn.Tanh(), nn.Linear(6, 6), nn.ReLU()) for _ in range(2)]
    model, x = nn.Sequential(*pairs[0], hooked(nn.Identity()), *pairs[1]).to(device), torch.randn(5, 6, device=device)
    assert_fusing_keeps_results(model, x, calls=4)
    model[9].weight = nn.Parameter(torch.ones(6, 5, device=device))
    with pytest.raises(RuntimeError, match=r"^9: (addmm: )?mat1 and mat2"):
        model(x)


@pytest.mark.cuda
def test_a_pinn_is_left_to_pytorch():
    model = ops.fuse(nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))).cuda()
    x, t = (torch.rand(64, 1, device="cuda", requires_grad=True) for _ in range(2))
    assert type(model(torch.cat([x, t], 1) * 2 - 1).grad_fn).__name__.startswith("Addmm")
    assert type(model(torch.cat([x, t], 1).detach()).grad_fn).__name__.startswith("FusedMlp")
