"""Finds the face in NASA's photograph of Eileen Collins with facenet-pytorch's MTCNN, before and after ops.fuse.

pip install scikit-image torchvision requests tqdm && pip install --no-deps facenet-pytorch
"""

import copy

import numpy as np
from before_and_after import DEVICE, print_times
from facenet_pytorch import MTCNN
from skimage.data import astronaut

import ops


def main() -> None:
    photograph = astronaut()
    detector = MTCNN(device=DEVICE).eval()
    fused = ops.fuse(copy.deepcopy(detector))
    print("fused:", ", ".join(ops.fusion_report(detector).fused))

    (boxes, scores), (fused_boxes, fused_scores) = detector.detect(photograph), fused.detect(photograph)
    for label, box, score in (("before", boxes[0], scores[0]), ("after", fused_boxes[0], fused_scores[0])):
        print(f"{label}: a face at {box.astype(float).round(2)} with probability {score:.6f}")
    np.testing.assert_allclose(fused_boxes.astype(float), boxes.astype(float), atol=0.05)
    print_times("detection", lambda: detector.detect(photograph), lambda: fused.detect(photograph))


if __name__ == "__main__":
    main()
