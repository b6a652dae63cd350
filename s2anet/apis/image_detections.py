"""The result of `Detector.predict`: detections with access to their source image."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
from PIL import Image

from s2anet.apis.prediction.outputs import PREVIEW_SCORE_THR, PREVIEW_SIDE
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.errors import UserError
from s2anet.evaluation.results import tables
from s2anet.structures.headings import HALF_PI
from s2anet.structures.records import Detections
from s2anet.structures.windows import Window
from s2anet.visualization.overlay import draw_comparison


@dataclass(frozen=True, eq=False)
class ImageDetections(Detections):
    """The detections of one image, which can be plotted on it or cropped from it.

    An image file is read again when its pixels are needed. An array is referenced, not copied.
    """

    open_image: Callable[[], AbstractContextManager[TiledImage]] = field(kw_only=True, repr=False)

    def plot(self, score_thr: float = PREVIEW_SCORE_THR) -> Image.Image:
        """Draw the detections that reach `score_thr` on a preview of the image.

        Returns:
            A PIL image. A notebook displays it, and its `save` method writes it to a file.
        """
        with self.open_image() as image:
            overview, scale = image.read_overview(PREVIEW_SIDE)
        preview = draw_comparison(overview, None, self.scale_boxes(scale), self.classes, score_thr)
        return Image.fromarray(preview[..., ::-1])

    def crops(self, margin: float = 0) -> list[np.ndarray]:
        """Crop each object, rotated to face up or, without a heading, to lie horizontally.

        Args:
            margin: the context on each side in pixels. Pixels outside the image are black.

        Returns:
            One (H, W, 3) uint8 RGB array for each detection.
        """
        boxes = self.boxes
        headings = np.full(len(self), np.nan) if self.headings is None else self.headings
        long_axis_angles = np.where(boxes[:, 2] >= boxes[:, 3], boxes[:, 4], boxes[:, 4] + HALF_PI)
        angles = np.where(np.isnan(headings), long_axis_angles, headings + HALF_PI)
        swap_sides = np.abs(np.sin(angles - boxes[:, 4])) > 0.5
        sizes = np.where(swap_sides[:, None], boxes[:, [3, 2]], boxes[:, 2:4]) + 2 * margin
        sizes = sizes.round().clip(1)
        with self.open_image() as image:
            return [
                _crop_rotated_box(image, center, size, angle)[..., ::-1].copy()
                for center, size, angle in zip(boxes[:, :2], sizes, angles, strict=True)
            ]

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with the columns of `s2anet predict`'s CSV output."""
        if not find_spec("pandas"):
            raise UserError("to_dataframe needs pandas: pip install pandas")
        optional = tables.get_optional_fields([self])
        rows = [
            (row["class"], row["score"], *row["box"], *row["polygon"], *map(row.get, optional))
            for row in tables.iter_rows(self)
        ]
        columns = ["class", "score", *tables.BOX_FIELDS, *tables.CORNER_FIELDS, *optional]
        frame = import_module("pandas").DataFrame(rows, columns=columns)
        return frame.astype(dict.fromkeys(columns[1:], float))


def _crop_rotated_box(
    image: TiledImage, center: np.ndarray, size: np.ndarray, angle: float
) -> np.ndarray:
    width, height = size.astype(int).tolist()
    radius, image_size = np.hypot(*size) / 2 + 2, (image.raster.width, image.raster.height)
    start, end = (np.clip(center + sign * radius, 0, image_size).astype(int) for sign in (-1, 1))
    window = Window(*start.tolist(), *(end - start).tolist())
    pixels = image.read_window(window) if all(end > start) else None
    if pixels is None:
        return np.zeros((height, width, 3), np.uint8)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    # OpenCV's integer coordinates are pixel centers.
    crop_to_window = np.column_stack([rotation, center - start - 0.5 + rotation @ (0.5 - size / 2)])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, crop_to_window, (width, height), flags=flags)
