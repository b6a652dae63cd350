"""Supervised feature alignment in front of any of mmdet's dense heads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import SingleStageDetector
from mmdet.models.losses import GIoULoss
from mmdet.models.task_modules import AnchorGenerator, ATSSAssigner, DeltaXYWHBBoxCoder
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor, nn

from s2anet.errors import UserError
from s2anet.layers import AlignConv
from s2anet.registry import MODELS


class FeatureAlignment(nn.Module):
    """A module that regresses a horizontal box per cell, and resamples the features on it.

    `AlignedDetector` documents the arguments.
    """

    def __init__(
        self, channels: int, strides: Sequence[int], anchor_scale: float = 4, loss_weight: float = 1
    ) -> None:
        super().__init__()
        self.strides = strides
        self.anchor_generator = AnchorGenerator(strides, ratios=[1], scales=[anchor_scale])
        self.coder = DeltaXYWHBBoxCoder(target_stds=(0.1, 0.1, 0.2, 0.2))
        self.assigner = ATSSAssigner(topk=9)
        self.loss_bbox = GIoULoss(reduction="sum", loss_weight=loss_weight)
        self.regress = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, 4, 3, padding=1),
        )
        self.align_conv = AlignConv(channels, channels)

    def forward(self, features: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return each level's aligned (N, C, H, W) `features`, and its (N, H, W, 4) boxes."""
        if (count := len(features)) != len(self.strides):
            raise UserError(f"the neck has {count} levels, but alignment.strides={self.strides}")
        aligned, refined = [], []
        for level, x in enumerate(features):
            deltas = self.regress(x).permute(0, 2, 3, 1).float()
            anchors = self._build_anchors(level, deltas).repeat(len(x), 1)
            boxes = self.coder.decode(anchors, deltas.reshape(-1, 4)).view(deltas.shape)
            # An mmdet head regresses from its own priors. Features sampled on a box do not encode
            # that box's position, so they are added to the input instead of replacing it.
            aligned.append(x + self.align_conv(x, boxes.detach(), self.strides[level]))
            refined.append(boxes)
        return tuple(aligned), refined

    def loss(self, refined: Sequence[Tensor], samples: Sequence[DetDataSample]) -> Tensor:
        """Return the GIoU loss of each level's `refined` boxes against the `samples`."""
        anchors = [self._build_anchors(level, boxes) for level, boxes in enumerate(refined)]
        priors, level_sizes = InstanceData(priors=torch.cat(anchors)), list(map(len, anchors))
        targets, pos_masks = [], []
        for sample in samples:
            gt_boxes = get_box_tensor(sample.gt_instances.bboxes)
            gt_instances = InstanceData(bboxes=gt_boxes, labels=sample.gt_instances.labels)
            gt_inds = self.assigner.assign(priors, level_sizes, gt_instances).gt_inds
            targets.append(F.pad(gt_boxes, (0, 0, 1, 0))[gt_inds])  # 0 is background
            pos_masks.append(gt_inds > 0)
        boxes = torch.cat([level.flatten(1, 2) for level in refined], dim=1).flatten(0, 1)
        weights = torch.cat(pos_masks).to(boxes.dtype)
        return self.loss_bbox(boxes, torch.cat(targets), weights) / weights.sum().clamp(min=1)

    def _build_anchors(self, level: int, boxes: Tensor) -> Tensor:
        """Return the (H * W, 4) square anchors of a level with (N, H, W, 4) `boxes`."""
        size = boxes.shape[1:3]
        return self.anchor_generator.single_level_grid_priors(size, level, device=boxes.device)


@MODELS.register_module()
class AlignedDetector(SingleStageDetector):
    """mmdet's `SingleStageDetector` with supervised feature alignment between neck and head.

    Two convolutions regress a horizontal box from a square anchor in each cell. AlignConv resamples
    the features on that box, and the result is added to the neck's features.

    Args:
        alignment: Dict with any of `channels` (of every level) and `strides`, which default to the
            head's; `anchor_scale`, the side of an anchor in strides (default 4); and `loss_weight`
            (default 1), the weight of `loss_refine`, the GIoU loss that alone trains the boxes.
        **detector: Arguments of `SingleStageDetector`.
    """

    def __init__(self, alignment: dict[str, Any] | None = None, **detector: Any) -> None:
        super().__init__(**detector)
        config = dict(alignment or {})
        try:
            if "channels" not in config:
                config["channels"] = self.bbox_head.in_channels
            if "strides" not in config:
                config["strides"] = [x for x, _ in self.bbox_head.prior_generator.strides]
        except AttributeError as error:
            raise UserError(f"set channels and strides in model.alignment: {error}") from error
        if not isinstance(channels := config["channels"], int):
            raise UserError(f"alignment needs one channel count for all levels, got {channels}")
        self.alignment = FeatureAlignment(**config)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.alignment(super().extract_feat(batch_inputs))[0]

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Any]:
        aligned, refined = self.alignment(super().extract_feat(batch_inputs))
        losses = self.bbox_head.loss(aligned, batch_data_samples)
        return losses | {"loss_refine": self.alignment.loss(refined, batch_data_samples)}
