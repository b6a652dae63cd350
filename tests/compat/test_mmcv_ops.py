"""Tests of mmcv's Python layers on the `mmcv._ext` stub."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import s2anet.registry  # noqa: F401  (lets mmcv.ops import)

# isort: split
from mmcv import ops
from mmcv.cnn import build_conv_layer
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss
from mmdet.models.necks import DyHead

from s2anet.layers import DeformConv2dPack, ModulatedDeformConv2dPack
from s2anet.ops import deform_conv2d
from tests.support.marks import COMPILED_MMCV

pytestmark = pytest.mark.skipif(COMPILED_MMCV, reason="the stub is not in use")


def reference_nms(boxes, scores, threshold, offset=0, labels=None):
    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    def is_suppressed(i, j):
        a, b = boxes[i].tolist(), boxes[j].tolist()
        intersection = compute_area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        same_class = labels is None or labels[i] == labels[j]
        return (
            same_class
            and intersection > 0
            and intersection / (compute_area(*a) + compute_area(*b) - intersection) > threshold
        )

    keep_indices = []
    for i in scores.argsort(descending=True).tolist():
        if not any(is_suppressed(i, j) for j in keep_indices):
            keep_indices.append(i)
    return keep_indices


def make_integer_boxes(count):
    """Return boxes on a coarse grid, where many IoUs equal a threshold and some areas are 0."""
    low = torch.randint(0, 12, (count, 2))
    return torch.cat([low, low + torch.randint(0, 11, (count, 2))], dim=1).float()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 0.7])
def test_nms_matches_reference_loop(threshold, offset):
    boxes, scores = make_integer_boxes(120), torch.rand(120)
    _, keep_indices = ops.nms(boxes, scores, threshold, offset)
    assert keep_indices.tolist() == reference_nms(boxes, scores, threshold, offset)


def test_nms_nan_scores_are_dropped():
    boxes, scores = make_integer_boxes(60), torch.rand(60)
    scores[40:] = torch.nan
    assert ops.nms(boxes, scores, 0.1)[1].tolist() == reference_nms(boxes[:40], scores[:40], 0.1)


def test_nms_batched_and_empty_inputs_match_reference():
    boxes, scores, labels = make_integer_boxes(80), torch.rand(80), torch.randint(0, 3, (80,))
    _, keep_indices = ops.batched_nms(boxes, scores, labels, dict(type="nms", iou_threshold=0.4))
    assert keep_indices.tolist() == reference_nms(boxes, scores, 0.4, labels=labels)
    assert ops.nms(torch.zeros(0, 4), torch.zeros(0), 0.5)[0].shape == (0, 5)


@pytest.mark.parametrize("gamma", [0.0, 2.0])
def test_focal_loss_matches_mmdet_python_version(gamma):
    logits, labels = (torch.randn(20, 3) * 3).requires_grad_(), torch.randint(0, 4, (20,))
    options = dict(weight=torch.rand(20), gamma=gamma, alpha=0.3, avg_factor=7)
    actual = sigmoid_focal_loss(logits, labels, **options)
    expected = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], **options)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


def test_focal_loss_with_class_weights_is_weighted_and_finite():
    logits = torch.tensor([[200.0, -200], [200, -200], [200, -200]], requires_grad=True)
    loss = ops.SigmoidFocalLoss(0.5, 0.25, torch.tensor([2.0, 3]))(logits, torch.arange(3))
    assert loss.item() == pytest.approx((0 + 3 * 200 + 0.75 * 200) / 3)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize("batch", [0, 33])
def test_deform_conv_layers_accept_any_batch_size(batch):
    x, offset, mask = (torch.randn(batch, channels, 4, 5) for channels in (2, 18, 9))
    layer = ops.DeformConv2d(2, 4, 3, padding=1)
    assert_close(layer(x, offset), deform_conv2d(x, offset, layer.weight, padding=1))
    layer = ops.ModulatedDeformConv2d(2, 4, 3, padding=1)
    expected = deform_conv2d(x, offset, layer.weight, layer.bias, padding=1, mask=mask)
    assert_close(layer(x, offset, mask), expected)


def test_ops_accept_mixed_dtypes_and_numpy_sizes():
    x, weight, one = torch.randn(1, 2, 4, 5).half(), torch.randn(4, 2, 3, 3), np.int64(1)
    offset, mask = torch.zeros(1, 18, 4, 5), torch.ones(1, 9, 4, 5)
    expected = torch.conv2d(x.float(), weight, padding=1)
    assert_close(ops.deform_conv2d(x, offset, weight, one, one), expected)
    assert_close(ops.modulated_deform_conv2d(x, offset, mask, weight, None, one, one), expected)
    assert ops.roi_align(x, torch.zeros(3, 5), one).shape == (3, 2, 1, 1)


def test_modulated_deform_conv_oversized_offsets_use_leading_values():
    layer, x = ops.ModulatedDeformConv2d(2, 4, 3, padding=1), torch.randn(2, 2, 3, 4)
    offset, mask = torch.randn(2, 18, 3, 4), torch.rand(2, 9, 3, 4)
    larger = (maps.repeat(1, 4, 1, 1).view(2, -1, 6, 8) for maps in (offset, mask))
    assert torch.equal(layer(x, *larger), layer(x, offset, mask))
    with pytest.raises(ValueError, match="offset must have shape"):
        layer(x, offset[:, :, :2], mask)
    levels = [torch.randn(2, 16, 6, 8), torch.randn(2, 16, 3, 4)]
    assert [x.shape for x in DyHead(16, 16, num_blocks=1)(levels)] == [x.shape for x in levels]


def test_dcnv2_loading_s2anet_pack_folds_mask_gain():
    pack, registered = (
        ModulatedDeformConv2dPack(4, 6),
        build_conv_layer(dict(type="DCNv2"), 4, 6, 3),
    )
    pack.conv_offset["weight"].data.normal_(std=0.2)
    registered.load_state_dict(pack.state_dict())
    mmcv_layer, x = ops.ModulatedDeformConv2dPack(4, 6, 3), torch.randn(2, 4, 5, 6)
    mmcv_layer.load_state_dict(registered.state_dict())
    assert_close(mmcv_layer(x), pack(x))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "name, pack_type, mmcv_type",
    [
        ("DCN", DeformConv2dPack, ops.DeformConv2dPack),
        ("DCNv2", ModulatedDeformConv2dPack, ops.ModulatedDeformConv2dPack),
    ],
)
def test_dcn_registered_layer_exchanges_weights_with_mmcv(name, pack_type, mmcv_type, size):
    with pytest.warns(DeprecationWarning, match="deform_groups"):
        layer = build_conv_layer(dict(type=name, deformable_groups=2), 4, 6, size)
    assert isinstance(layer, pack_type)
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.2)
    mmcv_layer, x = mmcv_type(4, 6, size, deform_groups=2), torch.randn(2, 4, 5, 6)
    mmcv_layer.load_state_dict(layer.state_dict())
    assert_close(layer(x), mmcv_layer(x))


@pytest.mark.parametrize("pack", [ops.DeformRoIPoolPack, ops.ModulatedDeformRoIPoolPack])
def test_deform_roi_pool_without_rois_returns_empty(pack):
    pooled = pack((2, 3), 4, deform_fc_channels=8)(torch.randn(1, 4, 5, 5), torch.zeros(0, 5))
    assert pooled.shape == (0, 4, 2, 3)


def test_missing_op_error_names_op_and_full_build():
    with pytest.raises(NotImplementedError, match=r"'roi_pool_forward'.*full build of mmcv"):
        ops.RoIPool(2)(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5))
