"""Quantised weights through the libraries that load and offload models."""

import pytest
import torch
from accelerate import cpu_offload, init_empty_weights, load_checkpoint_and_dispatch
from safetensors.torch import load_model, save_file
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

import ops


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = weight, nn.Parameter(torch.randn(32))

    def forward(self, x):
        return ops.matmul_gated_silu(ops.matmul(x, self.weight, self.bias), self.weight, self.weight)


def model(make_weight):
    return nn.Sequential(Layer(make_weight()), Layer(make_weight()))


@pytest.fixture(params=["int4", "fp8"])
def saved(request, tmp_path):
    """A model, the file of its state, and a function that makes a blank one."""
    original = model(lambda: ops.quantize(torch.randn(32, 32) / 6, request.param))
    save_file(original.state_dict(), path := str(tmp_path / "model.safetensors"))
    return original, path, lambda: model(lambda: ops.QuantizedWeight((32, 32), request.param))


def assert_same(loaded, original):
    x = torch.randn(3, 32)
    assert all(torch.equal(loaded(x), original(x)) for _ in range(2))


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("device_map", [{"": "cpu"}, {"0": "cpu", "1": "disk"}], ids=["cpu", "disk"])
def test_accelerate_loads_and_dispatches(saved, tmp_path, device_map, offload_buffers):
    original, path, make_blank = saved
    with init_empty_weights(include_buffers=offload_buffers):
        blank = make_blank()
    options = {"offload_folder": tmp_path / "offload", "offload_buffers": offload_buffers}
    assert_same(load_checkpoint_and_dispatch(blank, path, device_map, **options), original)


def test_safetensors_loads_and_accelerate_offloads(saved):
    original, path, make_blank = saved
    load_model(blank := make_blank(), path)
    assert_same(cpu_offload(blank, torch.device("cpu"), offload_buffers=True), original)


class Pretrained(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = model(lambda: ops.QuantizedWeight((32, 32), "int8"))
        self.post_init()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("device_map", [None, {"layers.0": "cpu", "layers.1": "disk"}], ids=["whole", "disk"])
def test_transformers_saves_and_loads(tmp_path, device_map):
    original = Pretrained(PretrainedConfig())
    original.layers = model(lambda: ops.quantize(torch.randn(32, 32) / 6, "int8"))
    original.save_pretrained(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    assert not any(buffer.is_meta for buffer in loaded.buffers())
    assert_same(loaded, original)
