"""A fake inference backend that detects solid rectangles by their intensity."""

from dataclasses import dataclass, field

import cv2
import numpy as np
import shapely
import torch

from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.model_card import ModelCard
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from tests.support.oracles import box_to_shapely

BACKGROUND = 60
INTENSITIES = (255, 235, 215, 195)  # touching objects are separable by intensity
MIN_CONTOUR_LENGTH = 12


def draw_boxes(size, boxes):
    """Return an image of `size` (width, height) with each of the rotated `boxes` filled."""
    image = np.full((size[1], size[0], 3), BACKGROUND, dtype=np.uint8)
    for index, box in enumerate(boxes):
        shape = box_to_shapely(box)
        left, top, right, bottom = np.clip(shape.bounds, 0, np.tile(size, 2) - 1).astype(int)
        ys, xs = np.mgrid[top : bottom + 1, left : right + 1]
        inside = shapely.contains_xy(shape, xs + 0.5, ys + 0.5)
        image[ys[inside], xs[inside]] = INTENSITIES[index % len(INTENSITIES)]
    return image


def compute_iou(a, b):
    a, b = box_to_shapely(a), box_to_shapely(b)
    return a.intersection(b).area / a.union(b).area


@dataclass
class FakeBackend:
    """A backend that gives smaller boxes higher scores, which is the worst case for NMS."""

    tiling: TilingPolicy = field(default_factory=lambda: TilingPolicy(128, 32))
    pixels: dict = field(default_factory=dict)
    classes: tuple = ("ship", "plane")
    notes: tuple = ()
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    intensities: tuple = INTENSITIES
    tolerance: int = 9
    batches: list = field(default_factory=list)

    @property
    def card(self):
        return ModelCard(self.classes, tiling=self.tiling, pixels=PixelScaling(**self.pixels))

    def detect(self, images, resize=False, score_thr=None):
        assert len({image.shape for image in images}) == 1
        assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in images)
        self.batches.append((images, resize))
        return [self._detect(image[..., 1], score_thr or 0) for image in images]

    def _detect(self, gray, score_thr):
        corners = []
        for intensity in self.intensities:
            mask = cv2.inRange(gray, intensity - self.tolerance, intensity + self.tolerance)
            for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
                if len(contour) >= MIN_CONTOUR_LENGTH:
                    corners.append(cv2.boxPoints(cv2.minAreaRect(contour)) + 0.5)
        boxes = polygons_to_boxes(np.array(corners, dtype=float).reshape(-1, 4, 2))
        axis_parallel = np.isclose(np.sin(2 * boxes[:, 4]), 0, atol=1e-6)
        boxes[axis_parallel, 2:4] += 1  # from the outer pixels' centers to their edges
        scores = 0.5 + 0.5 / (1 + boxes[:, 2] * boxes[:, 3] / 1000)
        order = [index for index in np.argsort(-scores) if scores[index] > score_thr]
        return boxes[order].astype("f4"), scores[order].astype("f4"), np.zeros(len(order), int)
