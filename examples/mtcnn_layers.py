"""Runs two trained layers of the MTCNN face detector through ops.matmul_prelu. Most of their slopes are negative.

The weights come with Tim Esler's facenet-pytorch (MIT licence): pip install --no-deps facenet-pytorch
"""

from functools import partial
from importlib.metadata import distribution

import torch
import torch.nn.functional as F
from before_and_after import DEVICE, print_times, relative_error
from torch import Tensor

import ops

# Each network's weight file, layer, PReLU, and a usual number of candidate boxes.
LAYERS = [("rnet.pt", "dense4", "prelu4", 1000), ("onet.pt", "dense5", "prelu5", 100)]


def pytorch(x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> Tensor:
    return F.prelu(F.linear(x, weight, bias), alpha)


def fused(x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> Tensor:
    return ops.matmul_prelu(x, weight.t(), bias, alpha)


def main() -> None:
    torch.manual_seed(0)
    for file, layer, prelu, boxes in LAYERS:
        path = distribution("facenet-pytorch").locate_file(f"facenet_pytorch/data/{file}")
        state = torch.load(str(path), map_location=DEVICE, weights_only=True)
        weight, bias, alpha = state[f"{layer}.weight"], state[f"{layer}.bias"], state[f"{prelu}.weight"]
        operands = torch.randn(boxes, weight.shape[1], device=DEVICE), weight, bias, alpha

        exact = pytorch(*(tensor.cpu().double() for tensor in operands))
        ours, theirs = (relative_error(function(*operands).cpu(), exact) for function in (fused, pytorch))
        print(f"{layer}: {(alpha < 0).sum()} of {len(alpha)} slopes are negative")
        print(f"relative error against float64: {ours:.1e} (PyTorch: {theirs:.1e})")
        torch.testing.assert_close(fused(*operands), pytorch(*operands), rtol=1e-5, atol=1e-5)
        print_times(f"{layer} for {boxes} boxes", partial(pytorch, *operands), partial(fused, *operands), 0.1)


if __name__ == "__main__":
    main()
