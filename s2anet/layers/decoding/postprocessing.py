"""Post-processing of the last stage's output: thresholding, rescaling, NMS and box voting."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from s2anet.errors import check_choice
from s2anet.layers.decoding.coders import DeltaCoder, DirectionCoder
from s2anet.layers.decoding.heading_coder import HeadingCoder, decode_headings, transfer_headings
from s2anet.layers.decoding.outputs import Instances, LevelOutput, join_levels
from s2anet.ops import box_iou_rotated, nms_rotated

NO_LIMIT = 2**31
# Its deltas do not depend on how a rectangle is parameterized, so they can be averaged.
VOTING_CODER = DirectionCoder()


# The methods are internal, so they have comments: the API page would publish docstrings.
@dataclass(frozen=True)
class Postprocessing:
    """The fields of a model's `test_cfg`. The defaults are the authors'.

    Args:
        score_thr: A detection must score above this value.
        nms_pre: Maximum number of NMS candidates per pyramid level, or -1 for no limit.
        nms_pre_counts: The unit of `nms_pre`: "cells", each with all its classes, or "pairs" of a
            cell and a class.
        nms_iou_thr: A detection suppresses lower-scoring ones of its class above this IoU.
        max_per_img: Maximum number of detections per tile, or -1 for no limit.
        clamp_centers: Whether to clamp box centers to the image before NMS.
        undo_resize: How boxes are mapped back from a resized image. "scalar" divides by one factor.
            "per_axis" divides cx and w by the horizontal factor, and cy and h by the vertical one.
            "exact" also corrects the angle.
        vote_iou_thr: If set, each detection's box becomes the weighted mean of the candidates above
            this IoU with it (box voting, after Gidaris and Komodakis).
    """

    score_thr: float = 0.05
    nms_pre: int = 2000
    nms_pre_counts: Literal["cells", "pairs"] = "cells"
    nms_iou_thr: float = 0.1
    max_per_img: int = 2000
    clamp_centers: bool = False
    undo_resize: Literal["scalar", "per_axis", "exact"] = "scalar"
    vote_iou_thr: float | None = None

    def __post_init__(self) -> None:
        for name in ("nms_pre", "max_per_img"):
            if getattr(self, name) < 0:
                object.__setattr__(self, name, NO_LIMIT)
        check_choice("test_cfg.nms_pre_counts", self.nms_pre_counts, ("cells", "pairs"))
        check_choice("test_cfg.undo_resize", self.undo_resize, ("scalar", "per_axis", "exact"))

    def detect_batch(
        self,
        levels: Sequence[LevelOutput],
        coder: DeltaCoder | HeadingCoder,
        img_meta: Mapping[str, Any],
        rescale: bool,
    ) -> list[Instances]:
        # Returns each image's detections on the CPU, by descending score. All share `img_meta`.
        anchors, deltas, logits = join_levels(levels)
        sizes = [level.logits.shape[1] * level.logits.shape[2] for level in levels]

        def decode_boxes(index: tuple[Tensor, Tensor]) -> Tensor:
            return coder.decode(anchors[index], deltas[index])

        return self.detect_from_scores(logits.sigmoid(), sizes, decode_boxes, img_meta, rescale)

    def detect_from_scores(
        self,
        scores: Tensor,
        level_sizes: Sequence[int],
        get_boxes: Callable[[tuple[Tensor, Tensor]], Tensor],
        img_meta: Mapping[str, Any],
        rescale: bool,
    ) -> list[Instances]:
        # As `detect_batch`, for (N, num_anchors, num_classes) `scores`. `level_sizes` counts each
        # level's anchors, and `get_boxes` takes image and anchor indices. The batch is processed
        # in one pass, because each pass synchronizes with the GPU.
        batch_size, _, num_classes = scores.shape
        image_ids, anchor_ids, labels = self._select_candidates(scores, level_sizes).unbind(1)
        boxes, scores = get_boxes((image_ids, anchor_ids)), scores[image_ids, anchor_ids, labels]
        if self.clamp_centers:
            height, width = img_meta["img_shape"][:2]
            boxes[:, 0].clamp_(0, width - 1)
            boxes[:, 1].clamp_(0, height - 1)
        if rescale:
            boxes = self.to_original_size(boxes, img_meta)
        keep = self._run_nms(boxes, scores, image_ids * num_classes + labels)
        if self.vote_iou_thr is not None:
            boxes = self._vote_per_image(Instances(boxes, scores, labels), image_ids, keep)
        boxes, scores, labels, image_ids = (
            values[keep].cpu() for values in (boxes, scores, labels, image_ids)
        )
        detections = Instances(decode_headings(boxes), scores, labels)
        per_image = ((image_ids == i).nonzero()[: self.max_per_img, 0] for i in range(batch_size))
        return [detections.select(indices) for indices in per_image]

    def merge_detections(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Instances:
        # Applies NMS and box voting to final detections, such as those of several TTA views.
        candidates = Instances(boxes, scores, labels)
        detections = candidates.select(self._run_nms(boxes, scores, labels)[: self.max_per_img])
        if self.vote_iou_thr is None:
            return detections
        # The headings are not voted, because angles have no arithmetic mean.
        targets, voters = (x._replace(bboxes=x.bboxes[:, :5]) for x in (detections, candidates))
        voted_boxes = vote_boxes(targets, voters, self.vote_iou_thr)
        return detections._replace(bboxes=transfer_headings(voted_boxes, detections.bboxes))

    def to_original_size(self, boxes: Tensor, img_meta: Mapping[str, Any]) -> Tensor:
        # Maps `boxes` from the resized image to the original one, as `undo_resize` specifies.
        if "scale_factor" not in img_meta:
            return boxes
        sx, sy = img_meta["scale_factor"]
        if self.undo_resize == "per_axis":
            return boxes / boxes.new_tensor([sx, sy, sx, sy, *[1] * (boxes.shape[1] - 4)])
        # One factor replaces two that differ by rounding, but not those of a stretched image.
        if self.undo_resize == "scalar" and abs(sx - sy) * min(img_meta["ori_shape"][:2]) <= 1:
            sx = sy = math.sqrt(sx * sy)
        return rescale_boxes(boxes, 1 / sx, 1 / sy)

    def _select_candidates(self, scores: Tensor, level_sizes: Sequence[int]) -> Tensor:
        """Return the (n, 3) image, anchor and class indices that pass `score_thr` and `nms_pre`."""
        pairs = (scores > self.score_thr).nonzero()
        if len(pairs) <= self.nms_pre:
            return pairs
        if self.nms_pre_counts == "pairs":
            return pairs[self._mask_topk(pairs, scores[pairs.unbind(1)], level_sizes)]
        max_scores = scores.amax(dim=2)
        cells = (max_scores > self.score_thr).nonzero()
        index, cell_mask = cells.unbind(1), torch.zeros_like(max_scores, dtype=torch.bool)
        cell_mask[index] = self._mask_topk(cells, max_scores[index], level_sizes)
        return pairs[cell_mask[pairs[:, 0], pairs[:, 1]]]

    def _mask_topk(self, indices: Tensor, scores: Tensor, level_sizes: Sequence[int]) -> Tensor:
        """Mark the `nms_pre` highest `scores` per image and level. The lower index wins a tie."""
        groups = indices[:, 0] * len(level_sizes)
        for level_start in accumulate(level_sizes[:-1]):
            groups += indices[:, 1] >= level_start
        by_score = scores.argsort(descending=True, stable=True)
        groups, by_group = groups[by_score].sort(stable=True)
        ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
        return torch.empty_like(ranks).scatter_(0, by_score[by_group], ranks) < self.nms_pre

    def _run_nms(self, boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
        """Return the indices that NMS keeps within each of `groups`, by descending score."""
        finite = boxes.isfinite().all(dim=1).nonzero()[:, 0]  # drops boxes that overflowed
        keep = nms_rotated(boxes[finite, :5], scores[finite], self.nms_iou_thr, groups[finite])
        return finite[keep]

    def _vote_per_image(self, candidates: Instances, image_ids: Tensor, keep: Tensor) -> Tensor:
        """Return the boxes of `candidates`, with those at `keep` voted. `image_ids` is sorted."""
        assert self.vote_iou_thr is not None
        boxes, start = candidates.bboxes.clone(), 0
        for count in image_ids.bincount().tolist():
            if len(indices := keep[(keep >= start) & (keep < start + count)][: self.max_per_img]):
                voters = candidates.select(slice(start, start + count))
                boxes[indices] = vote_boxes(candidates.select(indices), voters, self.vote_iou_thr)
            start += count
        return boxes


def rescale_boxes(boxes: Tensor, sx: float, sy: float) -> Tensor:
    """Map (..., 5 + k) `boxes` to an image that is scaled by `sx` along x and `sy` along y.

    Each side gets its scaled length, and theta follows the longer side. Extra columns are copied.
    """
    cx, cy, w, h, theta, *others = boxes.unbind(-1)
    if sx == sy:
        return torch.stack([cx * sx, cy * sy, w * sx, h * sy, theta, *others], dim=-1)
    cos, sin = theta.cos(), theta.sin()
    theta = torch.atan2(sy * sin, sx * cos).where(w >= h, torch.atan2(sx * sin, sy * cos))
    w, h = w * torch.hypot(sx * cos, sy * sin), h * torch.hypot(sx * sin, sy * cos)
    return torch.stack([cx * sx, cy * sy, w, h, theta, *others], dim=-1)


def vote_boxes(detections: Instances, candidates: Instances, iou_thr: float) -> Tensor:
    """Return for each of `detections` the mean of its class's `candidates` above `iou_thr`."""
    pairs = [(detections.labels[:0], detections.labels[:0], detections.scores[:0])]
    for label in detections.labels.unique():  # far fewer IoUs than for all classes at once
        box_ids, voter_ids = ((x.labels == label).nonzero()[:, 0] for x in (detections, candidates))
        ious = box_iou_rotated(detections.bboxes[box_ids, :5], candidates.bboxes[voter_ids, :5])
        rows, columns = (ious > iou_thr).nonzero(as_tuple=True)
        pairs.append((box_ids[rows], voter_ids[columns], ious[rows, columns]))
    box_ids, voter_ids, ious = map(torch.cat, zip(*pairs, strict=True))
    return average_votes(detections.bboxes, box_ids, candidates.select(voter_ids), ious)


