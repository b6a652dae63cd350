"""An auxiliary loss that trains the neck's features to separate an object's front from its back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from s2anet.models.dense_heads.stage import Branch
from s2anet.models.task_modules.anchors import GridPoints
from s2anet.models.task_modules.targets import gather_rows
from s2anet.ops.boxes import find_enclosing_boxes

LOGIT_GAIN = 4  # lets the logits grow faster than the box layers' learning rate would allow
LOSS_WEIGHT = 4  # relative to the stage's `heading_weight`


class HeadingAuxiliaryHead(Branch):
    """A linear layer that predicts each cell's position between its object's back and front.

    That position is invariant to the object's rotation, so it is learned much sooner than a
    direction. The last stage then only has to compare the two ends of its anchor. The layer runs
    only in training.
    """

    def __init__(self, in_channels: int, per_cell: int, heading_weight: float) -> None:
        super().__init__([in_channels], 1, per_cell, kernel_size=1)
        self.loss_weight = LOSS_WEIGHT * heading_weight

    def loss(self, features: Sequence[Tensor], gt_boxes: Tensor, points: GridPoints) -> Tensor:
        """Return the mean KL divergence over the `points` inside `gt_boxes` that have a heading."""
        logits = LOGIT_GAIN * torch.cat([self(x).flatten(1) for x in features], dim=1)
        targets = compute_axial_positions(points, gt_boxes)
        pos_mask, targets = ~targets.isnan(), targets.nan_to_num().to(logits.dtype)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        divergence = cross_entropy - torch.special.entr(targets) - torch.special.entr(1 - targets)
        return self.loss_weight * (divergence * pos_mask).sum() / pos_mask.sum().clamp(min=1)


def compute_axial_positions(points: GridPoints, boxes: Tensor) -> Tensor:
    """Locate each of `points` along the heading of the box that contains it.

    Args:
        points: The anchor centers.
        boxes: (N, K, 6) with headings, or (N, K, 5) without.

    Returns:
        (N, num_anchors), from 0 at the back to 1 at the front. NaN outside boxes with a heading.
    """
    boxes = F.pad(boxes, (0, 6 - boxes.shape[2]), value=torch.nan)
    labels = -boxes[..., 5].isnan().long()  # -1 skips an object without a heading
    rows = find_enclosing_boxes(points.centers, boxes[..., :5], labels, 1)[..., 0].long() + 1
    cx, cy, w, h, theta, heading = gather_rows(boxes, rows, torch.nan).unbind(-1)
    x, y = points.centers.T
    length = w * (heading - theta).cos().abs() + h * (heading - theta).sin().abs()
    return (((x - cx) * heading.cos() + (y - cy) * heading.sin()) / length + 0.5).clamp(0, 1)
