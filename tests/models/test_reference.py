"""Compares the head with other implementations' stored outputs, using their weights."""

import json

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from s2anet.datasets import LoadImage
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.engine.checkpoints.weights import load_weights
from s2anet.engine.config.testing import build_test_config
from s2anet.engine.converters import LINEAGES
from s2anet.structures.boxes import polygons_to_boxes


def assert_same_boxes(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_allclose(actual[..., :4], expected[..., :4], atol=0.02, rtol=0)
    np.testing.assert_allclose(actual[..., 4], expected[..., 4], atol=5e-4, rtol=0)


@pytest.mark.parametrize("lineage", LINEAGES)
@torch.no_grad()
def test_head_outputs_losses_and_detections_match_reference(shared, backend, lineage):
    from mmdet.datasets.transforms import PackDetInputs

    directory = shared / "reference/lineages"
    expected = json.loads((directory / lineage / "expected.json").read_text())
    levels = np.load(directory / lineage / "levels.npz")
    cfg, checkpoint = build_test_config(directory / lineage / "checkpoint.pth", None, {})
    assert checkpoint.card.lineage == lineage
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model).eval()
    load_weights(model, checkpoint)

    packed = PackDetInputs()(LoadImage()({"img_path": directory / "image.png"}))
    objects, sample = read_labels(directory / "labels.txt"), packed["data_samples"]
    boxes = torch.tensor(polygons_to_boxes(objects.polygons), dtype=torch.float32)
    labels = torch.tensor([expected["classes"].index(name) for name in objects.names])
    sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
    batch = model.data_preprocessor({"inputs": [packed["inputs"]], "data_samples": [sample]})

    for name, predictions in zip(("fam", "odm"), model(**batch, mode="tensor"), strict=True):
        for k, (anchors, deltas, logits) in enumerate(predictions):
            np.testing.assert_allclose(deltas[0], levels[f"{name}_deltas_{k}"], atol=5e-4, rtol=0)
            np.testing.assert_allclose(logits[0], levels[f"{name}_logits_{k}"], atol=3e-3, rtol=0)
            if name == "odm":
                assert_same_boxes(anchors[0], levels[f"refined_anchors_{k}"])
        anchors = torch.cat([level.anchors.flatten(0, 2) for level in predictions])
        valid = torch.ones(len(anchors), dtype=torch.bool)
        np.testing.assert_array_equal(
            getattr(model.bbox_head, name).assigner.assign(anchors, boxes, valid),
            np.concatenate([levels[f"{name}_assigned_{k}"].ravel() for k in range(5)]),
        )

    losses = {k.removeprefix("loss_"): v.item() for k, v in model(**batch, mode="loss").items()}
    assert losses == pytest.approx(expected["losses"], rel=1e-4)

    detections, reference = model(**batch, mode="predict")[0].pred_instances, expected["detections"]
    assert detections.labels.tolist() == reference["labels"]
    np.testing.assert_allclose(detections.scores, reference["scores"], atol=5e-4, rtol=0)
    assert_same_boxes(detections.bboxes, reference["boxes"])
