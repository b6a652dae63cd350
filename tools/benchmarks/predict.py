"""Time `Detector` on a mosaic of real tiles, in float32 and half precision, at two batch sizes."""

import argparse
import time
from itertools import cycle, product
from pathlib import Path

import cv2
import numpy as np

from s2anet import Detector
from s2anet.datasets.images.io import read_image

CELL_SIZE = 512
ROUNDS = 3


def build_scene(images: list[Path], side: int) -> np.ndarray:
    """Return an RGB mosaic of `images` with `side` x `side` pixels."""
    scene = np.zeros((side, side, 3), dtype=np.uint8)
    for (y, x), path in zip(product(range(0, side, CELL_SIZE), repeat=2), cycle(images)):
        cell = scene[y : y + CELL_SIZE, x : x + CELL_SIZE]
        cell[:] = cv2.resize(read_image(path, None), cell.shape[1::-1])[..., ::-1]
    return scene


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="a directory of tiles")
    parser.add_argument("--side", type=int, default=6144, help="the scene size in pixels")
    parser.add_argument("--tile", type=int, default=1024)
    args = parser.parse_args()
    scene = build_scene(sorted(args.images.iterdir()), args.side)

    print(f"A scene of {args.side} x {args.side} pixels, in tiles of {args.tile}.\n")
    print("| Precision | Batch | Seconds | Megapixels per second | Objects above 0.3 |")
    print("|---|--:|--:|--:|--:|")
    for half in (False, True):
        detector = Detector(args.checkpoint, half=half)
        precision = str(next(detector.model.parameters()).dtype).removeprefix("torch.")
        for batch_size in (1, 8):
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                detections = detector.predict(scene, tile=args.tile, batch_size=batch_size)
                times.append(time.perf_counter() - start)
            speed, count = args.side**2 / 1e6 / min(times), (detections.scores > 0.3).sum()
            print(f"| {precision} | {batch_size} | {min(times):.2f} | {speed:.1f} | {count:,} |")


if __name__ == "__main__":
    main()
