"""Trains the MLP of a click-through model on synthetic clicks in float32, before and after ops.fuse."""

import argparse
import copy
import math
from collections.abc import Callable
from itertools import cycle, pairwise

import torch
import torch.nn.functional as F
from before_and_after import DEVICE, print_times
from torch import Tensor, nn

import ops

WIDTHS = (479, 1024, 512, 256)
BATCHES = 8


def make_model() -> nn.Module:
    hidden = [layer for k, n in pairwise(WIDTHS) for layer in (nn.Linear(k, n), nn.PReLU(n))]
    return nn.Sequential(*hidden, nn.Linear(WIDTHS[-1], 1), nn.Sigmoid()).to(DEVICE)


def make_clicks(batch: int) -> list[tuple[Tensor, Tensor]]:
    features = torch.randn(BATCHES, batch, WIDTHS[0], device=DEVICE)
    interest = features[..., :8].sum(-1, keepdim=True) / 2 + features[..., 8:9] * features[..., 9:10]
    return list(zip(features, torch.bernoulli(interest.sigmoid()), strict=True))


def make_step(model: nn.Module, data: list[tuple[Tensor, Tensor]]) -> Callable[[], Tensor]:
    optimizer, batches = torch.optim.Adam(model.parameters(), lr=3e-4), cycle(data)

    def step() -> Tensor:
        features, clicks = next(batches)
        optimizer.zero_grad()
        loss = F.binary_cross_entropy(model(features), clicks)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=512 if DEVICE.type == "cpu" else 65536)
    parser.add_argument("--steps", type=int, default=20 if DEVICE.type == "cpu" else 60)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, data = make_model(), make_clicks(args.batch)
    fused = ops.fuse(copy.deepcopy(model))  # a copy, since ops.fuse works in place
    print(ops.fusion_report(fused))

    steps = make_step(model, data), make_step(fused, data)
    before, after = ([step().item() for _ in range(args.steps)] for step in steps)
    print(f"loss over {args.steps} steps: {before[0]:.5f} to {before[-1]:.5f} before, to {after[-1]:.5f} after")
    if not math.isclose(before[-1], after[-1], rel_tol=2e-3):
        raise SystemExit("the losses differ")
    print_times(f"a training step at batch {args.batch}", *steps)


if __name__ == "__main__":
    main()
