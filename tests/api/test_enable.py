import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from host_backend import host_backend
from torch import nn

import ops
from ops import planner
from ops._cli.run import take_census
from ops._model import enable
from ops._model.enable import OVERLOADS, OVERRIDES
from ops._native import versioned
from ops._native.backends import SERVING


@pytest.fixture(params=["compiled", "python"])
def overrides(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(enable, "versioned", SimpleNamespace(library=lambda: None))
        monkeypatch.setattr(enable, "warn_once", lambda _: None)
    elif not versioned.library():
        host_backend()  # builds it


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, overrides, monkeypatch):
    """A device that ops.enable() serves, with the planner's choice of the library off."""
    if request.param == "host":
        request.getfixturevalue("host")
        monkeypatch.setattr(enable, "SERVING", {"cpu": SERVING["cpu"]})
        yield "cpu"
    else:
        with planner.force_plan("kernels"):
            yield "cuda"
    ops.disable()


@pytest.fixture
def taken():
    """Gives the names of the ops that ran on our kernels since it was last asked. Request it after `where`."""
    take_census(goes_on_counting=True)
    yield lambda: [x.op for x in take_census(goes_on_counting=True) if x.fate == "taken" for _ in range(x.calls)]
    take_census(goes_on_counting=False)


def outcome(function, *args, **kwargs):
    try:
        out = function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)
    return out, out.stride(), out.requires_grad


def assert_invisible(function):
    """`function` makes its own inputs, so that it may write to them."""
    torch.manual_seed(0)
    expected = outcome(function)
    torch.manual_seed(0)
    with ops.enable():
        found = outcome(function)
    if torch.is_tensor(expected[0]):
        assert found[1:] == expected[1:]
        scale = expected[0].nan_to_num(0, 0, 0).abs().max().item() if expected[0].numel() else 0
        torch.testing.assert_close(found[0], expected[0], equal_nan=True, rtol=1e-4, atol=1e-5 * scale)
    else:
        assert found == expected


OP_INFOS = ["mm", "bmm", "addmm", "baddbmm", "addbmm", "matmul", "einsum", "tensordot", "nn.functional.linear"]


@pytest.mark.parametrize("name", OP_INFOS)
def test_pytorchs_opinfo_inputs(name, where, taken, monkeypatch):
    pytest.importorskip("expecttest")
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)  # which this import would call
    from torch.testing._internal.common_methods_invocations import op_db

    def variants(info, sample):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        yield lambda: info.op(*args, **kwargs)
        if not isinstance(like := outcome(info.op, *args, **kwargs)[0], torch.Tensor):
            return
        if info.inplace_variant:
            yield lambda: info.inplace_variant(sample.input.clone(), *sample.args, **kwargs)
        if info.supports_out:
            for out in (like, like.new_empty(0), like.new_empty(*like.shape, 2)[..., 0], like.double()):
                yield lambda out=out: info.op(*args, **kwargs, out=out.fill_(torch.nan)).clone()

    for info in (info for info in op_db if info.name == name):
        samples = list(info.reference_inputs(where, torch.float32))
        samples += [sample.noncontiguous() for sample in samples]
        samples += [error.sample_input for error in info.error_inputs(where)] if info.error_inputs_func else []
        for sample in samples:
            for variant in variants(info, sample):
                assert_invisible(variant)
    assert taken()


class Tagged(torch.Tensor):
    pass


def nan(x):
    return torch.full_like(x, torch.nan)


