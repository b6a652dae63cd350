"""Box coders, which convert between boxes and the deltas that a stage regresses.

Boxes and anchors are (..., 5) tensors of (cx, cy, w, h, theta), in pixels and radians.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from s2anet.errors import check_choice
from s2anet.structures.boxes import ANGLE_RANGES, wrap_angle

MIN_ELONGATION = 1e-6
DIRECTION_SCALE = 0.25  # gives (cos 4θ, sin 4θ) a derivative of length 1 with respect to θ
ELONGATION_WEIGHT = 2.0  # the two direction estimates weigh the same at an aspect ratio of 2
# OpenCV's conventions, in which theta spans 90 degrees and w may be either side. The first is
# [-90, 0) degrees, as in mmrotate 1.x, and the second is (0, 90], as in mmrotate 0.x.
OPENCV_ANGLE_RANGES = ("oc", "oc_positive")


class DeltaCoder:
    """Coder of a box as its difference from an anchor: (dx, dy, dw, dh, dtheta).

    Args:
        angle_range: "le135" or "le90", into which angles and their differences are wrapped. With
            OpenCV's "oc" ([-90, 0) degrees) or "oc_positive" ((0, 90] degrees), targets are
            converted to that range and nothing is wrapped.
        angle_unit: Radians per unit of dtheta.
        edge_swap: Whether to encode as w the target's side that needs the smaller rotation, and to
            decode to w >= h. Otherwise decoded sides are never reordered.
        min_size_ratio: Decoding clamps the ratio of each side to the anchor's between this value
            and its inverse.
        in_anchor_frame: Whether dx and dy run along the anchor's sides instead of the image axes.
        stds: Divisor of each of the five deltas.
    """

    def __init__(
        self,
        angle_range: str = "le135",
        angle_unit: float = math.pi,
        edge_swap: bool = False,
        min_size_ratio: float = 0.016,
        in_anchor_frame: bool = True,
        stds: Sequence[float] = (1, 1, 1, 1, 1),
    ) -> None:
        check_choice("angle_range", angle_range, (*ANGLE_RANGES, *OPENCV_ANGLE_RANGES))
        self.angle_range = angle_range
        self.angle_unit = angle_unit
        self.edge_swap = edge_swap
        self.max_log_size = abs(math.log(min_size_ratio))
        self.in_anchor_frame = in_anchor_frame
        self.stds = tuple(stds)

    def encode(self, anchors: Tensor, targets: Tensor) -> Tensor:
        """Return the (..., 5) deltas from the (..., 5) `anchors` to the (..., 5) `targets`."""
        ax, ay, aw, ah, anchor_theta = anchors.unbind(-1)
        convert = _to_opencv_form if self.angle_range in OPENCV_ANGLE_RANGES else _to_long_side_form
        x, y, w, h, theta = convert(targets, self.angle_range).unbind(-1)
        dtheta = _wrap_angle(theta - anchor_theta, self.angle_range)
        if self.edge_swap:
            swapped = _wrap_angle(dtheta + math.pi / 2, self.angle_range)
            keep = dtheta.abs() < swapped.abs()
            w, h, dtheta = w.where(keep, h), h.where(keep, w), dtheta.where(keep, swapped)
        cos, sin = self._compute_x_axis(anchor_theta)
        dx = ((x - ax) * cos + (y - ay) * sin) / aw
        dy = ((y - ay) * cos - (x - ax) * sin) / ah
        deltas = dx, dy, (w / aw).log(), (h / ah).log(), dtheta / self.angle_unit
        return torch.stack([d / std for d, std in zip(deltas, self.stds, strict=True)], dim=-1)

    def decode(
        self, anchors: Tensor, deltas: Tensor, min_size_ratio: float | None = None
    ) -> Tensor:
        """Apply the (..., 5) `deltas` to the (..., 5) `anchors`, and return (..., 5) boxes.

        `min_size_ratio` overrides the constructor's value.
        """
        limit = self.max_log_size if min_size_ratio is None else abs(math.log(min_size_ratio))
        ax, ay, aw, ah, anchor_theta = anchors.unbind(-1)
        dx, dy, dw, dh, dtheta = (
            d if std == 1 else d * std for d, std in zip(deltas.unbind(-1), self.stds, strict=True)
        )
        cos, sin = self._compute_x_axis(anchor_theta)
        x = ax + dx * aw * cos - dy * ah * sin
        y = ay + dx * aw * sin + dy * ah * cos
        w = aw * dw.clamp(-limit, limit).exp()
        h = ah * dh.clamp(-limit, limit).exp()
        theta = _wrap_angle(anchor_theta + dtheta * self.angle_unit, self.angle_range)
        boxes = torch.stack([x, y, w, h, theta], dim=-1)
        return _to_long_side_form(boxes, self.angle_range) if self.edge_swap else boxes

    def turn_towards(self, deltas: Tensor, others: Tensor) -> Tensor:
        """Shift each dtheta in `deltas` by the multiple of pi that is closest to `others`.

        Both are (..., 5). The result decodes to the same boxes as `deltas`.
        """
        period = math.pi / self.angle_unit / self.stds[4]
        period_count = ((others[..., 4:] - deltas[..., 4:]) / period).round()
        return torch.cat([deltas[..., :4], deltas[..., 4:] + period_count * period], dim=-1)

    def _compute_x_axis(self, theta: Tensor) -> tuple[Tensor | float, Tensor | float]:
        return (theta.cos(), theta.sin()) if self.in_anchor_frame else (1, 0)


class ElongationCoder:
    """Coder of a box as (dx, dy, dsize, de1, de2), with (e1, e2) = ln(w / h) / 2 (cos 2θ, sin 2θ).

    These are the entries of the matrix logarithm of the box's covariance. They are continuous in
    the box, whereas any angle jumps once per 180 degrees. They do not encode the direction of a
    square, so this coder suits a first stage, and `DeltaCoder` the last.

    Args:
        min_size_ratio: Decoding clamps the size ratio and the elongation between this value and
            its inverse.
    """

    def __init__(self, min_size_ratio: float = 0.016) -> None:
        self.min_size_ratio = min_size_ratio

    def encode(self, anchors: Tensor, targets: Tensor) -> Tensor:
        size = _compute_size(anchors)
        shift = (targets[..., :2] - anchors[..., :2]) / size
        log_scale = (_compute_size(targets) / size).log()
        elongation = _compute_elongation(targets) - _compute_elongation(anchors)
        return torch.cat([shift, log_scale, elongation], dim=-1)

    def decode(
        self, anchors: Tensor, deltas: Tensor, min_size_ratio: float | None = None
    ) -> Tensor:
        limit = abs(math.log(min_size_ratio or self.min_size_ratio))
        centers, size = _decode_center_and_size(anchors, deltas, limit)
        e1, e2 = (_compute_elongation(anchors) + deltas[..., 3:]).split(1, dim=-1)
        # The norm and the angle of (e1, e2) are not differentiable at 0, which is a square.
        e1 = e1.where(e1.abs() + e2.abs() > MIN_ELONGATION, MIN_ELONGATION)
        stretch = (e1 * e1 + e2 * e2).sqrt().clamp(max=limit).exp()
        return torch.cat([centers, size * stretch, size / stretch, e2.atan2(e1) / 2], dim=-1)


class DirectionCoder(ElongationCoder):
    """Coder with the five deltas of `ElongationCoder`, then (cos 4θ, sin 4θ) in the anchor's frame.

    The last two are continuous, are equal for all parameterizations of a rectangle, and encode the
    direction of a square. For a long box, decoding relies mostly on the elongation, which gives the
    direction more precisely.

    Args:
        min_size_ratio: As in `ElongationCoder`.
    """

    num_deltas = 7

    def encode(self, anchors: Tensor, targets: Tensor) -> Tensor:
        phase = 4 * (targets[..., 4:] - anchors[..., 4:])
        direction = DIRECTION_SCALE * torch.cat([phase.cos(), phase.sin()], dim=-1)
        return torch.cat([super().encode(anchors, targets), direction], dim=-1)

    def decode(
        self, anchors: Tensor, deltas: Tensor, min_size_ratio: float | None = None
    ) -> Tensor:
        limit = abs(math.log(min_size_ratio or self.min_size_ratio))
        centers, size = _decode_center_and_size(anchors, deltas, limit)
        e1, e2 = (_compute_elongation(anchors) + deltas[..., 3:5]).split(1, dim=-1)
        q1, q2 = deltas[..., 5:].split(1, dim=-1)
        cos, sin = (4 * anchors[..., 4:]).cos(), (4 * anchors[..., 4:]).sin()
        # The complex number (e1 + i e2)^2 also has the argument 4θ.
        x = q1 * cos - q2 * sin + ELONGATION_WEIGHT * (e1 * e1 - e2 * e2)
        y = q1 * sin + q2 * cos + ELONGATION_WEIGHT * 2 * e1 * e2
        theta = y.atan2(x.where(x.abs() + y.abs() > MIN_ELONGATION, MIN_ELONGATION)) / 4
        log_stretch = e1 * (2 * theta).cos() + e2 * (2 * theta).sin()
        stretch = log_stretch.abs().clamp(max=limit).exp()
        theta = theta.where(log_stretch >= 0, theta + math.pi / 2)
        return torch.cat([centers, size * stretch, size / stretch, theta], dim=-1)


def _to_opencv_form(boxes: Tensor, angle_range: str) -> Tensor:
    """Return the same rectangles with theta in `angle_range`, one of `OPENCV_ANGLE_RANGES`."""
    cx, cy, w, h, theta = boxes.unbind(-1)
    sign = 1 if angle_range == "oc" else -1
    offset = (sign * theta + math.pi / 2) % math.pi  # from the start of the range
    keep = offset < math.pi / 2
    theta = sign * (offset - math.pi / 2).where(keep, offset - math.pi)
    return torch.stack([cx, cy, w.where(keep, h), h.where(keep, w), theta], dim=-1)


def _to_long_side_form(boxes: Tensor, angle_range: str) -> Tensor:
    """Return the same rectangles with w >= h and theta in range. A square keeps its direction."""
    cx, cy, w, h, theta = boxes.unbind(-1)
    theta = _wrap_angle(theta.where(w >= h, theta + math.pi / 2), angle_range)
    return torch.stack([cx, cy, torch.maximum(w, h), torch.minimum(w, h), theta], dim=-1)


def _wrap_angle(theta: Tensor, angle_range: str) -> Tensor:
    return theta if angle_range in OPENCV_ANGLE_RANGES else wrap_angle(theta, angle_range)


def _decode_center_and_size(anchors: Tensor, deltas: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    size = _compute_size(anchors)
    centers = anchors[..., :2] + deltas[..., :2] * size
    return centers, size * deltas[..., 2:3].clamp(-limit, limit).exp()


def _compute_size(boxes: Tensor) -> Tensor:
    """Return the (..., 1) square roots of the areas."""
    return (boxes[..., 2:3] * boxes[..., 3:4]).sqrt()


def _compute_elongation(boxes: Tensor) -> Tensor:
    phase = 2 * boxes[..., 4:]
    return (boxes[..., 2:3] / boxes[..., 3:4]).log() / 2 * torch.cat([phase.cos(), phase.sin()], -1)
