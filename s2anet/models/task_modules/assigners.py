"""Assigners, which match anchors to ground-truth boxes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from s2anet.errors import UserError
from s2anet.models.task_modules.anchors import GridPoints
from s2anet.ops.boxes import box_iou_rotated, match_boxes
from s2anet.registry import TASK_UTILS

BACKGROUND, IGNORED = 0, -1
IOU_EPSILON = 1e-6

AssignMethod = TypeVar("AssignMethod", bound=Callable[..., Any])


def accept_batches(assign: AssignMethod) -> AssignMethod:
    """Declare that the method `assign` also accepts a batch, and never synchronizes with the GPU.

    Each tensor then has a leading batch dimension. The ground truth is padded with rows of zeros,
    to which no anchor may be assigned. Without this decorator, `assign` is called once per image.
    """
    vars(assign)["accepts_batches"] = True
    return assign


@TASK_UTILS.register_module()
class MaxIoUAssigner:
    """Assigner that matches each anchor to the object with which it has the highest IoU.

    Each object also gets the anchors that overlap it most, even below `pos_iou_thr`.

    Args:
        pos_iou_thr: An anchor with at least this IoU is a positive.
        neg_iou_thr: An anchor below this IoU is background. Between the thresholds it is ignored.
    """

    def __init__(self, pos_iou_thr: float = 0.5, neg_iou_thr: float = 0.4) -> None:
        if not 0 < neg_iou_thr <= pos_iou_thr:
            raise UserError(
                f"expected 0 < neg_iou_thr <= pos_iou_thr, got {neg_iou_thr=} and {pos_iou_thr=}"
            )
        self.pos_iou_thr = pos_iou_thr
        self.neg_iou_thr = neg_iou_thr

    @accept_batches
    def assign(self, anchors: Tensor, objects: Tensor, valid: Tensor) -> Tensor:
        """Assign anchors to objects. All tensors may have a leading batch dimension.

        Args:
            anchors: (num_anchors, 5) boxes.
            objects: (K, 5) ground-truth boxes.
            valid: (num_anchors,) mask, false for the anchors in the image's padding.

        Returns:
            For each anchor, its object's index plus 1, or 0 for background, or -1 to ignore it.
        """
        # An invalid anchor gets zero area, so it is no object's best anchor.
        anchors = anchors.where(valid[..., None], 0)
        max_ious, argmax_inds, forced_inds = match_boxes(anchors, objects)
        gt_inds = (argmax_inds + 1).masked_fill(max_ious < self.pos_iou_thr, IGNORED)
        gt_inds = gt_inds.masked_fill(max_ious < self.neg_iou_thr, BACKGROUND)
        return gt_inds.where(forced_inds < 0, forced_inds + 1).masked_fill(~valid, IGNORED)


@TASK_UTILS.register_module()
class CenterAssigner(MaxIoUAssigner):
    """Assigner that matches an object to the similarly sized square anchors around its center.

    A small or thin object has a low IoU with every square, so `MaxIoUAssigner` gives it a single
    anchor. This assigner replaces each object with an axis-aligned square, whose side is the mean
    of the object's sides and at least that of the smallest anchor.

    Args:
        pos_iou_thr: An anchor with at least this IoU with the square is a positive.
        neg_iou_thr: An anchor below this IoU is background. Between the thresholds it is ignored.
    """

    def __init__(self, pos_iou_thr: float = 0.4, neg_iou_thr: float = 0.4) -> None:
        super().__init__(pos_iou_thr, neg_iou_thr)

    @accept_batches
    def assign(self, anchors: Tensor, objects: Tensor, valid: Tensor) -> Tensor:
        sides, min_side = objects[..., 2:4], anchors[..., 2:4].mean(dim=-1).amin(-1, keepdim=True)
        side = sides.mean(dim=-1).maximum(min_side)[..., None]
        side = side.where(sides.amin(dim=-1, keepdim=True) > 0, 0)  # coders need a nonzero area
        squares = torch.cat([objects[..., :2], side, side, torch.zeros_like(side)], dim=-1)
        return super().assign(anchors, squares, valid)


@TASK_UTILS.register_module()
class TaskAlignedAssigner:
    """Assigner that gives an object the cells inside it with the highest score^alpha * IoU^beta.

    After Feng et al., "TOOD". A cell that several objects select goes to the one with which its
    predicted box has the highest IoU.

    Args:
        topk: Maximum number of cells per object.
        alpha: Exponent of the classification score in the alignment metric.
        beta: Exponent of the IoU in the alignment metric.
        min_side: In strides of the finest level. A shorter side is extended to this length to find
            the cells inside an object. From sqrt(2) upward, every object contains a cell.
    """

    uses_predictions = True

    def __init__(
        self, topk: int = 9, alpha: float = 1.0, beta: float = 6.0, min_side: float = 1.5
    ) -> None:
        if topk < 1 or min(alpha, beta, min_side) < 0:
            raise UserError(
                f"expected topk >= 1 and alpha, beta, min_side >= 0, got {topk=}, {alpha=}, "
                f"{beta=} and {min_side=}"
            )
        self.topk = topk
        self.alpha = alpha
        self.beta = beta
        self.min_side = min_side

    @accept_batches
    def assign(
        self,
        cells: GridPoints,
        boxes: Tensor,
        logits: Tensor,
        objects: Tensor,
        labels: Tensor,
        valid: Tensor,
    ) -> Tensor:
        """Assign cells to objects. All arguments but `cells` may have a leading batch dimension.

        Args:
            cells: Named tuple of the (num_anchors, 2) anchor centers in pixels, and the stride of
                the finest level.
            boxes: (num_anchors, 5) predicted boxes.
            logits: (num_anchors, num_classes) predicted logits.
            objects: (K, 5) ground-truth boxes.
            labels: (K,) ground-truth class indices.
            valid: (num_anchors,) mask, false for the anchors in the image's padding.

        Returns:
            For each anchor, its object's index plus 1, or 0 for background, or -1 to ignore it.
        """
        if objects.dim() == 2:
            return self._assign_image(cells, boxes, logits, objects, labels, valid)
        # The (K, num_anchors) matrices of a complete batch could take gigabytes.
        images = zip(boxes, logits, objects, labels.clamp(min=0), valid, strict=True)
        return torch.stack([self._assign_image(cells, *image) for image in images])

    def _assign_image(
        self,
        points: GridPoints,
        pred_boxes: Tensor,
        logits: Tensor,
        gt_boxes: Tensor,
        gt_labels: Tensor,
        valid_mask: Tensor,
    ) -> Tensor:
        if gt_boxes.shape[0] == 0:
            return torch.where(valid_mask, BACKGROUND, IGNORED)
        has_area = gt_boxes[:, 2:4].amin(dim=1, keepdim=True) > 0
        is_inside = points.compute_inside_mask(gt_boxes, self.min_side) & valid_mask & has_area
        ious = box_iou_rotated(gt_boxes, pred_boxes)
        alignment_metric = (ious + IOU_EPSILON).log_().mul_(self.beta)  # as a logarithm
        alignment_metric.add_(F.logsigmoid(logits.T).index_select(0, gt_labels), alpha=self.alpha)
        alignment_metric.masked_fill_(~is_inside, -torch.inf)
        topk_inds = alignment_metric.topk(min(self.topk, len(pred_boxes))).indices
        topk_ious = ious.gather(1, topk_inds).where(is_inside.gather(1, topk_inds), -1)
        max_ious, argmax_inds = ious.fill_(-1).scatter_(1, topk_inds, topk_ious).max(dim=0)
        return (argmax_inds + 1).where(max_ious >= 0, BACKGROUND).where(valid_mask, IGNORED)
