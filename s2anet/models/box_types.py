"""mmdet box types, through which its flips, resizes and crops transform rotated boxes."""

import math
from typing import Any

import numpy as np
import shapely
import torch
from mmdet.structures.bbox import BaseBoxes, register_box
from torch import Tensor

from s2anet.layers.decoding.postprocessing import rescale_boxes
from s2anet.ops import box_iou_rotated
from s2anet.structures import headings
from s2anet.structures.boxes import boxes_to_polygons, fit_min_area_rectangles, polygons_to_boxes

HEADING_BORDER_TOLERANCE = 2  # pixels that a box may extend beyond the image and keep its heading


@register_box("s2anet.rbox")  # mmrotate registers "rbox"
class RotatedBoxes(BaseBoxes):
    """mmdet's box type for rotated boxes (cx, cy, w, h, theta), in pixels and radians.

    The side w lies along theta, which increases clockwise on the screen. Either side may be the
    longer one, and theta may have any value.

    Args:
        data: The (..., 5) boxes, as a tensor, an array or a sequence.
        dtype: Data type of the stored tensor.
        device: Device of the stored tensor.
        clone: Whether to copy `data`.
    """

    box_dim = 5
    tensor: Tensor

    @property
    def centers(self) -> Tensor:
        return self.tensor[..., :2]

    @property
    def widths(self) -> Tensor:
        return self.tensor[..., 2]

    @property
    def heights(self) -> Tensor:
        return self.tensor[..., 3]

    @property
    def areas(self) -> Tensor:
        return self.widths * self.heights

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        for axis in {"horizontal": [0], "vertical": [1], "diagonal": [0, 1]}[direction]:
            self.tensor[..., axis] = img_shape[1 - axis] - self.tensor[..., axis]
            self.tensor[..., 4] *= -1

    def translate_(self, distances: tuple[float, float]) -> None:
        self.tensor[..., :2] += self.tensor.new_tensor(distances)

    def clip_(self, img_shape: tuple[int, int]) -> None:
        """Leave the boxes unchanged, because a clipped rotated box is not a rectangle."""

    def rotate_(self, center: tuple[float, float], angle: float) -> None:
        """Rotate the boxes clockwise by `angle` degrees around the point `center`."""
        theta, pivot = math.radians(angle), self.tensor.new_tensor(center)
        cos, sin = math.cos(theta), math.sin(theta)
        rotation = self.tensor.new_tensor([[cos, sin], [-sin, cos]])
        self.tensor[..., :2] = (self.centers - pivot) @ rotation + pivot
        self.tensor[..., 4:] += theta

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        corners = boxes_to_polygons(self.tensor.reshape(-1, 5).numpy(force=True))
        boxes = polygons_to_boxes(_project_points(corners, homography_matrix), "min_area")
        self.tensor = self.tensor.new_tensor(boxes).view(self.tensor.shape)

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        self.tensor = rescale_boxes(self.tensor, *scale_factor)

    def resize_(self, scale_factor: tuple[float, float]) -> None:
        self.tensor[..., 2:4] *= self.tensor.new_tensor(scale_factor)

    def is_inside(
        self, img_shape: tuple[int, int], all_inside: bool = False, allowed_border: int = 0
    ) -> Tensor:
        """Return the mask of the boxes that are inside an image.

        Args:
            img_shape: Height and width of the image.
            all_inside: Whether to test the complete box instead of its center.
            allowed_border: Pixels by which the image is extended on each side.
        """
        margin = torch.full_like(self.centers, -allowed_border)
        if all_inside:
            sides, theta = self.tensor[..., 2:4], self.tensor[..., 4:5]
            margin += (sides * theta.cos().abs() + sides.flip(-1) * theta.sin().abs()) / 2
        size = self.tensor.new_tensor([img_shape[1], img_shape[0]])
        return ((self.centers >= margin) & (self.centers <= size - margin)).all(dim=-1)

    def find_inside_points(self, points: Tensor, is_aligned: bool = False) -> Tensor:
        dx, dy = ((points if is_aligned else points[:, None]) - self.centers).unbind(-1)
        cos, sin = self.tensor[:, 4].cos(), self.tensor[:, 4].sin()
        along, across = dx * cos + dy * sin, dy * cos - dx * sin
        return (2 * along.abs() < self.widths) & (2 * across.abs() < self.heights)

    @staticmethod
    def overlaps(
        boxes1: BaseBoxes,
        boxes2: BaseBoxes,
        mode: str = "iou",
        is_aligned: bool = False,
        eps: float = 1e-6,  # unused, but part of mmdet's interface
    ) -> Tensor:
        return box_iou_rotated(boxes1.tensor[..., :5], boxes2.tensor[..., :5], mode, is_aligned)

    @staticmethod
    def from_instance_masks(masks: Any) -> "RotatedBoxes":
        """Return the minimum-area rectangle of each of `masks`, or zeros for an empty mask."""
        boxes = np.zeros((len(masks), 5), dtype=np.float32)
        for box, mask in zip(boxes, masks.to_ndarray(), strict=True):
            if mask.any():
                pixels = np.argwhere(mask)[:, None, ::-1]
                corners = shapely.multipoints(np.add(pixels, [*np.ndindex(2, 2)]).reshape(-1, 2))
                box[:] = polygons_to_boxes(fit_min_area_rectangles(np.array([corners])))[0]
        return RotatedBoxes(boxes)


