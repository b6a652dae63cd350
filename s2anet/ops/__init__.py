"""Rotated-box and sampling operators. They check shapes, dtypes and devices, never values."""

from s2anet.ops.boxes import box_iou_rotated, nms_rotated
from s2anet.ops.convolution import align_conv2d, deform_conv2d

__all__ = ["align_conv2d", "box_iou_rotated", "deform_conv2d", "nms_rotated"]
