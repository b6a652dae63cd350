"""Comparisons with mmrotate's models on random weights. Skipped where it is not installed."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch.testing import assert_close

from s2anet.apis.backends.loading import load_backend

mmrotate = pytest.importorskip("mmrotate")


@pytest.mark.parametrize(
    ("name", "coder"),
    [
        ("s2anet/cascade-s2anet-le135_r50_fpn_1x_dota", {}),
        ("s2anet/s2anet-le135_r50_fpn_1x_dota", {"proj_xy": False, "norm_factor": 2}),
        ("s2anet/s2anet-le90_r50_fpn_1x_dota", {"target_stds": (0.1, 0.1, 0.2, 0.2, 0.1)}),
        ("rotated_retinanet/rotated-retinanet-rbox-le135_r50_fpn_1x_dota", {}),
        ("rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota", {}),
    ],
)
@torch.no_grad()
def test_converted_model_matches_mmrotate_detections(name, coder, tmp_path):
    from mmdet.structures import DetDataSample

    cfg = Config.fromfile(Path(mmrotate.__file__).parent / f".mim/configs/{name}.py")
    model = cfg.model
    model.backbone.update(depth=18, base_channels=8, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=32)
    # The threshold disables NMS, because mmcv's rotated IoU is inexact.
    model.test_cfg.update(nms_pre=20, nms=dict(type="nms_rotated", iou_threshold=9))
    for head in (
        model.get("bbox_head") or model.bbox_head_init,
        *model.get("bbox_head_refine", ()),
    ):
        head.update(in_channels=32, feat_channels=32)
        head.bbox_coder.update(coder)
        head.get("frm_cfg", {}).update(feat_channels=32)
    with DefaultScope.overwrite_default_scope("mmrotate"):
        reference = MODELS.build(model).eval()
    for key, weight in reference.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, (0.2 if "retina_" in key else 1.0) / weight[0].numel() ** 0.5)
    torch.save(
        {"state_dict": reference.state_dict(), "meta": {"cfg": cfg.pretty_text}}, tmp_path / "a"
    )

    image = torch.randint(256, (3, 200, 300), dtype=torch.uint8)
    sample = DetDataSample(metainfo={"img_shape": (200, 300), "scale_factor": (1, 1)})
    expected = reference.test_step({"inputs": [image], "data_samples": [sample]})[0].pred_instances
    ((boxes, scores, labels),) = load_backend(tmp_path / "a").detect(
        [image.permute(1, 2, 0).numpy()]
    )
    assert len(boxes) == 100 and labels.tolist() == expected.labels.tolist()
    assert_close(torch.tensor(scores), expected.scores, atol=5e-4, rtol=0)
    assert_close(torch.tensor(boxes), expected.bboxes, atol=0.02, rtol=0)
