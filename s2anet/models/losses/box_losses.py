"""Regression losses for rotated boxes."""

from typing import Any

import torch
from mmdet.models.losses import SmoothL1Loss
from torch import Tensor, nn

from s2anet.errors import check_choice
from s2anet.ops import box_iou_rotated
from s2anet.ops.checks import promote_to_float32
from s2anet.registry import MODELS

EPSILON = 1e-6
MIN_SIDE = 1e-3  # in pixels; keeps the covariance of a box invertible


class BoxLoss(nn.Module):
    """Base class of the losses on decoded boxes. A `Stage` decodes its deltas for them."""

    targets = "boxes"

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def compute_pair_losses(self, boxes: Tensor, targets: Tensor) -> Tensor:
        """Return the (n,) losses between the (n, 5) `boxes` and the (n, 5) `targets`."""
        raise NotImplementedError

    def forward(
        self,
        boxes: Tensor,
        targets: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
    ) -> Tensor:
        """Return the losses' sum under `weight`, divided by `avg_factor` or else by their count."""
        dtype = promote_to_float32(boxes.dtype)
        losses = self.compute_pair_losses(*(x.reshape(-1, 5).to(dtype) for x in (boxes, targets)))
        total = (losses if weight is None else losses * weight.flatten()).sum()
        divisor = max(len(losses), 1) if avg_factor is None else avg_factor
        return self.loss_weight * total / divisor


@MODELS.register_module()
class RotatedIoULoss(BoxLoss):
    """Loss on the exact IoU of rotated boxes. Boxes that do not overlap get no gradient.

    Args:
        mode: "log" for -ln IoU, or "linear" for 1 - IoU.
        loss_weight: Factor applied to the loss.
    """

    def __init__(self, mode: str = "log", loss_weight: float = 1.0) -> None:
        super().__init__(loss_weight)
        check_choice("RotatedIoULoss's mode", mode, ("log", "linear"))
        self.mode = mode

    def compute_pair_losses(self, boxes: Tensor, targets: Tensor) -> Tensor:
        iou = box_iou_rotated(boxes, targets, aligned=True)
        return -iou.clamp(min=EPSILON).log() if self.mode == "log" else 1 - iou


# The losses below model a box as a Gaussian. Their matrix algebra is expanded in the boxes' frames
# into sums of positive terms, because a determinant loses its precision to cancellation on thin
# boxes.


@MODELS.register_module()
class KLDLoss(BoxLoss):
    """The loss 1 - 1 / (1 + ln(1 + D)), where D is the KL divergence from the target Gaussian.

    From Yang et al., "Learning High-Precision Bounding Box for Rotated Object Detection via
    Kullback-Leibler Divergence". A side of a box spans two standard deviations.

    Args:
        loss_weight: Factor applied to the loss.
    """

    def compute_pair_losses(self, boxes: Tensor, targets: Tensor) -> Tensor:
        (w2, h2), (target_w2, target_h2) = _square_sides(boxes), _square_sides(targets)
        cos2, sin2 = _compute_cos2_sin2(boxes, targets)
        along2, across2 = _square_center_offsets(targets, boxes)
        divergence = (
            (4 * along2 + w2 * cos2 + h2 * sin2) / target_w2
            + (4 * across2 + w2 * sin2 + h2 * cos2) / target_h2
            + (target_w2 / w2).log()
            + (target_h2 / h2).log()
        ) / 2 - 1
        return 1 - 1 / (1 + divergence.clamp(min=0).log1p())


@MODELS.register_module()
class ProbIoULoss(BoxLoss):
    """The Hellinger distance between Gaussians with the boxes' variances, side^2 / 12.

    From Llerena et al., "Gaussian Bounding Boxes and Probabilistic Intersection-over-Union for
    Object Detection".

    Args:
        loss_weight: Factor applied to the loss.
    """

    def compute_pair_losses(self, boxes: Tensor, targets: Tensor) -> Tensor:
        (w2, h2), (target_w2, target_h2) = _square_sides(boxes), _square_sides(targets)
        # With S as 12 times the sum of both covariances and d as the vector between the centers,
        # `determinant` is det(S) and `shift` is d^T adj(S) d.
        determinant = _compute_sum_determinant(boxes, targets)
        along2, across2 = _square_center_offsets(boxes, targets)
        target_along2, target_across2 = _square_center_offsets(targets, boxes)
        shift = along2 * h2 + across2 * w2 + target_along2 * target_h2 + target_across2 * target_w2
        areas = (w2 * h2).sqrt() * (target_w2 * target_h2).sqrt()
        bhattacharyya = 3 * shift / determinant + (determinant / (4 * areas)).log() / 2
        return (-torch.expm1(-bhattacharyya)).clamp(min=EPSILON).sqrt()


@MODELS.register_module()
class KFIoULoss(BoxLoss):
    """Loss on the KFIoU x, which measures the intersection by the product of two Gaussians.

    From Yang et al., "The KFIoU Loss for Rotated Object Detection". x is at most 1/3 and does not
    depend on the centers, so combine this loss with a `CenterLoss`.

    Args:
        mode: "log" for -ln x, "linear" for 1 - x, or "exp" for exp(1 - x) - 1.
        loss_weight: Factor applied to the loss.
    """

    def __init__(self, mode: str = "log", loss_weight: float = 1.0) -> None:
        super().__init__(loss_weight)
        check_choice("KFIoULoss's mode", mode, ("log", "linear", "exp"))
        self.mode = mode

    def compute_pair_losses(self, boxes: Tensor, targets: Tensor) -> Tensor:
        # The gradient of `prod` would synchronize with the GPU.
        sides = (x[:, 2:4].clamp(min=MIN_SIDE).unbind(1) for x in (boxes, targets))
        area, target_area = (w * h for w, h in sides)
        intersection = area * target_area / _compute_sum_determinant(boxes, targets).sqrt()
        iou = intersection / (area + target_area - intersection)
        if self.mode == "log":
            return -(iou + EPSILON).log()
        return 1 - iou if self.mode == "linear" else torch.expm1(1 - iou)


@MODELS.register_module()
class CenterLoss(SmoothL1Loss):
    """mmdet's smooth L1 loss on the center deltas (dx, dy) only.

    Args:
        beta: The error at which the loss changes from quadratic to linear.
        reduction: "none", "mean" or "sum".
        loss_weight: Factor applied to the loss.
    """

    def forward(self, deltas: Tensor, targets: Tensor, **kwargs: Any) -> Tensor:
        return super().forward(deltas[..., :2], targets[..., :2], **kwargs)


def _compute_sum_determinant(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the determinant of the summed covariances, with the sides as standard deviations."""
    (w2, h2), (target_w2, target_h2) = _square_sides(boxes), _square_sides(targets)
    cos2, sin2 = _compute_cos2_sin2(boxes, targets)
    return cos2 * (w2 + target_w2) * (h2 + target_h2) + sin2 * (w2 + target_h2) * (h2 + target_w2)


def _square_sides(boxes: Tensor) -> tuple[Tensor, ...]:
    return boxes[:, 2:4].clamp(min=MIN_SIDE).square().unbind(-1)


def _compute_cos2_sin2(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    dtheta = boxes[:, 4] - targets[:, 4]
    return dtheta.cos().square(), dtheta.sin().square()


def _square_center_offsets(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared offsets between the centers, along the w and h sides of `boxes`."""
    dx, dy = (others[:, :2] - boxes[:, :2]).unbind(-1)
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    return (dx * cos + dy * sin).square(), (dy * cos - dx * sin).square()
