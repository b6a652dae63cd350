"""Test-time augmentation, which merges the detections from several views of an image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.model import BaseTTAModel
from mmengine.structures import InstanceData
from torch import Tensor

from s2anet.layers.decoding.outputs import Instances
from s2anet.models.box_types import as_box_type
from s2anet.ops import box_iou_rotated
from s2anet.registry import MODELS


@MODELS.register_module()
class MergeViews(BaseTTAModel):
    """Test-time augmentation that merges a tile's views with the head's NMS and box voting.

    With box voting, a detection's score is its mean over all views, with 0 for a view that misses
    it.

    Args:
        module: The detector, or its config.
        data_preprocessor: As in mmengine's `BaseTTAModel`.
    """

    def merge_preds(
        self, data_samples_list: Sequence[Sequence[DetDataSample]]
    ) -> list[DetDataSample]:
        return [self._merge_views(views) for views in data_samples_list]

    def _merge_views(self, views: Sequence[DetDataSample]) -> DetDataSample:
        per_view = [_unflip_detections(view) for view in views]
        postprocessing = self.module.bbox_head.postprocessing
        merged = postprocessing.merge_detections(*map(torch.cat, zip(*per_view, strict=True)))
        # The maximum score over many views would overrate false positives.
        if (iou_thr := postprocessing.vote_iou_thr) is not None:
            scores = torch.stack([_match_scores(view, merged, iou_thr) for view in per_view])
            merged = merged._replace(scores=scores.mean(dim=0))
            merged = merged.select(merged.scores.argsort(descending=True, stable=True))
        views[0].pred_instances = InstanceData(**merged.to_fields())
        return views[0]


def _match_scores(view: Instances, merged: Instances, iou_thr: float) -> Tensor:
    """Return the score in `view` of each of the `merged` detections, or 0 without a match."""
    overlaps = box_iou_rotated(merged.bboxes[:, :5], view.bboxes[:, :5]) > iou_thr
    scores = view.scores * (overlaps & (merged.labels[:, None] == view.labels))
    return F.pad(scores, (0, 1)).amax(dim=1)  # padded because a view may be empty


def _unflip_detections(view: DetDataSample) -> Instances:
    detections = Instances.from_fields(dict(view.pred_instances.items()))
    if view.get("flip"):
        boxes = as_box_type(detections.bboxes[:, :6])
        boxes.flip_(view.ori_shape, view.flip_direction)
        detections.bboxes[:, :6] = boxes.tensor
    return detections
