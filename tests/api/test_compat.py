"""What each private name of PyTorch's must do. A new torch that changes one fails here first."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from ops._core import compat


def observed(question, run):
    """The answer to `question(x)` inside a function that `run` is given."""
    answers = []
    run(lambda x: (answers.append(question(x)), x * 2)[1])
    return answers[0]


def inside(context):
    def run(function):
        with context():
            function(torch.ones(2))

    return run


WATCHERS = {
    "dispatch mode": inside(lambda: FlopCounterMode(display=False)),
    "function mode": inside(lambda: torch.device("cpu")),
    "fake tensors": inside(FakeTensorMode),
    "vmap": lambda function: torch.vmap(function)(torch.ones(2)),
    "old vmap": lambda function: torch._vmap_internals._vmap(function)(torch.ones(2)),
    "subclass": lambda function: function(torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {}))),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_whoever_watches_a_call_is_noticed(name):
    assert not observed(compat.is_plain_eager, WATCHERS[name])
    assert not observed(lambda x: compat.are_plain_operands(x, x, None, None), WATCHERS[name])
    assert observed(lambda _: compat.is_transformed(), WATCHERS[name]) == ("vmap" in name)
    assert observed(lambda _: compat.is_func_transforming(), WATCHERS[name]) == (name == "vmap")
    assert compat.is_plain_eager(torch.ones(2), None, 1.0, "relu")


def test_what_needs_the_dispatcher():
    x, weight = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    assert compat.needs_no_dispatch(False, x, x) and not compat.needs_no_dispatch(True, x)
    assert not compat.needs_no_dispatch(False, x, weight)
    with torch.no_grad():
        assert compat.needs_no_dispatch(False, x, weight)
    with forward_ad.dual_level():
        assert compat.is_forward_ad_on() and not compat.needs_no_dispatch(False, x)
    with torch.autocast("cpu"):
        assert compat.is_autocast_on() and not compat.needs_no_dispatch(False, x)
        with compat.autocast_off():
            assert not compat.is_autocast_on()
    with compat.below_autograd():
        assert not (weight * 2).requires_grad


def test_the_engine_tells_which_gradients_it_wants():
    def backward(ctx, grad):
        answers.append((compat.wants_every_gradient(), *(compat.will_use_gradient(n) for n, _ in ctx.next_functions)))
        assert compat.is_in_backward() and type(ctx.next_functions[0][0]) is compat.LeafNode
        return grad, grad

    add = compat.autograd_apply("Add", forward=lambda _, x, y: x + y, backward=backward)
    answers, (x, y) = [], (torch.ones((), requires_grad=True) for _ in range(2))
    add(x, y * 2).backward()
    add(x, y * 2).backward(inputs=[y])
    torch.autograd.grad(add(x, y * 2), x)
    assert answers == [(True, True, True), (False, False, True), (False, True, False)]
    assert not compat.is_in_backward()


def test_a_tensor_that_outlives_its_transform_is_unwrapped():
    leaked = observed(lambda x: x, lambda function: torch.func.grad(function)(torch.ones(())))
    (unwrapped, other) = compat.without_dead_wrappers((leaked, None))
    assert unwrapped is not leaked and unwrapped == 1 and other is None


def test_autocasts_cache_is_shared_and_ends_with_the_region(device):
    weight = torch.nn.Parameter(torch.ones(3, 2, device=device))
    with torch.autocast(device.type, torch.bfloat16):
        cast = compat.autocast_cached(weight, torch.bfloat16)
        assert cast.dtype == torch.bfloat16 and cast.requires_grad
        assert compat.autocast_cached(weight, torch.bfloat16).data_ptr() == cast.data_ptr()
    with torch.autocast(device.type, torch.bfloat16):
        assert compat.autocast_cached(weight, torch.bfloat16).data_ptr() != cast.data_ptr()


def test_device_indices():
    assert [compat.cuda_device_index(x, optional=True) for x in (torch.device("cuda:1"), 2)] == [1, 2]


def test_views_and_strides():
    x = torch.tensor([[-1.0, -1], [2, -2]])
    assert compat.view_base(x.t()) is x and compat.view_base(compat.unsafe_view(x, (4,))) is None
    assert compat.elementwise_strides(x.t(), x.t()) == (1, 2)
    assert compat.broadcasting_prelu(x, torch.tensor([1.0, 3])).tolist() == [[-1, -3], [2, -6]]
    assert torch.equal(compat.native_function(torch.ops.aten.neg.default)(x), -x)
    with FakeTensorMode():
        assert isinstance(torch.ones(2), compat.TRACING_TENSORS)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_noticed(kind):
    layer = torch.nn.Linear(2, 2)
    on_all = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")
    for register in (getattr(layer, f"register_{kind}_hook"), on_all):
        with register(lambda *_: None):
            assert compat.is_watched(layer)
        assert not compat.is_watched(layer)


def test_the_parts_of_a_module():
    layer, x = torch.nn.Conv1d(2, 1, 3, padding=1, padding_mode="reflect"), torch.randn(1, 2, 5)
    assert compat.parameter(layer, "weight") is compat.stored(layer, "weight") is layer.weight
    assert compat.stored(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)), "weight") is None
    assert list(compat.submodules(torch.nn.Sequential(layer, layer)).values()) == [layer, layer]
    torch.testing.assert_close(compat.convolve_without_bias(layer, x) + layer.bias, layer(x))


def test_a_function_is_hidden_from_dynamo():
    graphs = []
    hidden = compat.hidden_from_dynamo(lambda x: x + 1)
    caller = torch.compiler.disable(lambda x: hidden(x), recursive=False)
    torch.compile(lambda x: caller(x), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert not graphs


def test_no_other_module_uses_a_private_name():
    """The benchmark's peers are PyTorch's private ops themselves."""
    package = Path(compat.__file__).parents[1]
    private = re.compile(r"\b(torch|forward_ad|nn)(\.\w+)*\._[a-zA-Z]\w*|from torch\S* import _\w+")
    sources = [path for path in package.rglob("*.py") if path.name != "compat.py" and "bench" not in path.parts]
    assert [(path.name, match[0]) for path in sources for match in private.finditer(path.read_text())] == []
