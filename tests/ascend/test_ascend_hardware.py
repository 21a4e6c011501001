"""What only a real NPU can show: the binding's streams, graphs, devices and formats. These have never been run."""

import pytest
import torch

import ops

pytestmark = pytest.mark.ascend
FRACTAL_NZ = 29


def operands(device="npu:0", m=64, n=64, k=64):
    """Their matmul_prelu is -k / 4 everywhere."""
    shapes_and_values = [((m, k), 1), ((k, n), -1), ((n,), 0), ((1,), 0.25)]
    return [torch.full(shape, value, dtype=torch.float16, device=device) for shape, value in shapes_and_values]


def test_launches_keep_their_place_on_a_side_stream():
    with torch.npu.stream(torch.npu.Stream()):
        a, *rest = operands()
        outs = [ops.matmul_prelu(a.fill_(value), *rest) for value in range(100)]
        assert all((out == -16 * value).all() for value, out in enumerate(outs))


def test_a_graph_replays_with_new_values():
    a, b, bias, alpha = operands()
    ops.add(ops.matmul_prelu(a, b, bias, alpha), a)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = ops.add(ops.matmul_prelu(a, b, bias, alpha), a)
    a.fill_(2), alpha.fill_(0.5)
    graph.replay()
    assert (out == -62).all()


def test_the_tensors_device_is_used():
    if torch.npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    assert (ops.matmul_prelu(*operands("npu:1")) == -16).all()
    assert torch.npu.current_device() == 0


def test_a_weight_in_a_private_format():
    import torch_npu

    torch.npu.config.allow_internal_format = True
    a, weight = (torch.randn(shape).to("npu:0", torch.float16) for shape in ((40, 72), (56, 72)))
    tiled = torch_npu.npu_format_cast(weight, FRACTAL_NZ)
    assert torch_npu.get_npu_format(tiled) == FRACTAL_NZ
    assert torch.equal(ops.matmul(a, tiled.t()), ops.matmul(a, weight.t()))


def test_an_output_of_more_than_2_to_the_31_elements():
    out = ops.matmul_prelu(*operands(m=524_289, n=4096, k=8))
    assert (out[:: 2**12] == -2).all()
    assert (ops.add(out, out)[-1] == -4).all()
