import copy
import pickle

import pytest
import torch
from torch import nn

import ops

# Each of our modules, the PyTorch model that it stands for, and an input's shape.
MODULES = {
    "linear": (
        lambda **kw: ops.nn.LinearPReLU(13, 8, num_parameters=8, init=-0.5, **kw),
        lambda: nn.Sequential(nn.Linear(13, 8), nn.PReLU(8, -0.5)),
        (5, 13),
    ),
    "sigmoid": (
        lambda **kw: ops.nn.LinearSigmoid(13, 8, bias=False, **kw),
        lambda: nn.Sequential(nn.Linear(13, 8, bias=False), nn.Sigmoid()),
        (2, 5, 13),
    ),
    "conv1d": (
        lambda **kw: ops.nn.Conv1dPReLU(13, 8, **kw),
        lambda: nn.Sequential(nn.Conv1d(13, 8, 1), nn.PReLU()),
        (2, 13, 9),
    ),
    "conv2d": (
        lambda **kw: ops.nn.Conv2dPReLU(13, 8, num_parameters=8, **kw),
        lambda: nn.Sequential(nn.Conv2d(13, 8, 1), nn.PReLU(8)),
        (2, 13, 3, 4),
    ),
    "conv3x3": (
        lambda **kw: ops.nn.Conv2dPReLU(13, 8, 3, 2, padding=1, num_parameters=8, **kw),
        lambda: nn.Sequential(nn.Conv2d(13, 8, 3, 2, padding=1), nn.PReLU(8)),
        (2, 13, 5, 4),
    ),
    "lone linear": (lambda **kw: ops.nn.Linear(13, 8, **kw), lambda: nn.Linear(13, 8), (2, 5, 13)),
    "lone prelu": (lambda **kw: ops.nn.PReLU(5, -0.5, **kw), lambda: nn.PReLU(5, -0.5), (2, 5, 13)),
}
each_module = pytest.mark.parametrize(("ours", "theirs", "shape"), MODULES.values(), ids=MODULES)


def seeded(make):
    torch.manual_seed(3)
    return make()


@each_module
def test_same_initial_state_results_and_gradients(ours, theirs, shape, any_device, small_calls_fused):
    device = any_device
    ours, theirs = seeded(ours).to(device), seeded(theirs).to(device)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict()), theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape, device=device, requires_grad=True)
    outs = [model(x) for model in (ours, theirs)]
    grads = [
        torch.autograd.grad(y.square().sum(), [x, *m.parameters()]) for y, m in zip(outs, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert outs[0].is_contiguous()


@each_module
def test_meta_device_conversion_and_copies(ours, theirs, shape):
    module = ours(device="meta")
    assert module(torch.empty(shape, device="meta")).shape == theirs()(torch.empty(shape)).shape
    seeded(module.to_empty(device="cpu").reset_parameters)
    x = torch.randn(shape, dtype=torch.float64)
    expected = seeded(theirs).double()(x)
    for clone in (module.double(), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(clone(x), expected)


@pytest.mark.parametrize(
    ("module", "shape", "slopes"),
    [
        (ops.nn.LinearPReLU(3, 3, num_parameters=3), (2, 3, 3), (3,)),
        (ops.nn.LinearPReLU(3, 3, num_parameters=3), (3,), (3,)),
        (ops.nn.Conv1dPReLU(3, 3, num_parameters=3), (3, 3), (3, 1)),
        (ops.nn.Conv2dPReLU(3, 3, num_parameters=3), (3, 3, 3), (3, 1, 1)),
    ],
)
def test_slopes_follow_the_outputs_with_or_without_hooks(module, shape, slopes):
    nn.init.uniform_(module.alpha, -1, 1)
    x, seen = torch.randn(shape), []
    z = module[0](x)
    expected = torch.where(z > 0, z, z * module.alpha.view(slopes))
    torch.testing.assert_close(module(x), expected)
    with module[0].register_forward_hook(lambda *arguments: seen.append(arguments[2])):
        torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(seen, [z])
    torch.testing.assert_close(torch.fx.symbolic_trace(module)(x), expected)


def test_the_report_knows_our_modules():
    model = nn.Sequential(ops.nn.LinearSigmoid(4, 8), ops.nn.Conv1dPReLU(8, 2))
    for _ in range(2):
        assert ops.fusion_report(model).fused == {"0.0": "Sigmoid", "1.0": "PReLU"}
        assert type(ops.fuse(model)[0]) is ops.nn.LinearSigmoid


def test_bad_input():
    with pytest.raises(ValueError, match="num_parameters must be 1 or 8"):
        ops.nn.LinearPReLU(4, 8, num_parameters=4)
    with pytest.raises(ValueError, match="Conv1dPReLU: input must have 2 or 3 axes"):
        ops.nn.Conv1dPReLU(4, 8)(torch.ones(2, 2, 4, 4))
    with pytest.raises(ValueError, match="LinearSigmoid"):
        ops.nn.LinearSigmoid(4, 8)(torch.ones(2, 5))


UNUSUAL_INPUTS = {
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
    "nested": lambda x: torch.nested.nested_tensor([x, x[:2]]),
    "sparse": torch.Tensor.to_sparse,
    "complex": lambda x: torch.complex(x, -x),
    "subclass": lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
    "vector": lambda x: x[0],
    "number": lambda x: x[0, 0],
    "empty": lambda x: x[:0],
    "float64": torch.Tensor.double,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("convert", UNUSUAL_INPUTS.values(), ids=UNUSUAL_INPUTS)
def test_a_module_takes_whatever_pytorchs_take(convert, any_device):
    x = convert(torch.randn(4, 6, device=any_device))
    for ours, theirs in [
        (ops.nn.Linear(6, 3), nn.Linear(6, 3)),
        (ops.nn.PReLU(), nn.PReLU()),
        (ops.nn.LinearPReLU(6, 3), nn.Sequential(nn.Linear(6, 3), nn.PReLU())),
        (ops.nn.LinearSigmoid(6, 3), nn.Sequential(nn.Linear(6, 3), nn.Sigmoid())),
        (ops.nn.Conv1dPReLU(4, 3), nn.Sequential(nn.Conv1d(4, 3, 1), nn.PReLU())),
    ]:
        theirs.load_state_dict(ours.state_dict())
        try:
            expected = theirs.to(any_device, x.dtype)(input=x)
        except (RuntimeError, ValueError, IndexError):
            continue
        found = ours.to(any_device, x.dtype)(input=x)
        assert type(found) is type(expected)
        torch.testing.assert_close(*(y.unbind() if y.is_nested else y for y in (found, expected)), atol=2e-3, rtol=0)
