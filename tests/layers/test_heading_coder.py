"""Tests of heading codes, from the loss to tiled prediction."""

import math

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.sliding_window import SlidingWindow
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.images.rasters import ArrayRaster
from s2anet.layers.decoding.heading_coder import compute_side_logits, decode_headings
from s2anet.layers.decoding.outputs import Instances
from s2anet.layers.decoding.postprocessing import vote_boxes
from s2anet.models import CascadeS2ANetHead, RotatedRetinaHead, S2ANetHead
from s2anet.structures.records import Detections
from tests.support.arrows import compute_corners
from tests.support.fake_backend import FakeBackend, draw_boxes

SMALL_HEAD = {"num_classes": 2, "in_channels": 8, "feat_channels": 8, "anchors": {"strides": [8]}}
HEADING_STAGE = {"heading_weight": 1}
HEADS = {
    S2ANetHead: {"odm": HEADING_STAGE},
    CascadeS2ANetHead: {"stages": [{}, HEADING_STAGE]},
    RotatedRetinaHead: {"stage": HEADING_STAGE},
}


def encode_heading(heading):
    return [3 * math.cos(heading), 3 * math.sin(heading), 0, 0]


def test_side_logits_match_fourier_series():
    codes, start_angles = torch.randn(50, 4), 7 * torch.randn(50)
    angles = start_angles[:, None] + torch.arange(4) * math.pi / 2
    harmonics = torch.stack([angles.cos(), angles.sin(), (2 * angles).cos(), (2 * angles).sin()], 1)
    torch.testing.assert_close(
        compute_side_logits(codes, start_angles),
        (codes[..., None] * harmonics).sum(1),
        atol=1e-4,
        rtol=0,
    )


def test_heading_decoding_is_invariant_to_box_form():
    forms = [(30, 10, 0.3), (30, 10, 0.3 - math.pi), (10, 30, 0.3 + math.pi / 2)]
    for side in range(4):
        heading = 0.3 + side * math.pi / 2
        detections = decode_headings(
            torch.tensor([[0, 0, *form, *encode_heading(heading + 0.5)] for form in forms])
        )
        assert detections[:, 5].tolist() == pytest.approx([heading] * 3)
        assert detections[:, 6].tolist() == pytest.approx([detections[0, 6].item()] * 3)


def test_vote_boxes_majority_heading_overrides_top_score():
    boxes = torch.tensor([[9, 9, 30, 10, 0, *encode_heading(a)] for a in (0, math.pi, math.pi)])
    candidates = Instances(boxes, torch.tensor([0.9, 0.8, 0.8]), torch.zeros(3, dtype=torch.long))
    voted_boxes = vote_boxes(candidates.select(slice(1)), candidates, 0.5)
    assert decode_headings(voted_boxes)[0, 5] == pytest.approx(math.pi)


@pytest.mark.parametrize("head_type", HEADS)
def test_heading_loss_counts_only_known_headings(head_type):
    with DefaultScope.overwrite_default_scope("mmdet"):
        head = head_type(**SMALL_HEAD, **HEADS[head_type])
    features = [torch.randn(1, 8, 8, 8)]

    def compute_losses(*heading):
        sample = DetDataSample(metainfo={"pad_shape": (64, 64)})
        boxes = torch.tensor([[30, 30, 36, 28, 0.1, *heading]])
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([1]))
        head.zero_grad()
        sum((losses := head.loss(features, [sample])).values()).backward()
        assert all(p.grad.isfinite().all() for p in head.parameters() if p.grad is not None)
        assert head.front_probe.output.weight.grad is not None  # or distributed training would hang
        return losses.pop("loss_front").item(), sum(losses.values()).item()

    (plain_auxiliary, plain), (auxiliary, headed) = compute_losses(), compute_losses(0.1)
    assert compute_losses(math.nan) == pytest.approx((0, plain))
    assert plain_auxiliary == 0 < auxiliary
    assert headed - plain == pytest.approx(math.log(4), abs=0.02)  # four equally likely sides


def test_detections_with_headings_start_polygons_at_front():
    boxes = np.array([[50, 40, 34, 16, 1.0, 1.0 + side * math.pi / 2, 0.9] for side in range(4)])
    detections = Detections.from_model(boxes, np.ones(4), np.array([0, 0, 0, 1]), "ab", ["a"])
    sides = [(34, 16), (16, 34), (34, 16)]
    expected = [
        compute_corners(50, 40, box[5], *side) for box, side in zip(boxes, sides, strict=False)
    ]
    np.testing.assert_allclose(detections.corners[:3], expected)
    assert np.isnan([detections.headings[3], detections.heading_scores[3]]).all()


class FakeHeadingBackend(FakeBackend):
    """A backend that gives every detection the same `heading`."""

    heading = 0

    @property
    def card(self):
        return type(card := super().card)(**vars(card) | {"heading": ("ship",)})

    def _detect(self, gray, score_thr):
        boxes, scores, labels = super()._detect(gray, score_thr)
        return np.c_[boxes, np.tile([self.heading, 0.8], (len(boxes), 1))], scores, labels


@pytest.mark.parametrize("length", [24, 100, 270])
def test_sliding_window_preserves_heading_across_tiles(length):
    rng, backend = np.random.default_rng(0), FakeHeadingBackend()
    for backend.heading in rng.uniform(0, 2 * np.pi, 8):
        box = (*rng.uniform(150, 170, 2), length, 14, backend.heading)
        scene = TiledImage.from_raster(
            ArrayRaster(draw_boxes((416, 320), [box])), backend.card, PredictionOptions()
        )
        detections = SlidingWindow(backend).run(scene)
        assert np.cos(detections.headings - backend.heading).tolist() == [
            pytest.approx(1, abs=0.01)
        ]
        assert np.sin(detections.headings - detections.boxes[:, 4]) == pytest.approx(0, abs=1e-6)
