"""Writes ops/bench/exponents.npz: the exponents of operands that pretrained models meet in a training step.

It downloads GPT-2 and BERT with `transformers`, and runs on the CPU.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

SAMPLE = Path(__file__).parents[1] / "ops/bench/exponents.npz"
TOKENS, WORDS = 48, 1024  # of the text; of GPT-2's vocabulary
TEXT = (
    "The ferry left the harbour a little after six, and by noon the coast had sunk out of sight. Most passengers "
    "slept or read, but two children stayed on deck all day, counting gulls and asking the crew how deep the water "
    "was, how fast the engines turned, and when they would see land again."
)


def step(name: str, kind: Any, layer: str, masks: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A layer's input, weight and upstream gradient, and the tokens."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).requires_grad_(False)
    tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    given, labels = tokens, tokens
    if masks:
        hidden = torch.arange(TOKENS) % 7 == 3
        given, labels = tokens.masked_fill(hidden, tokenizer.mask_token_id), tokens.masked_fill(~hidden, -100)
    seen: list[Tensor] = []
    module = model.get_submodule(layer)
    module.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output.requires_grad_()]))
    (gradient,) = torch.autograd.grad(model(given, labels=labels).loss, seen[1])
    return seen[0][0], module.weight, gradient[0], tokens[0]


def main() -> None:
    x, weight, gradient, tokens = step("openai-community/gpt2", AutoModelForCausalLM, "lm_head", masks=False)
    # Words from all over the vocabulary, and those of the text, which have the large gradients.
    words = torch.cat([torch.linspace(0, len(weight) - 1, WORDS).long(), tokens]).unique()
    operands = {"gpt2_input": x, "gpt2_weight": weight[words[:: len(words) // TOKENS]]}
    operands["gpt2_gradient"] = gradient[:-1, words]  # the last token has nothing to predict
    layer = "bert.encoder.layer.6.output.dense"
    x, _, gradient, _ = step("google-bert/bert-base-uncased", AutoModelForMaskedLM, layer, masks=True)
    operands |= {"bert_input": x, "bert_gradient": gradient}
    fields: dict[str, Any] = {
        name: (values.detach().abs().view(torch.int32) >> 23).byte().numpy() for name, values in operands.items()
    }
    np.savez_compressed(SAMPLE, **fields)


if __name__ == "__main__":
    main()