def _project_points(points: np.ndarray, homography: Tensor | np.ndarray) -> np.ndarray:
    """Apply `homography`, which is in OpenCV's coordinates, with pixel centers at integers."""
    matrix = torch.as_tensor(homography).numpy(force=True)
    projected = (points - 0.5) @ matrix[:, :2].T + matrix[:, 2]
    return projected[..., :2] / projected[..., 2:] + 0.5


@register_box("s2anet.headed_rbox")
class HeadedBoxes(RotatedBoxes):
    """Boxes (cx, cy, w, h, theta, heading). A NaN heading is excluded from the losses."""

    box_dim = 6

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        super().flip_(img_shape, direction)
        if direction != "vertical":
            self.tensor[..., 5] = math.pi - self.tensor[..., 5]
        if direction != "horizontal":
            self.tensor[..., 5] *= -1

    def clip_(self, img_shape: tuple[int, int]) -> None:
        """Drop the heading of each truncated box, because its front may be outside the image."""
        is_inside = self.is_inside(img_shape, True, allowed_border=HEADING_BORDER_TOLERANCE)
        self.tensor[..., 5].masked_fill_(~is_inside, math.nan)

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        rows = self.tensor.reshape(-1, 6).numpy(force=True)
        corners = headings.reorder_corners_by_heading(boxes_to_polygons(rows), rows[:, 5])
        corners = _project_points(corners, homography_matrix)
        boxes = polygons_to_boxes(corners, "min_area")
        angles = np.where(np.isnan(rows[:, 5]), np.nan, headings.polygons_to_headings(corners))
        rows = np.column_stack([boxes, headings.snap_headings(angles, boxes)])
        self.tensor = self.tensor.new_tensor(rows).view(self.tensor.shape)

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        side_index = ((self.tensor[..., 5] - self.tensor[..., 4]) / (math.pi / 2)).round()
        super().rescale_(scale_factor)
        self.tensor[..., 5] = self.tensor[..., 4] + side_index * math.pi / 2


def as_box_type(boxes: np.ndarray | Tensor) -> RotatedBoxes:
    """Wrap (n, 5) `boxes` in float32 `RotatedBoxes`, and (n, 6) ones in `HeadedBoxes`."""
    box_type = HeadedBoxes if boxes.shape[-1] == HeadedBoxes.box_dim else RotatedBoxes
    return box_type(boxes, dtype=torch.float32)
