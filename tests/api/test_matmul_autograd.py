"""Derivatives of the dense products, in every form that PyTorch takes them."""

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import CASES, DTYPES, Case
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import ops
from ops._matmul.accuracy import assert_gradients_accurate
from ops._matmul.operator import fused_matmul
from ops._matmul.spec import Problem


def eager_prelu(a, b, bias, alpha):
    z = a @ b + bias
    return torch.where(z > 0, z, alpha * z)


def leaves(case, device="cpu"):
    return [tensor.requires_grad_() for tensor in case.build(device)[:4]]


@pytest.mark.parametrize("case", [case for case in CASES if case.k], ids=str)
def test_gradients_of_the_shared_cases(case, any_device):
    assert_gradients_accurate(fused_matmul, case.build(any_device))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(8192, 768, 520), (32008, 512, 128), (1031, 1027, 479)], ids=str)
def test_gradients_of_large_layers(dtype, shape):
    assert_gradients_accurate(fused_matmul, Case(*shape, dtype, float32_terms=True).build("cuda"))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "c_shape", "options"),
    [
        *(
            ((3, 4), (4, 2), (2,), {"activation": name})
            for name in ("none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")
        ),
        ((2, 3, 4), (4, 2), (3, 1), {"activation": "prelu", "scale": 0.5, "beta": -2.0}),
        ((2, 3, 4), (4, 2), (), {"activation": "prelu", "transposed_out": True}),
        ((4,), (4, 2), (2,), {"activation": "prelu"}),
        ((4,), (3, 4, 2), (3, 2), {"activation": "prelu"}),
        ((2, 1, 2, 3), (2, 3, 2), (1, 2, 2), {"activation": "prelu"}),
    ],
)
def test_gradcheck_and_gradgradcheck(a_shape, b_shape, c_shape, options):
    shapes = (a_shape, b_shape, 2, 2, c_shape)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(a, b, bias, alpha, c):
        return fused_matmul(*Problem(a, b, bias, alpha if options["activation"] == "prelu" else None, c, **options))

    assert gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("slope", "expected"),
    [
        (-2, ([-2, -2, 1], [4], [-3], [-1])),
        (0, ([0, 0, 1], [2], [1], [-1])),
        (0.25, ([0.25, 0.25, 1], [1.75], [1.5], [-1])),
    ],
)
def test_negative_and_zero_slopes(any_device, dtype, slope, expected):
    values = ([[-1], [0], [2]], [[1]], [0], [slope])
    operands = [torch.tensor(x, dtype=dtype, device=any_device, requires_grad=True) for x in values]
    ops.matmul_prelu(*operands).sum().backward()
    assert tuple(x.grad.flatten().tolist() for x in operands) == expected


def test_a_single_column_over_many_rows(device):
    a, b, bias = (torch.ones(shape, device=device, requires_grad=True) for shape in ((13824, 400), (400, 1), 1))
    ops.matmul(a, b, bias).sum().backward()
    assert (a.grad == 1).all() and (b.grad == 13824).all() and bias.grad.item() == 13824


@pytest.mark.parametrize("wanted", range(4))
@pytest.mark.parametrize("leading", [(), (6,), (2, 3)], ids=str)
def test_one_gradient_alone(any_device, wanted, leading):
    operands = [torch.randn(shape).to(any_device) for shape in ((*leading, 8), (8, 40), 40, 40)]
    ops.matmul_prelu(*operands)
    leaf = operands[wanted].requires_grad_()
    found, expected = (torch.autograd.grad(f(*operands).square().sum(), leaf) for f in (ops.matmul_prelu, eager_prelu))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_scattered_inputs_and_gradients(any_device, activation):
    a, b, bias = (torch.randn(shape).to(any_device).requires_grad_() for shape in ((2, 3, 4, 5), (5, 6), 6))
    grad = torch.randn(4, 2, 3, 6).to(any_device).permute(1, 2, 0, 3).transpose(0, 1)
    for view in (a.transpose(0, 1), a.transpose(0, 1).contiguous()):
        z = view @ b + bias
        outs = (ops.matmul(view, b, bias, activation=activation), F.silu(z) if activation else z)
        found, expected = (torch.autograd.grad(out, (view, b, bias), grad) for out in outs)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [2, 50], ids=["few positions", "many positions"])
def test_gradients_have_their_operands_layout(any_device, rows):
    for case in (Case(rows, 12, 9), Case(rows, 12, 9, a_layout="col", a_batch=(3,), transposed_out=True)):
        problem = case.build(any_device)
        operands = [x.requires_grad_() for x in problem[:2]]
        out = fused_matmul(*problem)
        grads = torch.autograd.grad(out, operands, torch.ones_like(out))
        assert [grad.stride() for grad in grads] == [x.stride() for x in operands]


