"""Move real ships across a tile seam, and count how often each is detected once and accurately.

Usage: seams.py CHECKPOINT DIRECTORY, where DIRECTORY has images/ and labelTxt/.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch

from s2anet.apis.detector import Detector
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.images.io import read_image
from s2anet.ops import box_iou_rotated, nms_rotated
from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.records import Detections

TILE_SIZE, OVERLAP, POSITION_COUNT = 256, 64, 9
SCENE_WIDTH = 2 * TILE_SIZE - OVERLAP
MIN_SCORE = 0.3
LENGTH_RANGES = ((20, OVERLAP), (OVERLAP, 100), (100, 200))


def iter_ships(
    directory: Path, min_length: float, max_length: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the RGB image and one box of each image that has a ship in the length range."""
    for path in sorted((directory / "images").iterdir()):
        boxes = polygons_to_boxes(read_labels(directory / "labelTxt" / f"{path.stem}.txt").polygons)
        for box in boxes[(boxes[:, 2] >= min_length) & (boxes[:, 2] < max_length)][:1]:
            yield read_image(path)[..., ::-1], box


def translate_ship(image: np.ndarray, box: np.ndarray, x: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a two-tile scene with the center of `box` moved to `x`, and the moved box."""
    shift = np.round([x - box[0], TILE_SIZE / 2 - box[1]])
    matrix, background = np.c_[np.eye(2), shift], np.median(image, axis=(0, 1)).tolist()
    scene = cv2.warpAffine(image, matrix, (SCENE_WIDTH, TILE_SIZE), borderValue=background)
    return scene, np.r_[box[:2] + shift, box[2:]]


def predict_with_plain_nms(detector: Detector, scene: np.ndarray) -> Detections:
    """Predict on both tiles of `scene`, and merge their detections with NMS only."""
    left, right = (
        detector.predict(scene[:, x : x + TILE_SIZE], one_pass=True)
        for x in (0, SCENE_WIDTH - TILE_SIZE)
    )
    right.boxes[:, 0] += SCENE_WIDTH - TILE_SIZE
    detections = Detections.join([left, right], detector.classes)
    boxes, scores, labels = map(
        torch.from_numpy, (detections.boxes, detections.scores, detections.labels)
    )
    return detections[nms_rotated(boxes, scores, 0.1, labels).numpy()]


def classify_result(detections: Detections, ship: np.ndarray) -> str:
    """Return "correct", "inaccurate", "duplicated" or "missed" for `ship` in `detections`."""
    boxes = torch.from_numpy(detections.boxes[detections.scores >= MIN_SCORE])
    iou, iof = (box_iou_rotated(boxes, torch.tensor(ship[None]), m)[:, 0] for m in ("iou", "iof"))
    ship_ious = iou[(iou > 0.1) | (iof > 0.5)]
    if len(ship_ious) != 1:
        return "duplicated" if len(ship_ious) else "missed"
    return "correct" if ship_ious[0] > 0.5 else "inaccurate"


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--ships", type=int, default=8, help="the number of ships per length range")
    args = parser.parse_args()
    detector = Detector(args.checkpoint)
    methods = {
        "no seam": lambda scene: detector.predict(scene, one_pass=True),
        "NMS alone": lambda scene: predict_with_plain_nms(detector, scene),
        "predict": lambda scene: detector.predict(scene, tile=TILE_SIZE, overlap=OVERLAP),
    }

    def is_detectable(image: np.ndarray, box: np.ndarray) -> bool:
        scene, ship = translate_ship(image, box, SCENE_WIDTH / 2)
        return classify_result(methods["no seam"](scene), ship) == "correct"

    for min_length, max_length in LENGTH_RANGES:
        counts: dict[str, Counter[str]] = {name: Counter() for name in methods}
        detectable = (
            ship
            for ship in iter_ships(args.directory, min_length, max_length)
            if is_detectable(*ship)
        )
        for image, box in islice(detectable, args.ships):
            for x in SCENE_WIDTH / 2 + np.linspace(-0.5, 0.5, POSITION_COUNT) * (
                OVERLAP + box[2] / 2
            ):
                scene, ship = translate_ship(image, box, x)
                for name, method in methods.items():
                    counts[name][classify_result(method(scene), ship)] += 1
        for name, count in counts.items():
            print(f"{min_length} to {max_length} pixels, {name}: {dict(count.most_common())}")


if __name__ == "__main__":
    main()
