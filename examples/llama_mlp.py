"""Swaps our ops into the MLP blocks of a Llama-style model, and reports how closely its logits follow the original's.

Needs `pip install transformers`. The model is fetched from Hugging Face, unless --model names a folder.
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ops

TEXT = """\
A river carries water from high ground to the sea. On its way it wears down rock, moves sand and mud, and leaves them
behind wherever the current slows. Over thousands of years this makes valleys, plains and deltas. People have always
settled beside rivers, because they give water to drink, fish to eat, good soil for crops and an easy road for trade.

Question: A train leaves at 9:15 and arrives at 11:45. How long does the journey take?
Answer: From 9:15 to 11:15 is two hours, and from 11:15 to 11:45 is thirty minutes, so it takes two and a half hours.

def mean(values):
    if not values:
        raise ValueError("the list is empty")
    return sum(values) / len(values)

To make pancakes, whisk two eggs with a cup of milk, then stir in a cup of flour and a pinch of salt. Heat a little
butter in a pan, pour in a thin layer of batter, and cook it for about a minute on each side, until it is golden.
"""


class FusedMLP(nn.Module):
    """down(silu(gate(x)) * up(x)), on the original's weights or on quantised copies of them."""

    def __init__(self, mlp: nn.Module, kind: str | None, group_size: int) -> None:
        super().__init__()
        for name in ("gate", "up", "down"):
            b = getattr(mlp, f"{name}_proj").weight.detach().t()
            setattr(self, name, ops.quantize(b, kind, group_size) if kind else nn.Buffer(b))

    def forward(self, x: Tensor) -> Tensor:
        return ops.matmul(ops.matmul_gated_silu(x, self.gate, self.up), self.down)


def print_row(title: str, logits: Tensor, original: Tensor, tokens: Tensor, mlps: list[nn.Module]) -> None:
    megabytes = sum(x.nbytes for mlp in mlps for x in mlp.state_dict().values()) / 1e6
    error = (logits - original).norm() / original.norm()
    divergence = nn.functional.kl_div(
        logits.log_softmax(-1), original.log_softmax(-1), reduction="batchmean", log_target=True
    )
    agreement = (logits.argmax(-1) == original.argmax(-1)).float().mean()
    perplexity = nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp()
    print(f"{title:<18}{megabytes:>8.0f}{error:>13.2e}{divergence:>15.2e}{agreement:>16.1%}{perplexity:>12.2f}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help="default: float32 on the CPU, else bfloat16"
    )
    parser.add_argument("--tokens", type=int, default=256, help="the most to compare (default: %(default)s)")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device).eval()
    if model.config.hidden_act != "silu" or getattr(model.config, "mlp_bias", False):
        parser.error(f"{args.model} does not have Llama's MLP: gated SiLU with no bias")
    tokens = (
        AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids[0, : args.tokens].to(args.device)
    )
    layers = model.model.layers
    originals = [layer.mlp for layer in layers]
    original = model(tokens[None]).logits[0].float()

    print(f"{args.model} in {dtype} on {args.device}, {len(tokens)} tokens")
    print(f"{'MLP':<18}{'MB':>8}{'logit error':>13}{'KL divergence':>15}{'same top token':>16}{'perplexity':>12}")
    print_row("original", original, original, tokens, originals)
    for kind, group_size in ((None, 0), ("int8", 128), ("fp8", 128), ("int4", 32), ("int4", 128)):
        for layer, mlp in zip(layers, originals, strict=True):
            layer.mlp = FusedMLP(mlp, kind, group_size)
        logits = model(tokens[None]).logits[0].float()
        title = f"{kind}, groups {group_size}" if kind else "fused"
        print_row(title, logits, original, tokens, [layer.mlp for layer in layers])


if __name__ == "__main__":
    main()