@pytest.mark.parametrize("frozen", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("activation", ["prelu", "sigmoid", "gelu"])
def test_no_more_is_kept_than_eager_keeps(any_device, frozen, activation):
    a, b, bias, alpha = (x.requires_grad_(i not in frozen) for i, x in enumerate(Case(16, 12, 8).build(any_device)[:4]))

    def kept_bytes(forward):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            forward()
        return sum(sizes)

    if activation == "prelu":
        pair = (lambda: ops.matmul_prelu(a, b, bias, alpha), lambda: F.prelu(torch.addmm(bias, a, b), alpha))
    else:
        pair = (lambda: ops.matmul(a, b, bias, activation=activation), lambda: getattr(F, activation)(bias.addmm(a, b)))
    assert 0 < kept_bytes(pair[0]) <= kept_bytes(pair[1])


@pytest.mark.parametrize("a_batch", [(), (2,)], ids=str)
def test_the_result_may_be_changed_in_place(any_device, a_batch):
    operands = leaves(Case(5, 4, 3, a_batch=a_batch), any_device)
    found, expected = (
        torch.autograd.grad(f(*operands).mul_(-2).sum(), operands) for f in (ops.matmul_prelu, eager_prelu)
    )
    torch.testing.assert_close(found, expected)
    ops.matmul(*operands[:3]).relu_().sum().backward()


def test_a_gradient_penalty(any_device):
    operands = leaves(Case(6, 5, 4), any_device)

    def penalty_gradients(function):
        grads = torch.autograd.grad(function(*operands).square().sum(), operands, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), operands)

    torch.testing.assert_close(
        penalty_gradients(ops.matmul_prelu), penalty_gradients(eager_prelu), rtol=1e-4, atol=1e-3
    )


def test_forward_mode(any_device):
    operands = Case(6, 5, 4).build(any_device)[:4]
    ops.matmul_prelu(*operands)
    with forward_ad.dual_level(), torch.no_grad():
        duals = [forward_ad.make_dual(x, torch.randn_like(x)) for x in operands]
        found, expected = (forward_ad.unpack_dual(f(*duals)).tangent for f in (ops.matmul_prelu, eager_prelu))
    torch.testing.assert_close(found, expected)


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda *x: f(*x).square().sum(), (0, 1, 2, 3)),
    "jacrev": lambda f: torch.func.jacrev(f, (0, 1, 2, 3)),
    "jacfwd": lambda f: torch.func.jacfwd(f, (0, 1, 2, 3)),
    "hessian": lambda f: torch.func.hessian(lambda *x: f(*x).square().sum(), (1, 3)),
    "grad of grad": lambda f: torch.func.grad(lambda *x: torch.func.grad(lambda *y: f(*y).square().sum(), 1)(*x).sum()),
    "per-sample gradients": lambda f: torch.vmap(
        torch.func.grad(lambda *x: f(*x).sum(), (1, 2, 3)), (0, None, None, None)
    ),
    "vjp": lambda f: lambda *x: torch.func.vjp(f, *x)[1](x[0].new_ones(3, 5)),
    "vectorize": lambda f: lambda *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vectorize forward": lambda f: (
        lambda *x: torch.autograd.functional.jacobian(f, x, False, False, True, "forward-mode")
    ),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(any_device, name):
    operands = Case(3, 5, 4).build(any_device)[:4]
    ops.matmul_prelu(*operands)
    found, expected = (TRANSFORMS[name](function)(*operands) for function in (ops.matmul_prelu, eager_prelu))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3, 4), (4, 5)), ((4,), (4, 5)), ((4,), (2, 4, 5)), ((3, 4), (2, 4, 5))]
)
@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (3,), (4,), (0, 1, 2, 3, 4)], ids=str)
def test_vmap_and_its_gradients(any_device, a_shape, b_shape, mapped):
    axes = tuple(-1 if index in mapped else None for index in range(5))
    shapes = (a_shape, b_shape, (5,), (5,), (5,))
    tensors = [
        torch.randn(shape + (6,) * (index in mapped)).to(any_device).requires_grad_()
        for index, shape in enumerate(shapes)
    ]
    found = torch.vmap(lambda *x: fused_matmul(*Problem(*x, "prelu", beta=2.0)), axes)(*tensors)
    expected = torch.vmap(lambda a, b, bias, alpha, c: eager_prelu(a, b, bias + 2 * c, alpha), axes)(*tensors)
    for results in [(found, expected), [torch.autograd.grad(out.sum(), tensors) for out in (found, expected)]]:
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(any_device, reentrant):
    operands = leaves(Case(6, 4, 4), any_device)

    def block(a, b, bias, alpha):
        return ops.matmul_sigmoid(ops.matmul_prelu(a, b, bias, alpha), b)

    expected = torch.autograd.grad(block(*operands).sum(), operands)
    checkpoint(block, *operands, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(tuple(x.grad for x in operands), expected)


def test_grad_scaler_sees_overflow_and_then_trains(any_device):
    a, *parameters = leaves(Case(16, 8, 13), any_device)
    optimizer = torch.optim.SGD(parameters, lr=0.05)
    scaler = torch.amp.GradScaler(any_device.type, init_scale=2.0**28)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(any_device.type, torch.float16):
            loss = ops.matmul_prelu(a, *parameters).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0] > losses[-1] * 1.2
    assert all(x.grad.dtype == torch.float32 and x.isfinite().all() for x in parameters)