# Functions of c [5, 7], a [5, 6] and b [6, 7], and whether our kernels take the product.
CALLS = {
    "scalars": (lambda c, a, b: torch.addmm(c, a, b, beta=-2, alpha=0.3), True),
    "zero beta": (lambda c, a, b: torch.addmm(nan(c), a, b, beta=0), True),
    "zero beta, bias": (lambda c, a, b: torch.addmm(nan(c[0]), a, b, beta=0.0), True),
    "zero alpha": (lambda c, a, b: torch.addmm(c, nan(a), b, alpha=0), False),
    "huge alpha": (lambda c, a, b: torch.addmm(c, a, b, alpha=1e300), False),
    "complex alpha": (lambda c, a, b: torch.addmm(c, a, b, alpha=1j), False),
    "column addend": (lambda c, a, b: torch.addmm(c[:, :1], a, b), True),
    "scalar addend": (lambda c, a, b: torch.addmm(c[0, 0], a, b), True),
    "strided bias": (lambda c, a, b: torch.addmm(c.flatten()[::5], a, b), True),
    "lazy negation": (lambda c, a, b: torch.addmm(torch._neg_view(c), torch._neg_view(a), b), True),
    "lazy negation of b": (lambda c, a, b: torch.mm(a, torch.complex(b, b).conj().imag), True),
    "batched negation": (lambda c, a, b: torch.bmm(torch._neg_view(a[None]), b[None]), True),
    "negated out": (lambda c, a, b: torch.mm(a, b, out=torch._neg_view(c)).resolve_neg(), True),
    "in place": (lambda c, a, b: c.addmm_(a, b, beta=3), True),
    "in place, batched": (lambda c, a, b: c.repeat(2, 1, 1).baddbmm_(a.expand(2, 5, 6), b.expand(2, 6, 7)), True),
    "in place, broadcast": (lambda c, a, b: c[0].addmm_(a, b), False),
    "out is the addend": (lambda c, a, b: torch.addmm(c, a, b, out=c), True),
    "transposed out": (lambda c, a, b: torch.mm(a, b, out=c.t().contiguous().t()), True),
    "out in a buffer": (lambda c, a, b: torch.mm(a[:, :3], b[:3, :4], out=c[:, 1:5])._base, True),
    "misaligned out": (lambda c, a, b: torch.mm(a[1:], b, out=c[1:])._base, True),
    "resized out": (lambda c, a, b: torch.mm(a, b, out=c.new_empty(0)), False),
    "relu": (lambda c, a, b: torch._addmm_activation(c[0], a, b), True),
    "gelu": (lambda c, a, b: torch._addmm_activation(c[0], a, b, use_gelu=True, out=nan(c)), True),
    "empty sum": (lambda c, a, b: torch.addmm(c, a[:, :0], b[:0]), False),
    "no rows": (lambda c, a, b: torch.mm(a[:0], b), False),
    "bfloat16": (lambda c, a, b: torch.mm(a.bfloat16(), b.bfloat16()), False),
    "mixed dtypes": (lambda c, a, b: torch.mm(a, b.double()), False),
    "mixed devices": (lambda c, a, b: torch.mm(a, b.cpu() if b.is_cuda else b.int()), False),
    "wrong k": (lambda c, a, b: torch.mm(a, c), False),
    "wrong rank": (lambda c, a, b: torch.mm(a[None], b[None]), False),
    "wrong addend": (lambda c, a, b: torch.addmm(a, a, b), False),
    "subclass": (lambda c, a, b: torch.mm(a.as_subclass(Tagged), b), True),
    "vmap": (lambda c, a, b: torch.vmap(torch.mm)(a[None], b[None]), True),
}


@pytest.mark.parametrize(("call", "is_taken"), CALLS.values(), ids=CALLS)
def test_only_speed_and_last_bits_change(call, is_taken, where, taken):
    assert_invisible(lambda: call(*(torch.randn(shape, device=where) for shape in ((5, 7), (5, 6), (6, 7)))))
    assert len(taken()) == is_taken


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("overrides", ["compiled"], indirect=True)  # torch lets none into a Python kernel
def test_named_tensors_keep_their_names(where):
    a, b = torch.ones(2, 3, names=("m", "k"), device=where), torch.ones(3, 4, names=("k", "n"), device=where)
    with ops.enable():
        for out in (torch.mm(a, b), torch.addmm(torch.zeros(4, device=where), a, b)):
            assert out.names == ("m", "n") and (out.rename(None) == 3).all()


def test_a_product_with_no_memory_for_its_scratch_is_pytorchs(overrides, host, monkeypatch):
    monkeypatch.setattr(enable, "SERVING", {"cpu": SERVING["cpu"]})
    monkeypatch.setattr(host, "scratch_bytes", 1 << 60)
    assert_invisible(lambda: torch.randn(3, 3) @ torch.randn(3, 3))


