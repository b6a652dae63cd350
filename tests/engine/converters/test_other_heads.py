"""Tests of third-party cascades, RetinaNets and ablations, which have no reference outputs.

The keys are written as those projects name them. test_beside_mmrotate.py runs mmrotate's models.
"""

import math

import pytest
import torch

from s2anet.apis.backends.loading import load_backend
from s2anet.compat.checkpoint_loaders import load_checkpoint_file
from s2anet.errors import UserError
from s2anet.models import RotatedIoULoss


@pytest.fixture(scope="module")
def authors_checkpoint(shared):
    return load_checkpoint_file(shared / "reference/lineages/authors_master/checkpoint.pth")


def make_conv(name, out_channels, in_channels=32, kernel=3, bias=True):
    weight = {f"{name}.weight": torch.randn(out_channels, in_channels, kernel, kernel) / 20}
    return weight | {f"{name}.bias": torch.randn(out_channels)} if bias else weight


def make_towers(prefix, depth):
    names = [f"{prefix}.{branch}_convs.{n}.conv" for branch in ("reg", "cls") for n in range(depth)]
    return {key: value for name in names for key, value in make_conv(name, 32).items()}


@pytest.fixture
def load_head(authors_checkpoint, tmp_path):
    def save_and_load(head, config=None, **options):
        body = {
            k: v
            for k, v in authors_checkpoint["state_dict"].items()
            if not k.startswith("bbox_head")
        }
        meta = {"config": config} if config else {}
        torch.save({"state_dict": body | head, "meta": meta}, tmp_path / "source.pth")
        return load_backend(tmp_path / "source.pth", device="cpu", **options).model.bbox_head

    return save_and_load


def test_authors_cascade_head_is_converted(load_head):
    head = {}
    for stage in ("bbox_head.0", "bbox_head.1"):
        head |= make_towers(stage, 2) | make_conv(f"{stage}.align_conv.deform_conv", 32, bias=False)
        head |= make_conv(f"{stage}.bbox_reg", 5) | make_conv(f"{stage}.bbox_cls", 15)
    converted = load_head(
        head,
        "model = dict(bbox_head=[dict(), dict(loss_bbox=dict(type='RotatedIoULoss'))])\n"
        "train_cfg = dict(stage_cfg=[dict(), dict(assigner=dict(pos_iou_thr=0.6))])",
    )
    first, second = converted.stages
    assert torch.equal(second.align_conv.weight, head["bbox_head.1.align_conv.deform_conv.weight"])
    assert torch.equal(first.classify.tower[1].bias, head["bbox_head.0.cls_convs.1.conv.bias"])
    assert isinstance(second.loss_bbox, RotatedIoULoss) and second.assigner.pos_iou_thr == 0.6
    limits = first.coder.max_log_size, second.coder.max_log_size
    assert limits == pytest.approx((13.8155, 4.1352), abs=1e-4)


def test_retinanet_lineage_comes_from_config_or_option(load_head):
    head = make_towers("bbox_head", 4) | make_conv("bbox_head.retina_reg", 90)
    head |= make_conv("bbox_head.retina_cls", 18)
    config = (
        "PI = 3.14\nmodel = dict(bbox_head=dict(type='RetinaHeadRotated', anchor_angles=[0, PI/2]))"
    )
    converted = load_head(head, config)
    assert converted.num_classes == 1 and converted.anchors.centered
    assert converted.anchors.shapes[1] == pytest.approx((4 * math.sqrt(2), 4 / math.sqrt(2), 1.57))

    head |= make_conv("bbox_head.retina_reg", 45)
    with pytest.raises(UserError, match="--lineage"):
        load_head(head)
    converted = load_head(head, lineage="mmrotate0")
    assert (
        converted.num_classes == 2
        and converted.anchors.shapes[0] == (4, 4, 0)
        and not converted.anchors.centered
    )


@pytest.mark.parametrize(
    ("layer", "guide_channels"),
    [("ConvAlignment", 0), ("DeformConvAlignment", 32), ("GuidedDeformConvAlignment", 5)],
)
def test_authors_ablation_heads_are_converted(load_head, authors_checkpoint, layer, guide_channels):
    stored = authors_checkpoint["state_dict"].items()
    head = {k: v for k, v in stored if "bbox_head" in k and "align" not in k and "or_conv" not in k}
    head |= make_conv("bbox_head.align_conv", 32, bias=not guide_channels) | make_conv(
        "bbox_head.or_conv", 32
    )
    head |= make_conv("bbox_head.odm_cls_convs.0.conv", 32)
    head |= (
        make_conv("bbox_head.align_conv_offset", 18, guide_channels, 1) if guide_channels else {}
    )
    converted = load_head(
        {key.replace("bbox_head", "rbox_head"): value for key, value in head.items()}
    )
    assert type(converted.align_convs[0]).__name__ == layer
    assert torch.equal(converted.align_convs[0].conv.weight, head["bbox_head.align_conv.weight"])
    assert torch.equal(converted.or_conv.weight, head["bbox_head.or_conv.weight"])
