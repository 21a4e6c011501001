import copy
import io

import pytest
import torch
import torch.nn.functional as F
from fused_models import (
    Net,
    Parts,
    assert_fusing_keeps_results,
    assert_same,
    fused_calls,
    fused_copy,
    prelu,
    written,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import ops
from ops import planner
from ops._mlp import chain

pytestmark = pytest.mark.usefixtures("small_calls_fused")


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


@pytest.mark.cuda
def test_a_lone_layer_trains_as_written_while_pytorch_is_on_our_kernels():
    layer, x = ops.fuse(nn.Linear(1024, 1024, device="cuda")), torch.randn(4096, 1024, device="cuda")
    fused = layer(x)
    with ops.enable():
        written = layer(x)
    assert "Addmm" in written.grad_fn.name() and "Addmm" not in fused.grad_fn.name()
    assert torch.equal(written, fused)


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
        assert (isinstance(node, torch.autograd.function.BackwardCFunction) or "Fused" in node.name()) == (batch > 1)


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
