"""Tests of test-time augmentation."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from s2anet.engine import load_config
from s2anet.layers.decoding.outputs import HEADING_FIELDS
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models import MergeViews, RotatedBoxes
from tests.support import oracles
from tests.support.scenes import write_scene


class FakeDetector(torch.nn.Module):
    bbox_head = SimpleNamespace(postprocessing=Postprocessing())

    def test_step(self, data):
        (image,), (sample,) = data["inputs"], data["data_samples"]
        masks = FakeMasks((image[1:2] > 160).numpy())
        boxes = RotatedBoxes.from_instance_masks(masks).tensor
        boxes[:, :4] /= sample.scale_factor[0]
        detections = InstanceData(bboxes=boxes, scores=torch.rand(1), labels=torch.zeros(1).long())
        return [DetDataSample(metainfo=sample.metainfo, pred_instances=detections)]


class FakeMasks(list):
    def to_ndarray(self):
        return np.array(self)


def test_merge_views_flipped_and_zoomed_views_give_one_box(tmp_path):
    box = (60, 40, 80, 30, 0.4)
    write_scene(tmp_path, "a", (300, 200), [(box, "ship")])
    with DefaultScope.overwrite_default_scope("mmdet"):
        pipeline = Compose(load_config("s2anet_r18_fpn_tiny").tta_pipeline)
    batch = pseudo_collate([pipeline({"img_path": tmp_path / "images/a.png"})])
    assert len(batch["inputs"]) == 9
    (sample,) = MergeViews(FakeDetector()).test_step(batch)
    (merged_box,) = sample.pred_instances.bboxes
    assert oracles.compute_exact_iou(merged_box, box) > 0.9


def merge_views(views, **test_cfg):
    """Merge `views`, each a dict of the fields of its single-class detections."""
    detector = FakeDetector()
    detector.bbox_head = SimpleNamespace(postprocessing=Postprocessing(**test_cfg))
    samples = []
    for view in views:
        detections = InstanceData(
            **{name: torch.as_tensor(values) for name, values in view.items()}
        )
        detections.labels = torch.zeros(len(detections)).long()
        samples.append(DetDataSample(pred_instances=detections))
    return MergeViews(detector).merge_preds([samples])[0].pred_instances


@pytest.mark.parametrize(
    ("vote_iou_thr", "shift", "score"), [(None, 0, 0.8), (0.5, 0.15 / (0.64 + 0.15) * 10, 0.65)]
)
def test_merge_views_follows_head_vote_iou_thr(vote_iou_thr, shift, score):
    # The boxes have an IoU of 0.6, so their weights are 0.8^2 and 0.5^2 * 0.6.
    views = [
        {"bboxes": [[50.0, 20, 40, 10, 0]], "scores": [0.8]},
        {"bboxes": [[60.0, 20, 40, 10, 0]], "scores": [0.5]},
    ]
    detections = merge_views(views, vote_iou_thr=vote_iou_thr)
    assert detections.scores.tolist() == pytest.approx([score])
    assert oracles.compute_exact_iou(detections.bboxes[0], (50 + shift, 20, 40, 10, 0)) > 0.999


def test_merge_views_ranks_single_view_detection_last():
    true_positive, false_positive = [50.0, 20, 40, 10, 0], [50.0, 90, 40, 10, 0]
    views = [
        {"bboxes": [false_positive, true_positive], "scores": [0.9, 0.5]},
        {"bboxes": [true_positive], "scores": [0.7]},
        {"bboxes": torch.zeros(0, 5), "scores": torch.zeros(0)},
    ]
    detections = merge_views(views, vote_iou_thr=0.5)
    assert detections.scores.tolist() == pytest.approx([0.4, 0.3])
    assert detections.bboxes[:, 1].tolist() == pytest.approx([20, 90])


def test_merge_views_keeps_heading_of_top_scoring_view():
    heading, probability = HEADING_FIELDS
    views = [
        {"bboxes": [[50, 20, 40, 10, angle]], "scores": [score], heading: [front], probability: [p]}
        for angle, score, front, p in [(0.0, 0.8, np.pi, 0.9), (0.1, 0.7, 0.1, 0.6)]
    ]
    detections = merge_views(views, vote_iou_thr=0.5)
    angle = detections.bboxes[0, 4].item()
    assert 0.02 < angle < 0.05
    assert [detections.get(name).item() for name in HEADING_FIELDS] == pytest.approx(
        [np.pi + angle, 0.9]
    )


def test_merge_views_without_detections_is_empty():
    empty_view = {"bboxes": torch.zeros(0, 5), "scores": torch.zeros(0)}
    assert merge_views([empty_view, empty_view], vote_iou_thr=0.5).bboxes.shape == (0, 5)
