"""A small head, and random features and samples for it."""

import math

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from s2anet.models import S2ANetHead
from tests.support.oracles import make_random_boxes

STRIDES = (8, 16, 32, 64, 128)


def build_small_head(**options):
    return S2ANetHead(num_classes=3, in_channels=8, feat_channels=16, hidden_std=0.2, **options)


def make_features(batch, height=96, width=128):
    sizes = [(math.ceil(height / s), math.ceil(width / s)) for s in STRIDES]
    return [torch.randn(batch, 8, *size) for size in sizes]


def make_sample(object_count, shape=(96, 128)):
    gt_instances = InstanceData(
        bboxes=make_random_boxes(object_count, 64), labels=torch.randint(3, (object_count,))
    )
    return DetDataSample(
        metainfo={"pad_shape": shape, "img_shape": shape}, gt_instances=gt_instances
    )