def average_votes(boxes: Tensor, box_ids: Tensor, votes: Instances, ious: Tensor) -> Tensor:
    """Replace each of `boxes` with the mean of its `votes`, weighted by score^2 * IoU.

    Args:
        boxes: (n, 5 + k). The extra columns, such as a heading code, are averaged directly. A box
            without votes is returned unchanged.
        box_ids: (m,) index of the box that each vote belongs to.
        votes: The m voting detections.
        ious: (m,) IoU of each vote with its box.
    """
    weights, num_deltas = (votes.scores.square() * ious)[:, None], VOTING_CODER.num_deltas
    deltas = VOTING_CODER.encode(boxes[box_ids, :5], votes.bboxes[:, :5])
    terms = torch.cat([deltas * weights, votes.bboxes[:, 5:] * weights, weights], dim=1)
    sums = terms.new_zeros(boxes.shape[0], terms.shape[1])
    sums = sums.scatter_add(0, box_ids[:, None].expand_as(terms), terms)
    means = sums[:, :-1] / sums[:, -1:]
    voted_boxes = VOTING_CODER.decode(boxes[:, :5], means[:, :num_deltas])
    return torch.cat([voted_boxes, means[:, num_deltas:]], dim=1).where(sums[:, -1:] > 0, boxes)
