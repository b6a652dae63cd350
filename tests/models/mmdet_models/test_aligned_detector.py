"""Tests of supervised alignment in front of mmdet's heads."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from s2anet.errors import UserError
from s2anet.models.detectors.aligned_detector import AlignedDetector, FeatureAlignment

# isort: split
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData


def make_sample(*boxes):
    boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    return DetDataSample(gt_instances=InstanceData(bboxes=boxes, labels=boxes[:, 0].long() * 0))


def make_features():
    return [torch.randn(2, 16, 6, 8), torch.randn(2, 16, 3, 4)]


def test_alignment_on_3_cell_anchors_adds_plain_conv():
    alignment, features = FeatureAlignment(16, [8, 16], anchor_scale=3), make_features()
    for parameter in alignment.regress.parameters():
        parameter.data.zero_()
    for x, aligned in zip(features, alignment(features)[0], strict=True):
        assert_close(aligned, x + F.conv2d(x, alignment.align_conv.weight, padding=1).relu())


def test_alignment_loss_fits_boxes_to_each_image():
    alignment, features = FeatureAlignment(16, [8, 16]), make_features()
    gt_boxes = [4, 10, 46, 36], [34, 4, 60, 44]
    optimizer = torch.optim.Adam(alignment.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for _ in range(60):
        optimizer.zero_grad()
        _, boxes = alignment(features)
        alignment.loss(boxes, list(map(make_sample, gt_boxes))).backward()
        optimizer.step()
        schedule.step()
    center_boxes = boxes[0][[0, 1], 3, [3, 6]]
    assert_close(center_boxes, torch.tensor(gt_boxes).float(), atol=1, rtol=0)


def test_alignment_loss_without_objects_is_zero_with_gradients():
    alignment = FeatureAlignment(16, [8, 16])
    loss = alignment.loss(alignment(make_features())[1], [make_sample(), make_sample()])
    loss.backward()  # distributed training needs a gradient for every parameter
    assert loss == 0 and all(p.grad is not None for p in alignment.regress.parameters())


def test_alignment_wrong_stride_count_raises():
    with pytest.raises(UserError, match=r"2 levels, but alignment\.strides=\[8\]"):
        FeatureAlignment(16, [8])(make_features())


def test_aligned_detector_head_without_strides_requires_them():
    backbone = dict(type="ResNet", depth=18, base_channels=2)
    head = ConfigDict(type="CenterNetHead", in_channels=16, feat_channels=4, num_classes=1)
    with pytest.raises(UserError, match=r"set channels and strides in model\.alignment"):
        AlignedDetector(backbone=backbone, bbox_head=head)
    detector = AlignedDetector(dict(channels=16, strides=[32]), backbone=backbone, bbox_head=head)
    assert detector.alignment.strides == [32]


def test_aligned_detector_unequal_level_channels_raise():
    backbone = dict(type="ResNet", depth=18, base_channels=2)
    anchors = dict(type="YOLOAnchorGenerator", strides=[32, 16], base_sizes=[[(9, 9)]] * 2)
    widths = dict(in_channels=[4, 8], out_channels=[4, 4], featmap_strides=[32, 16])
    head = ConfigDict(type="YOLOV3Head", num_classes=1, anchor_generator=anchors, **widths)
    with pytest.raises(UserError, match=r"one channel count for all levels, got \[4, 8"):
        AlignedDetector(backbone=backbone, bbox_head=head)
