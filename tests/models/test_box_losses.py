"""Tests of the losses on decoded boxes."""

import math

import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from s2anet.models import KLDLoss, ProbIoULoss, RotatedIoULoss
from tests.models.head_inputs import build_small_head, make_features, make_sample
from tests.support import oracles

LOSSES = ["RotatedIoULoss", "KLDLoss", "ProbIoULoss"]


@pytest.fixture
def pairs():
    return oracles.make_random_boxes(50, 20).double(), oracles.make_random_boxes(50, 20).double()


def compute_covariance(boxes, divisor):
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
    return rotation @ torch.diag_embed(boxes[:, 2:4] ** 2 / divisor) @ rotation.mT


def test_iou_loss_matches_shapely(pairs):
    iou = torch.tensor([oracles.compute_exact_iou(a, b) for a, b in zip(*pairs, strict=True)])
    assert_close(
        RotatedIoULoss().compute_pair_losses(*pairs).float(), -iou.clamp(min=1e-6).log().float()
    )
    assert_close(RotatedIoULoss("linear", 2)(*pairs).float(), 2 * (1 - iou).mean().float())


def test_kld_loss_matches_torch_distributions(pairs):
    divergence = kl_divergence(
        *(MultivariateNormal(b[:, :2], compute_covariance(b, 4)) for b in pairs)
    )
    assert_close(KLDLoss().compute_pair_losses(*pairs), 1 - 1 / (1 + (1 + divergence).log()))


def test_probiou_loss_matches_integrated_hellinger_distance(pairs):
    axis = torch.arange(-70, 90, 0.4, dtype=torch.float64)
    grid, pairs = torch.cartesian_prod(axis, axis)[:, None], [boxes[:6] for boxes in pairs]
    p, q = (MultivariateNormal(b[:, :2], compute_covariance(b, 12)).log_prob(grid) for b in pairs)
    bhattacharyya = ((p + q) / 2).exp().sum(dim=0) * 0.4**2
    assert_close(
        ProbIoULoss().compute_pair_losses(*pairs), (1 - bhattacharyya).sqrt(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("loss", [RotatedIoULoss(), KLDLoss(), ProbIoULoss()], ids=LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_box_loss_extreme_boxes_give_finite_loss_and_gradient(loss, dtype):
    sizes = [(2000, 0.01), (0.01, 0.01), (3e4, 3e4), (0, 5), (30, 30), (300, 2)]
    boxes = torch.tensor([[x, 9, *size, t] for size in sizes for x, t in ((9, 0.7), (2e4, 0))])
    a, b = (boxes[k].to(dtype) for k in torch.cartesian_prod(*[torch.arange(len(boxes))] * 2).T)
    a = a.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(a, b)
    value.backward()
    assert value.dtype == torch.float32 and value.isfinite() and a.grad.isfinite().all()


@pytest.mark.parametrize("loss", [RotatedIoULoss(), KLDLoss(), ProbIoULoss()], ids=LOSSES)
def test_box_loss_equivalent_forms_give_zero(loss):
    box, same = torch.tensor([[[5, 6, 40, 10, 0.3]], [[5, 6, 10, 40, 0.3 - math.pi / 2]]])
    assert loss(box, same) < 2e-3


@pytest.mark.parametrize("name", LOSSES)
def test_stage_with_box_loss_passes_decoded_boxes(name):
    head = build_small_head(odm=dict(loss_bbox=dict(type=f"s2anet.{name}")))
    features = make_features(1)
    sample = make_sample(4)
    stage, gt_boxes = head.odm, sample.gt_instances.bboxes
    anchors, deltas, _ = (
        torch.cat([v.flatten(0, 2) for v in f]) for f in zip(*head(features)[1], strict=True)
    )
    gt_inds = stage.assigner.assign(anchors, gt_boxes, torch.ones(len(anchors)) > 0)
    pos_mask = gt_inds > 0
    expected = stage.loss_bbox(
        stage.coder.decode(anchors, deltas)[pos_mask], gt_boxes[gt_inds[pos_mask] - 1]
    )
    assert_close(head.loss(features, [sample])["loss_odm_bbox"], expected)

    with torch.autocast("cpu", torch.bfloat16):
        losses = head.loss(make_features(2), [sample, make_sample(0)])
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
