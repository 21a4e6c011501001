"""Runs torchaudio's Conv-TasNet (random weights) on four seconds of noise, before and after ops.fuse.

pip install torchaudio
"""

import copy

import torch
from before_and_after import DEVICE, print_times, relative_error
from torchaudio.models import conv_tasnet_base

import ops

SAMPLES = 4 * 8000


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = conv_tasnet_base().to(DEVICE).eval()
    fused = ops.fuse(copy.deepcopy(model))
    print(f"fused {len(ops.fusion_report(model).fused)} convolutions with their activations")

    batch = 1 if DEVICE.type == "cpu" else 8
    mixture = torch.randn(batch, 1, SAMPLES, device=DEVICE)
    # PyTorch lets convolutions use TF32 unless told otherwise, and the fused ones never do.
    for allow_tf32, tolerance in [(False, 1e-5), (True, 5e-3)] if DEVICE.type == "cuda" else [(False, 1e-5)]:
        torch.backends.cudnn.allow_tf32 = allow_tf32
        precision, difference = "TF32" if allow_tf32 else "float32", relative_error(fused(mixture), model(mixture))
        print(f"{precision}: the outputs' relative difference is {difference:.1e}")
        if not difference < tolerance:
            raise SystemExit("the outputs differ")
        print_times(f"a batch of {batch} in {precision}", lambda: model(mixture), lambda: fused(mixture))


if __name__ == "__main__":
    main()
