"""Replacements for compiled mmcv ops, with mmcv's signatures.

mmcv's layers call each op through one module-level function. Replacing that function, and not the
compiled forward and backward below it, leaves gradients to autograd and drops mmcv's limits on the
batch size.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from mmengine.utils import deprecated_api_warning
from torch import Tensor, nn

from s2anet import ops
from s2anet.compat.imports import register_import_hook
from s2anet.layers import DeformConv2dPack, ModulatedDeformConv2dPack
from s2anet.ops.checks import check_shape, promote_to_float32
from s2anet.ops.convolution import IntOrPair, compute_output_size
from s2anet.ops.roi_pooling import deform_roi_pool, roi_align

IOU_EPSILON = 1e-12  # rounding must not lift an IoU that equals the threshold above it


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return the indices of the axis-aligned boxes that NMS keeps, by descending score.

    `boxes` is (n, 4) as (x1, y1, x2, y2) and `scores` is (n,). `offset`, 0 or 1, is added to each
    width and height.
    """
    # mmcv separates classes by large coordinate shifts, at which float32 would round the centers.
    low, high = (boxes if boxes.is_mps else boxes.double()).chunk(2, dim=1)
    rotated = F.pad(torch.cat([(low + high + offset) / 2, high - low + offset], dim=1), (0, 1))
    return ops.nms_rotated(rotated, scores, iou_threshold + IOU_EPSILON)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Compute the focal loss of the logits `input`, of shape (n, classes).

    `target` (n,) holds each row's class index, or the class count for background. `weight`
    (classes,) scales each row by its class; background rows have weight 1.
    """
    check_shape("input", input, ("n", "classes"))
    check_shape("target", target, input.shape[:1])
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    logits = input.to(promote_to_float32(input.dtype))
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    margin = logits.where(positive, -logits)
    # The power is computed in log space: for gamma < 1 its slope at probability 0 is infinite.
    loss = (gamma * F.logsigmoid(-margin)).exp() * -F.logsigmoid(margin)
    loss = (alpha * loss).where(positive, (1 - alpha) * loss)
    if weight is not None:
        check_shape("weight", weight, input.shape[1:])
        loss = loss * F.pad(weight, (0, 1), value=1)[target, None]
    if reduction == "none":
        return loss
    return loss.sum() / (max(len(input), 1) if reduction == "mean" else 1)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    *unused_args: Any,
) -> Tensor:
    """Run `ops.deform_conv2d` in the dtype of `offset`, as mmcv does.

    `unused_args` are the group counts, which the shapes imply, and mmcv's buffer options.
    """
    input, weight = input.type_as(offset), weight.type_as(offset)
    return ops.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    *unused_args: Any,
) -> Tensor:
    """Run `ops.deform_conv2d` with `mask` and `bias`, in the dtype of `offset`.

    `offset` and `mask` may be larger than the output. `unused_args` are the group counts.
    """
    input, weight = input.type_as(offset), weight.type_as(offset)
    size = compute_output_size(input, weight, stride, padding, dilation)
    offset, mask = (_truncate_maps(maps, *size) for maps in (offset, mask))
    return ops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _truncate_maps(maps: Tensor, height: int, width: int) -> Tensor:
    """View the first values of each image's `maps` as maps of `height` x `width`.

    mmcv's kernel reads oversized maps this way. DyHead passes such maps, and its published weights
    depend on this layout.
    """
    if maps.dim() != 4 or maps.shape[2] < height or maps.shape[3] < width:
        return maps  # the op raises the shape error
    batch, channels = maps.shape[:2]
    return maps.flatten(1)[:, : channels * height * width].view(batch, channels, height, width)


class DCN(DeformConv2dPack, nn.Conv2d):
    """`DeformConv2dPack` with mmcv's behavior: deformable at every kernel size."""

    plain_kernels = ()

    @deprecated_api_warning({"deformable_groups": "deform_groups"})
    def __init__(self, *args: Any, im2col_step: int = 32, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # im2col_step only sizes mmcv's buffer


class DCNv2(ModulatedDeformConv2dPack, nn.Conv2d):
    """The modulated version of `DCN`. Its mask is mmcv's, so checkpoints are interchangeable."""

    plain_kernels = ()

    @deprecated_api_warning({"deformable_groups": "deform_groups"})
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mask_gain = None


def _patch_deform_conv(module: Any) -> None:
    module.deform_conv2d = deform_conv2d
    MODELS.register_module(module=DCN, force=True)


def _patch_modulated_deform_conv(module: Any) -> None:
    module.modulated_deform_conv2d = modulated_deform_conv2d
    MODELS.register_module(module=DCNv2, force=True)


def _patch_deform_roi_pool(module: Any) -> None:
    module.deform_roi_pool = deform_roi_pool

    def allow_empty_rois(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        base_forward = module.DeformRoIPool.forward  # the packs cannot reshape an empty result
        return lambda self, input, rois: (forward if len(rois) else base_forward)(self, input, rois)

    for pack in (module.DeformRoIPoolPack, module.ModulatedDeformRoIPoolPack):
        pack.forward = allow_empty_rois(pack.forward)


def patch_mmcv_ops() -> None:
    """Replace the functions in `mmcv.ops` with these, as each of its modules is imported."""
    register_import_hook("mmcv.ops.deform_conv", _patch_deform_conv)
    register_import_hook("mmcv.ops.modulated_deform_conv", _patch_modulated_deform_conv)
    register_import_hook("mmcv.ops.deform_roi_pool", _patch_deform_roi_pool)
    register_import_hook(
        "mmcv.ops.roi_align", lambda module: setattr(module, "roi_align", roi_align)
    )
    register_import_hook(
        "mmcv.ops.focal_loss",
        lambda module: setattr(module, "sigmoid_focal_loss", sigmoid_focal_loss),
    )
