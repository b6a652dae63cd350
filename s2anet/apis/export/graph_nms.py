"""Score filtering, rotated NMS and box voting in standard operators, for exported graphs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.layers.decoding.heading_coder import decode_headings, split_headings
from s2anet.layers.decoding.outputs import Instances
from s2anet.layers.decoding.postprocessing import Postprocessing, average_votes
from s2anet.ops.reference.overlap import compute_overlap

MAX_CANDIDATES = 4096  # all pairs of candidates are compared
# Each iteration resolves one more box in every chain of boxes that each suppress the next.
NMS_ITERATIONS = 16


class GraphNMS(nn.Module):
    """The NMS and box voting that `postprocessing` specifies, in a form that can be exported."""

    def __init__(self, postprocessing: Postprocessing) -> None:
        super().__init__()
        self.postprocessing = postprocessing

    def forward(self, dense_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Convert one image's `DenseDetector` outputs to detections, by descending score.

        Returns:
            Boxes (n, 5), scores (n,), labels (n,) and, if the model has them, headings (n, 2).
        """
        boxes, scores, *heading_codes = (output[0] for output in dense_outputs)
        config = self.postprocessing
        candidates = self._select_candidates(torch.cat([boxes, *heading_codes], dim=1), scores)
        first, second = _find_nearby_pairs(candidates)
        iou = compute_overlap(candidates.bboxes[first, :5], candidates.bboxes[second, :5])
        suppresses = ((iou > config.nms_iou_thr) & (first < second)).float()
        keep = torch.ones_like(candidates.scores)
        for _ in range(NMS_ITERATIONS):
            suppressors = torch.zeros_like(keep).scatter_add(0, second, keep[first] * suppresses)
            keep = (suppressors == 0).float()
        if config.vote_iou_thr is not None:
            weights = iou.where(iou > config.vote_iou_thr, 0)
            boxes = average_votes(candidates.bboxes, first, candidates.select(second), weights)
            candidates = candidates._replace(bboxes=boxes)
        keep_indices = ((keep > 0) & (keep.cumsum(0) <= config.max_per_img)).nonzero()[:, 0]
        boxes, scores, labels = candidates.select(keep_indices)
        return split_headings(decode_headings(boxes), scores, labels)

    def _select_candidates(self, boxes: Tensor, scores: Tensor) -> Instances:
        top_scores, indices = F.pad(scores.flatten(), (0, MAX_CANDIDATES)).topk(MAX_CANDIDATES)
        ranks = (top_scores > max(self.postprocessing.score_thr, 0)).nonzero()[:, 0]
        indices, num_classes = indices[ranks], scores.shape[1]
        return Instances(boxes[indices // num_classes], top_scores[ranks], indices % num_classes)


def _find_nearby_pairs(instances: Instances) -> tuple[Tensor, ...]:
    """Return the ordered index pairs of same-class boxes whose circumscribed circles intersect."""
    x, y, w, h = instances.bboxes[:, :4].unbind(1)
    radius = (w * w + h * h).sqrt() / 2
    dx, dy, radius_sum = x[:, None] - x, y[:, None] - y, radius[:, None] + radius
    intersects = dx * dx + dy * dy < radius_sum * radius_sum
    return (intersects & (instances.labels[:, None] == instances.labels)).nonzero().unbind(1)
