"""`ImagePyramidDetector`, and the selection of `RotatedDetector` when a model is built."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch.testing import assert_close

from s2anet.apis.backends.loading import load_backend
from s2anet.apis.benchmark import Runtime, measure_runtime
from s2anet.apis.export.graph import DenseDetector
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.detectors.rotated_detector import RotatedDetector, adapt_model_config
from tests.support.models import (
    PAPER_CONFIG,
    detect_with_mmdet,
    load_shallow_config,
    write_shallow_checkpoint,
)

IMAGE = np.random.default_rng(0).integers(256, size=(128, 192, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The same weights in a plain detector, and in one that halves the image once."""
    pyramid_fields = {"type": "s2anet.ImagePyramidDetector", "halvings": 1}
    return (
        write_shallow_checkpoint(tmp_path_factory.mktemp("plain")),
        write_shallow_checkpoint(tmp_path_factory.mktemp("pyramid"), **pyramid_fields),
    )


def build_adapted_model(model_config):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(adapt_model_config(model_config))


def test_pyramid_one_halving_appends_outputs_of_halved_image(checkpoints):
    plain, pyramid = (DenseDetector(load_backend(p, device="cpu").model) for p in checkpoints)
    images = 255 * torch.rand(2, 3, 128, 192)
    (boxes, scores), (half_boxes, half_scores) = plain(images), plain(F.avg_pool2d(images, 2))
    rescaled_boxes = half_boxes * torch.tensor([2, 2, 2, 2, 1])
    expected = torch.cat([boxes, rescaled_boxes], dim=1), torch.cat([scores, half_scores], dim=1)
    assert_close(pyramid(images), expected, atol=1e-2, rtol=1e-4)


def test_pyramid_dense_and_sparse_backends_match_mmdet(checkpoints, monkeypatch):
    _, pyramid = checkpoints
    monkeypatch.setattr("s2anet.models.dense_heads.sparse.GATE_THRESHOLD", 1e-9)
    expected = detect_with_mmdet(pyramid, IMAGE)
    for sparse in (False, True):
        ((boxes, _, _),) = load_backend(pyramid, device="cpu", sparse=sparse).detect([IMAGE])
        assert_close(boxes, expected.bboxes.numpy(), atol=5e-3, rtol=0)
    plain_count, pyramid_count = (
        len(load_backend(path).detect([IMAGE], score_thr=0)[0][0]) for path in checkpoints
    )
    assert pyramid_count > plain_count


@pytest.mark.parametrize("sparse", [False, True])
def test_benchmark_pyramid_stage_times_sum_to_at_most_total(checkpoints, sparse):
    runtime = Runtime("PyTorch", checkpoints[1], device="cpu", sparse=sparse)
    timing = measure_runtime(runtime, [IMAGE], torch.get_num_threads())
    assert timing.stages.keys() == {"input", "backbone", "neck", "head", "boxes"}
    assert min(timing.stages.values()) > 0 and sum(timing.stages.values()) <= timing.seconds


@pytest.mark.parametrize("detector_type", ["SingleStageDetector", "mmdet.RetinaNet"])
def test_adapt_model_config_mmdet_detector_builds_rotated_detector(detector_type):
    model_config = load_shallow_config(PAPER_CONFIG, 1).model
    model_config.type = detector_type
    model = build_adapted_model(model_config)
    assert type(model) is RotatedDetector
    assert type(model.data_preprocessor) is NonBlockingPreprocessor
    assert model_config.type == detector_type
    assert model_config.data_preprocessor.type == "DetDataPreprocessor"


def test_adapt_model_config_detector_subclass_keeps_overrides():
    class ZeroFeatureDetector(SingleStageDetector):
        def extract_feat(self, images):
            return [0 * level for level in super().extract_feat(images)]

    model_config = load_shallow_config(PAPER_CONFIG, 1).model
    model = copy.deepcopy(build_adapted_model({**model_config, "type": ZeroFeatureDetector}))
    assert isinstance(model, ZeroFeatureDetector)
    (level,) = model.eval().forward_last_stage(torch.randn(2, 3, 32, 32))
    assert level.logits[0].equal(level.logits[1])


def test_adapt_model_config_mmdet_head_keeps_detector_type():
    model_config = {"type": "RetinaNet", "bbox_head": {"type": "RetinaHead"}}
    with DefaultScope.overwrite_default_scope("mmdet"):
        assert adapt_model_config(model_config) == model_config