def test_the_census_counts_by_fate_and_op(where, taken):
    a, b = torch.ones(2, 3, device=where), torch.ones(3, 4, device=where)
    with ops.enable():
        a[:1] @ b, a @ b, a[:0] @ b, torch.bmm(a[None].double(), b[None].double())
    expected = [("empty", "mm", 1, 0, "0x3x4"), ("float64", "bmm", 1, 48, "1x2x3x4"), ("taken", "mm", 2, 72, "2x3x4")]
    assert take_census(goes_on_counting=False) == expected


def test_it_reaches_backward_passes_and_the_encoders_fast_path(where, taken):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, device=where)
    x = torch.randn(3, 5, 16, device=where)
    assert_invisible(lambda: torch.autograd.grad(model(x).square()[..., 0].sum(), model.linear1.weight)[0])
    assert {"addmm", "mm"} <= set(taken())
    with torch.no_grad():
        assert_invisible(lambda: model.eval()(x))
    assert "_addmm_activation" in taken()


def test_it_nests_and_restores_pytorch(where, taken):
    def is_on():
        taken()
        torch.mm(*torch.ones(2, 2, 2, device=where))
        return bool(taken())

    def tables():
        return [torch._C._dispatch_dump_table(name) for name in OVERLOADS]

    before = tables()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ops.enable():
            with ops.enable():
                assert is_on()
            with ops.disable():
                assert not is_on()
            assert is_on()
    assert not is_on()
    ops.enable(), ops.enable()
    with pytest.raises(KeyError), ops.enable():
        raise KeyError
    assert is_on()
    ops.disable()
    assert not is_on() and tables() == before


def test_threads_may_enable_it_while_others_multiply(where):
    a, results = torch.ones(8, 8, device=where), []

    def work():
        for _ in range(20):
            with ops.enable():
                results.append(F.linear(a, a, a[0]))
            results.append(F.linear(a.double(), a.double()).float() + 1)

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 160 and (torch.stack(results) == 9).all() and not OVERRIDES.requests


def test_dynamo_does_not_trace_the_overrides(where, taken):
    graphs = []

    @torch.compiler.disable(recursive=False)
    def product(a):
        return torch.mm(a, a)

    with ops.enable():
        compiled = torch.compile(lambda a: product(a + 1), backend=lambda graph, _: graphs.append(graph) or graph)
        assert (compiled(torch.ones(2, 2, device=where)) == 8).all()
    assert taken() == ["mm"] and len(graphs) == 1


@pytest.mark.cuda
def test_graphs_and_the_tf32_switch(overrides, taken, monkeypatch):
    a, b = torch.eye(128, device="cuda"), torch.full((128, 128), 2049.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with ops.enable(), planner.force_plan("kernels"):
        assert (a @ b == 2049).all()
        with torch.cuda.graph(graph):
            out = a @ b
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        a @ b
    assert planner.last_plan()[0].startswith("tf32") and len(taken()) == 3
    b.fill_(3)
    graph.replay()
    assert (out == 3).all()


@pytest.mark.cuda
def test_what_the_planner_gives_to_the_library_stays_pytorchs(taken):
    a = torch.randn(256, 256, device="cuda")
    expected = a @ a
    with ops.enable(), planner.force_plan("library"):
        assert torch.equal(a @ a, expected) and not taken()


PROGRAM = """
import sys, torch, ops
print(__name__, sys.argv[1:])
ops.enable() if __spec__ else ops.own_function()
a = torch.ones(64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
a @ a, a.half() @ a.half()
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["folder/program.py"], ["-m", "program"]], ids=" ".join)
def test_the_run_command_leaves_arguments_and_status_to_the_program(program, tmp_path, monkeypatch):
    folder = tmp_path if "-m" in program else tmp_path / "folder"
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(PROGRAM)
    if "-m" not in program:
        (folder / "ops.py").write_text("def own_function(): pass")
    monkeypatch.setenv("PYTHONPATH", ops.__path__[0] + "/..")
    command = [sys.executable, "-m", "ops", "run", *program, "-h", "--", "-m", "a b"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, "__main__ ['-h', '--', '-m', 'a b']\n")
    if torch.cuda.is_available() and torch.version.cuda:
        assert "our kernels" in result.stderr and "PyTorch: float16" in result.stderr
    else:
        assert result.stderr.count("ops.enable() changes nothing") == 1 and "no matrix product" in result.stderr
