"""Compares the cascade, RetinaNet and the ablations with their definitions."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from s2anet.models import CascadeS2ANetHead, RotatedRetinaHead, S2ANetHead
from s2anet.ops import align_conv2d, deform_conv2d
from tests.models.head_inputs import build_small_head, make_features, make_sample

SMALL_HEAD = dict(num_classes=3, in_channels=8, feat_channels=16, hidden_std=0.2)


def test_cascade_stage_aligns_neck_features_on_previous_boxes():
    head, features = CascadeS2ANetHead(**SMALL_HEAD, stages=[{}, {}, {}]), make_features(2)
    x, stage_outputs = features[1], head(features)
    anchors = stage_outputs[0][1].anchors
    assert anchors[1, 2, 3].tolist() == [3 * 16 + 7.5, 2 * 16 + 7.5, 64, 64, 0]
    for stage, levels in zip(head.stages, stage_outputs, strict=True):
        aligned = align_conv2d(x, anchors, stage.align_conv.weight, 16).relu()
        assert_close(tuple(levels[1]), (anchors, stage.regress(aligned), stage.classify(aligned)))
        anchors = stage.coder.decode(anchors, levels[1].deltas)
    assert_close(head.forward_last_stage(features), stage_outputs[-1])

    losses = head.loss(features, [make_sample(3), make_sample(0)])
    (losses["loss_s3_cls"] + losses["loss_s3_bbox"]).backward()
    assert all(parameter.grad is None for parameter in head.stages[:2].parameters())


def test_retina_head_outputs_are_ordered_by_ratio_scale_and_angle():
    head = RotatedRetinaHead(**SMALL_HEAD, anchors=dict(angles=[0, 1]))
    head.stage.classify.output.weight.data.zero_()
    head.stage.classify.output.bias.data = torch.arange(18 * 3.0)
    ((level, *others),) = head(make_features(1))
    shapes = product((0.5, 1, 2), (0, 1 / 3, 2 / 3), (0, 1))
    for k, (ratio, octave, angle) in enumerate(shapes):
        size, index = 32 * 2**octave, 5 * 18 + k  # in column 5
        expected = [43.5, 19.5, size / math.sqrt(ratio), size * math.sqrt(ratio), angle]
        assert level.anchors[0, 2, index].tolist() == pytest.approx(expected, abs=1e-4)
        assert level.logits[0, 2, index].tolist() == [3 * k, 3 * k + 1, 3 * k + 2]
    valid_mask = head.anchors.compute_valid_mask(
        torch.tensor([[32, 64]]), [x.anchors for x in (level, *others)]
    )[0]
    assert valid_mask.sum() == 18 * (32 + 8 + 2 + 1 + 1)


@pytest.mark.parametrize("alignment", ["Conv", "DeformConv", "GA-DeformConv"])
def test_ablation_replaces_align_conv_and_or_conv(alignment):
    head, features = build_small_head(alignment=alignment, with_orconv=False), make_features(1)
    (fam, *_), (odm, *_) = head(features)
    x, layer = features[0], head.align_convs[0]
    if alignment == "Conv":
        aligned = F.conv2d(x, layer.conv.weight, layer.conv.bias, padding=1)
    else:
        guide = x if alignment == "DeformConv" else fam.deltas.permute(0, 3, 1, 2)
        aligned = deform_conv2d(x, layer.offset(guide), layer.conv.weight, padding=1)
        assert layer.offset.weight.std().item() == pytest.approx(0.1, rel=0.3)
    plain = F.conv2d(aligned, head.or_conv.weight, head.or_conv.bias, padding=1)
    assert_close(odm.logits, head.odm.classify(plain))
    odm.logits.sum().backward()
    assert (head.fam.regress.output.weight.grad is not None) == (alignment == "GA-DeformConv")


def test_head_without_num_classes_infers_it_from_weights():
    trained, untrained = build_small_head(), S2ANetHead(in_channels=8, feat_channels=16)
    untrained.load_state_dict(trained.state_dict())
    features = make_features(1)
    assert untrained.num_classes == 3
    assert_close(untrained(features), trained(features))
    with pytest.raises(RuntimeError, match="size mismatch"):
        S2ANetHead(15, 8, 16).load_state_dict(trained.state_dict())
