"""The activation-backward kernel, which CUDA shares, on the host model and on real devices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matmul_cases import DTYPES
from wavefront_model import KERNEL_DEVICES, on_device, running_on

from ops._core.activations import ACTIVATIONS
from ops._matmul.accuracy import assert_within
from ops._matmul.cases import LAYOUTS, lay_out
from ops._matmul.epilogue_backward import _by_definition, _compute


@pytest.fixture(params=KERNEL_DEVICES)
def kernel_device(request):
    with on_device(request.param) as device:
        yield device


def check(
    device,
    shape,
    dtype,
    layout,
    *,
    grad_layout=None,
    activation="prelu",
    slopes=None,
    wanted=(1, 1, 1),
    spaced_batches=False,
):
    saved = lay_out(torch.randn(shape).to(device, dtype), layout)
    if spaced_batches:
        saved = saved.repeat_interleave(2, 0)[::2]
    grad = torch.randn(shape).to(device, dtype)
    if isinstance(grad_layout, tuple):  # the axes along which it is constant
        grad = grad.mean(grad_layout, keepdim=True).expand(shape)
    else:
        grad = lay_out(grad, grad_layout or layout)
    alpha = torch.randn(slopes or shape[-1], device=device) if activation == "prelu" else None
    saved = None if activation == "none" else saved
    dz_dtype = (wanted[0] if dtype == torch.float32 and wanted[0] in DTYPES else dtype) if wanted[0] else None
    wants_alpha = bool(wanted[2]) and alpha is not None
    options = (activation, 0.0, layout.startswith("col"))

    def run():
        return _compute(grad, saved, alpha, *options, dz_dtype, torch.float32 if wanted[1] else None, wants_alpha)

    wide = [None if tensor is None else tensor.double() for tensor in (grad, saved, alpha)]
    expected = _by_definition(*wide, *options, torch.float64, torch.float64, wants_alpha, None)
    mass = wide[0].abs() * (1 if saved is None else 1 + wide[1] ** 2) * (1 if alpha is None else 1 + wide[2].abs())
    for found, again, exact, is_wanted in zip(run(), run(), expected, (*wanted[:2], wants_alpha), strict=True):
        assert (found is not None) == bool(is_wanted)
        if is_wanted:
            assert_within(found, exact, mass.sum_to_size(exact.shape) * 2.0 ** (-20 if dtype == torch.float32 else -17))
            assert torch.equal(found, again)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(40, 24), (13, 7)])
def test_each_activation(kernel_device, shape, activation, dtype):
    check(kernel_device, shape, dtype, "row", activation=activation)


@pytest.mark.parametrize("slopes", [None, 1])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1, 1), "row"),
        ((1, 5000), "row"),
        ((70000, 1), "row"),
        ((9001, 1), "row-padded"),
        ((2000, 80), "row"),
        ((1100, 13), "row"),
        ((600, 1032), "row"),
        ((300, 301), "row"),
        ((2, 20000, 3), "col"),
        ((3, 3001, 5), "col"),
        ((200, 49, 6), "col"),
        ((50, 8, 300), "col"),
        ((40, 301, 3), "col"),
    ],
)
def test_each_way_of_dividing_the_work(kernel_device, shape, layout, slopes):
    check(kernel_device, shape, torch.bfloat16, layout, slopes=slopes)


@pytest.mark.parametrize("shape", [(3, 5, 16), (900, 3, 16), (3, 900, 16), (70, 70, 13)])
def test_batches_that_do_not_merge(kernel_device, shape):
    check(kernel_device, shape, torch.float16, "row", spaced_batches=True)


@pytest.mark.parametrize("slopes", [None, 1])
@pytest.mark.parametrize(("shape", "layout"), [((128, 80), "row"), ((32, 10), "row"), ((4, 100, 16), "col")])
def test_small_problems_take_one_launch_on_the_model(shape, layout, slopes):
    with running_on("gfx942") as model:
        check("cpu", shape, torch.float32, layout, slopes=slopes)
    assert model.launches == 2  # `check` calls twice


@settings(max_examples=150)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 5]), *[st.sampled_from([1, 3, 8, 24, 33, 136])] * 2),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
    grad_layout=st.sampled_from([None, *LAYOUTS, (0,), (1,), (2,), (0, 1, 2)]),
    slopes=st.sampled_from([None, 1]),
    wanted=st.tuples(st.sampled_from([None, *DTYPES]), st.booleans(), st.booleans()),
)
def test_any_strides_and_wanted_outputs(kernel_device, shape, dtype, layout, grad_layout, slopes, wanted):
    check(kernel_device, shape, dtype, layout, grad_layout=grad_layout, slopes=slopes, wanted=wanted)
