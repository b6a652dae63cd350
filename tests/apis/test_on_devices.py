"""Inference on a GPU and in half precision."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from s2anet import Detector
from s2anet.apis.backends.loading import load_backend
from s2anet.errors import UserError
from tests.support.devices import DEVICES
from tests.support.marks import GPU
from tests.support.models import write_shallow_checkpoint

IMAGE = np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_shallow_checkpoint(tmp_path_factory.mktemp("checkpoint"), levels=2)


def test_half_cpu_with_bfloat16_uses_bfloat16(checkpoint, monkeypatch):
    monkeypatch.setattr("s2anet.apis.backends.pytorch.has_bfloat16", lambda _: True)
    full, half = (Detector(checkpoint, device="cpu", half=half) for half in (False, True))
    assert next(half.model.backbone.parameters()).dtype == torch.bfloat16
    actual, expected = (detector.predict(IMAGE, score_thr=0) for detector in (half, full))
    np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], rtol=0.1)


def test_half_cpu_with_sparse_runs_dense_head_on_full_batch(checkpoint, monkeypatch):
    monkeypatch.setattr("s2anet.apis.backends.pytorch.has_bfloat16", lambda _: True)
    backend, batch_sizes = load_backend(checkpoint, device="cpu", half=True, sparse=True), set()
    classifier = backend.model.bbox_head.odm.classify
    classifier.register_forward_pre_hook(lambda _, args: batch_sizes.add(len(args[0])))
    backend.detect([IMAGE, IMAGE])
    assert batch_sizes == {2}


def test_half_cpu_without_bfloat16_uses_float32(checkpoint, monkeypatch):
    monkeypatch.setattr("s2anet.apis.backends.pytorch.has_bfloat16", lambda _: False)
    full, half = (Detector(checkpoint, device="cpu", half=half) for half in (False, True))
    assert next(half.model.parameters()).dtype == torch.float32
    np.testing.assert_array_equal(half.predict(IMAGE).boxes, full.predict(IMAGE).boxes)


def test_half_exported_model_raises():
    with pytest.raises(UserError, match=r"model\.onnx is an exported model.*half"):
        Detector("model.onnx", half=True)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_detector_on_gpu_matches_cpu(checkpoint, device):
    expected = Detector(checkpoint, device="cpu").predict(IMAGE, score_thr=0)
    # Rounding to half precision affects NMS.
    for half, min_fraction, tolerance in ((False, 1, 0.01), (True, 0.8, 0.5)):
        detector = Detector(checkpoint, device=device, half=half)
        assert (next(detector.model.bbox_head.parameters()).dtype == torch.float16) == half
        actual = detector.predict(IMAGE, score_thr=0)
        distances = np.abs(actual.polygons[:, None] - expected.polygons).max(axis=2).min(axis=0)
        assert len(distances) > 3 and (distances < tolerance).mean() >= min_fraction


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_detector_gpu_out_of_memory_halves_batch(checkpoint, device):
    detector = Detector(checkpoint, device=device)
    scene, options = np.tile(IMAGE, (23, 31, 1)), {"tile": 1024, "overlap": 0, "score_thr": 0.5}
    torch.cuda.reset_peak_memory_stats()
    expected = detector.predict(scene, batch_size=2, **options)
    limit = torch.cuda.max_memory_allocated() + (100 << 20)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    oom_count = torch.cuda.memory_stats()["num_ooms"]
    try:
        actual = detector.predict(scene, batch_size=12, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > oom_count and len(actual) == len(expected)


def load_float16_backend(checkpoint, device):
    """Load `checkpoint` in float16, even on a CPU, where `half` selects bfloat16."""
    return replace(
        load_backend(checkpoint, device=device), dtype=torch.float16
    ).optimize_for_inference(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "config",
    [
        "s2anet_r50_fpn_1x_dota",
        "s2anet-ga-deformconv_r50_fpn_1x_dota",
        "s2anet-deformconv_r50_fpn_1x_dota",
        "cascade-s2anet-2s_r50_fpn_1x_dota",
        "rotated-retinanet_r50_fpn_1x_dota",
    ],
)
def test_float16_each_head_matches_float32(tmp_path, config, device):
    checkpoint = write_shallow_checkpoint(tmp_path, config)
    ((_, expected, _),) = load_backend(checkpoint, device=device).detect([IMAGE], score_thr=0)
    ((boxes, scores, _),) = load_float16_backend(checkpoint, device).detect([IMAGE], score_thr=0)
    assert boxes.dtype == np.float32 and scores[0] == pytest.approx(expected[0], rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", ["backbone.conv1", "bbox_head.odm.classify.tower.0"])
def test_float16_overflow_raises(checkpoint, layer, device):
    backend = load_float16_backend(checkpoint, device)
    backend.model.get_submodule(layer).weight.fill_(6e4)
    with pytest.raises(UserError, match="overflows half precision"):
        backend.detect([IMAGE])


@pytest.mark.parametrize("is_supported", [False, True])
def test_half_on_cpu_stem_dtype_follows_bfloat16_support(checkpoint, monkeypatch, is_supported):
    monkeypatch.setattr("s2anet.apis.backends.pytorch.has_bfloat16", lambda _: is_supported)
    expected = Detector(checkpoint, device="cpu").predict(IMAGE, score_thr=0)
    detector = Detector(checkpoint, device="cpu", half=True)
    assert (
        detector.model.backbone.conv1.weight.dtype == (torch.float32, torch.bfloat16)[is_supported]
    )
    actual = detector.predict(IMAGE, score_thr=0)
    assert actual.scores[0] == pytest.approx(expected.scores[0], rel=0.1)
