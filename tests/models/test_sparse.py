"""Sparse inference in the S2A-Net head."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from s2anet import Detector
from s2anet.engine.checkpoints.model_loading import _to_plain_conv
from s2anet.models import CascadeS2ANetHead, S2ANetHead
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.models.dense_heads import sparse
from tests.support.models import write_shallow_checkpoint

HEADS = {
    "paper": {},
    "small": {"fam_convs": (2, 0), "odm_convs": (0, 1), "odm": {"output_kernel": 1}},
    "mmrotate": {"align_per_level": True, "fam": {"output_kernel": 3}, "with_orconv": False},
}


def build_random_head(**settings):
    head = S2ANetHead(3, 16, 16, anchors={"strides": [8, 16]}, hidden_std=0.1, **settings)
    head.or_conv = _to_plain_conv(head.or_conv)
    optimize_for_cpu(head, "inference")
    return head.eval()


@pytest.mark.parametrize("settings", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("selected_count", [0, 1, 6, 900])
@torch.no_grad()
def test_sparse_head_cells_above_threshold_match_dense_head(settings, selected_count):
    head, features = build_random_head(**settings), [torch.randn(1, 16, 45, 58)]
    scores = head.fam.classify(features[0]).amax(dim=3).sigmoid()
    gate_threshold = scores.flatten().sort(descending=True).values[selected_count].item()
    (actual,) = sparse.forward_sparse_head(head, features, gate_threshold)
    dense = head.on_level(0, features[0], last_only=True)[-1]
    is_dense = selected_count > 100
    expected = (
        dense if is_dense else [field[scores > gate_threshold][None, None] for field in dense]
    )
    assert is_dense or actual.logits.shape[2] == selected_count
    assert_close(list(actual), list(expected), atol=1e-3, rtol=1e-4)


def test_is_sparse_supported_only_plain_head_returns_true():
    class Subclass(S2ANetHead):
        pass

    assert sparse.is_sparse_supported(S2ANetHead(1, 8, 8))
    unsupported = (
        Subclass(1, 8, 8),
        S2ANetHead(1, 8, 8, alignment="Conv"),
        CascadeS2ANetHead(1, 8, 8),
    )
    assert not sparse.is_sparse_supported(S2ANetHead(1, 8, 8, fam={"loss_cls": {"loss_weight": 0}}))
    assert not any(map(sparse.is_sparse_supported, unsupported))


def test_detector_low_first_stage_scores_skipped_unless_dense(tmp_path):
    path = write_shallow_checkpoint(tmp_path)
    content = torch.load(path)
    content["state_dict"]["bbox_head.fam.classify.output.bias"].fill_(-30)
    torch.save(content, path)
    image = np.random.default_rng(0).integers(256, size=(90, 130, 3), dtype=np.uint8)
    gated, dense = Detector(path, device="cpu"), Detector(path, device="cpu", sparse=False)
    assert len(gated.predict(image)) == 0 < len(dense.predict(image))
    assert len(gated.predict(image, score_thr=0)) == len(dense.predict(image, score_thr=0))
