"""The example's swapped blocks, in a tiny random Llama so that nothing is downloaded."""

import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")


def test_swapped_blocks_follow_the_original():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/llama_mlp.py"))
    sizes = {"hidden_size": 64, "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, initializer_range=0.1, **sizes)
    ).eval()
    tokens, originals = torch.arange(20)[None], [layer.mlp for layer in model.model.layers]
    expected = model(tokens).logits
    for kind, least, most in ((None, 0, 1e-5), ("int8", 1e-4, 0.03), ("fp8", 0.005, 0.15), ("int4", 0.02, 0.4)):
        for layer, mlp in zip(model.model.layers, originals, strict=True):
            layer.mlp = example["FusedMLP"](mlp, kind, 32)
        assert least <= (model(tokens).logits - expected).norm() / expected.norm() < most
