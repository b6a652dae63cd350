"""Benchmark jobs for other libraries' operators. Each factory may raise ImportError."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Job = Callable[[], Any]


def compute_align_offsets(boxes: Tensor, stride: int) -> Tensor:
    """Return AlignConv's sampling points for `boxes` as 3x3 deformable convolution offsets."""
    _, height, width, _ = boxes.shape
    cx, cy, w, h, theta = boxes[:, None].unbind(-1)
    taps = torch.cartesian_prod(*[torch.arange(-1, 2)] * 2).to(boxes.device)
    p, q = taps.T[:, None, :, None, None]
    x = (cx + q * w / 3 * theta.cos() - p * h / 3 * theta.sin()) / stride
    y = (cy + q * w / 3 * theta.sin() + p * h / 3 * theta.cos()) / stride
    rows, columns = (torch.arange(n, device=boxes.device) for n in (height, width))
    return torch.stack([y - rows[:, None] - p, x - columns - q], dim=2).flatten(1, 2)


def make_torchvision_conv(x: Tensor, offset: Tensor, weight: Tensor) -> Job:
    """Return a job that runs torchvision's deformable convolution."""
    from torchvision.ops import deform_conv2d

    return lambda: deform_conv2d(x, offset, weight, padding=1)


def make_mmcv_conv(x: Tensor, offset: Tensor, weight: Tensor) -> Job:
    """Return a job that runs mmcv's deformable convolution."""
    _require_compiled_mmcv()
    from mmcv.ops import deform_conv2d

    return lambda: deform_conv2d(x, offset, weight, 1, 1)


def make_powerboxes_iou(a: Tensor, b: Tensor) -> Job:
    """Return a job that computes the pairwise rotated IoU of `a` and `b` with powerboxes."""
    from powerboxes import rotated_iou_distance

    arrays = _to_degrees(a), _to_degrees(b)
    return lambda: rotated_iou_distance(*arrays)


def make_powerboxes_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Job:
    """Return a job that runs powerboxes' rotated NMS at the IoU `threshold`."""
    from powerboxes import rtree_rotated_nms

    arrays = _to_degrees(boxes), scores.double().numpy(force=True)
    return lambda: rtree_rotated_nms(*arrays, threshold, 0.0)


def make_mmcv_nms(corners: Tensor, scores: Tensor, threshold: float) -> Job:
    """Return a job that runs mmcv's horizontal NMS at the IoU `threshold`."""
    _require_compiled_mmcv()
    from mmcv import _ext

    return lambda: _ext.nms(corners, scores, iou_threshold=threshold, offset=0)


def make_mmrotate_assignment(anchors: Tensor, objects: Tensor) -> Job:
    """Return a job that assigns `objects` to `anchors` with mmrotate's IoU."""
    _require_compiled_mmcv()
    from mmdet.models.task_modules import MaxIoUAssigner
    from mmengine.structures import InstanceData
    from mmrotate.models.task_modules import RBboxOverlaps2D

    assigner = MaxIoUAssigner(0.5, 0.4, iou_calculator={"type": RBboxOverlaps2D})
    labels = objects.new_zeros(len(objects), dtype=torch.int64)
    inputs = InstanceData(priors=anchors), InstanceData(bboxes=objects, labels=labels)
    return lambda: assigner.assign(*inputs)


def _to_degrees(boxes: Tensor) -> Any:
    return (boxes.double().cpu() * torch.tensor([1, 1, 1, 1, 180 / math.pi])).numpy()


def _require_compiled_mmcv() -> None:
    from mmcv import _ext

    if not hasattr(_ext, "__file__"):
        raise ImportError("mmcv is not compiled")
