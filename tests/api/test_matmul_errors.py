"""Bad input raises an error that names the op, the argument, what was expected and what arrived."""

import pytest
import torch
from matmul_cases import Case, assert_accurate

import ops

# Each row changes one argument of a good call with a [4, 8] and b [8, 3] in float32.
MISTAKES = [
    ("a", lambda a: a.tolist(), TypeError, "a must be a tensor, got list"),
    ("a", lambda a: a.long(), TypeError, "a must have dtype torch.float16 or .*, got torch.int64"),
    ("a", lambda a: a[0, 0], ValueError, r"a must have shape \[..., K\], got \[\]"),
    ("a", lambda a: a.cpu().to_sparse(), TypeError, "a must be a dense tensor, got torch.sparse_coo"),
    ("a", lambda a: torch.nested.nested_tensor([a], layout=torch.jagged), TypeError, "a must be a dense tensor"),
    ("b", lambda b: None, TypeError, "b must be a tensor, got NoneType"),
    ("b", lambda b: b[1:], ValueError, r"b must have shape \[..., 8, N\] to match a of shape \[4, 8\], got \[7, 3\]"),
    ("b", lambda b: b[:, 0], ValueError, r"b must have shape .* got \[8\]"),
    ("b", lambda b: b.half(), TypeError, "b must have dtype torch.float32, got torch.float16"),
    ("b", lambda b: b.to("meta"), ValueError, "b must be on .*, got meta"),
    ("bias", lambda bias: 0.0, TypeError, "bias must be a tensor or None, got float"),
    ("bias", lambda bias: bias[:1], ValueError, r"bias must have shape \[3\].*, got \[1\]"),
    ("bias", lambda bias: bias[None], ValueError, r"bias must have shape \[3\].*, got \[1, 3\]"),
    ("bias", lambda bias: bias.half(), TypeError, "bias must have dtype torch.float32, got torch.float16"),
    ("alpha", lambda alpha: None, TypeError, "alpha must be a number or a tensor, got NoneType"),
    ("alpha", lambda alpha: "0.25", TypeError, "alpha must be a number or a tensor, got str"),
    ("alpha", lambda alpha: alpha.new_ones(4), ValueError, r"alpha must have shape \[\], \[1\] or \[3\].*, got \[4\]"),
    ("alpha", lambda alpha: alpha.int(), TypeError, "alpha must have dtype torch.float32, got torch.int32"),
    ("out_dtype", lambda _: torch.float16, TypeError, "out_dtype must be torch.float32 .*, got torch.float16"),
    ("out_dtype", lambda _: "float32", TypeError, "out_dtype must be a torch.dtype or None, got 'float32'"),
]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("name", "spoil", "error", "message"), MISTAKES, ids=[row[3][:30] for row in MISTAKES])
def test_mistakes_in_matmul_prelu(any_device, training, name, spoil, error, message):
    problem = Case(4, 3, 8).build(any_device)
    good = {key: getattr(problem, key).requires_grad_(training) for key in ("a", "b", "bias", "alpha")}
    ops.matmul_prelu(**good)
    with pytest.raises(error, match=f"^matmul_prelu: {message}"):
        ops.matmul_prelu(**{**good, name: spoil(good.get(name))})
    assert_accurate(ops.matmul_prelu(**good), problem)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda a: {"activation": "prelu"}, ValueError, "activation must be None or one of .*, got 'prelu'"),
        (lambda a: {"activation": torch.relu}, ValueError, "activation must be None or one of"),
        (lambda a: {"scale": a}, TypeError, "scale must be a number, got Tensor"),
        (lambda a: {"c": a, "beta": None}, TypeError, "beta must be a number, got NoneType"),
        (lambda a: {"c": 1.0}, TypeError, "c must be a tensor or None, got float"),
        (lambda a: {"c": a}, ValueError, r"c must broadcast to the result's shape \[4, 3\], got \[4, 8\]"),
        (lambda a: {"c": a[None, :, :3]}, ValueError, r"c must broadcast .*, got \[1, 4, 3\]"),
        (lambda a: {"c": a[:, :3].half()}, TypeError, "c must have dtype torch.float32, got torch.float16"),
    ],
)
def test_mistakes_in_matmul(any_device, options, error, message):
    a, b = Case(4, 3, 8).build(any_device)[:2]
    ops.matmul(a, b)
    with pytest.raises(error, match=f"^matmul: {message}"):
        ops.matmul(a, b, **options(a))


def test_batches_that_do_not_broadcast(any_device):
    a, b = Case(4, 3, 8, a_batch=(2,), b_batch=(5,)).build(any_device)[:2]
    ops.matmul_sigmoid(a, b[0])
    with pytest.raises(ValueError, match=r"^matmul_sigmoid: b must have batch axes .* \[2\], got \[5\]"):
        ops.matmul_sigmoid(a, b)


@pytest.mark.parametrize("index", range(4))
def test_an_operand_left_on_the_cpu(device, index):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    operands = list(Case(4, 3, 8).build(device)[:4])
    ops.matmul_prelu(*operands)
    operands[index] = operands[index].cpu()
    with pytest.raises(ValueError, match=r"^matmul_prelu: \w+ must be on "):
        ops.matmul_prelu(*operands)


@pytest.mark.parametrize("index", range(4))
def test_an_operand_whose_storage_was_freed(host, index):
    operands = Case(4, 3, 8).build()[:4]
    operands[index].untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises(ValueError, match="storage"):
        ops.matmul_prelu(*operands)
