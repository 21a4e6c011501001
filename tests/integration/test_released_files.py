"""What users stored with version 0.1.0 opens ever after. The files in tests/data/released are never written again."""

from pathlib import Path

import pytest
import torch
from torch import nn

import ops

FOLDER = Path(__file__).parents[1] / "data/released"


@pytest.mark.parametrize("name", ["sequential", "convolutions", "methods", "inherited", "modules"])
def test_a_pickled_model_opens_fused(name):
    saved = torch.load(FOLDER / "models.pt", weights_only=False)[name]
    model = saved["model"]
    torch.testing.assert_close(model(saved["input"]), saved["output"])
    assert saved["fused"].keys() <= ops.fusion_report(model).fused.keys()
    model(saved["input"]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["program", "program-decomposed"])
def test_an_exported_program_opens_runs_and_lowers(name):
    values = torch.load(FOLDER / "program-values.pt")
    program = torch.export.load(FOLDER / f"{name}.pt2")
    lowered = ops.lower(program)
    assert not any("fusedops" in str(node.target) for node in lowered.graph.nodes)
    for each in (program, lowered):
        torch.testing.assert_close(each.module()(values["input"]), values["output"])


@pytest.mark.parametrize("name", ["int4-float16", "int8-bfloat16", "fp8-bfloat16", "int8-float32"])
def test_a_quantised_weight_opens_from_a_pickle_and_a_state_dict(name):
    saved = torch.load(FOLDER / "quantized.pt", weights_only=True)[name]
    pickled = saved["weight"]
    blank = ops.QuantizedWeight(pickled.shape, pickled.kind, pickled.group_size, dtype=pickled.dtype)
    nn.ModuleDict({"weight": blank}).load_state_dict(saved["state"])
    saved_again = ops.QuantizedWeight.from_state_dict(pickled.state_dict())
    for weight in (pickled, blank, saved_again, ops.QuantizedWeight.from_state_dict(saved["state"], "weight.")):
        assert torch.equal(weight.dequantize(), saved["values"])
