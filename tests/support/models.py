"""Small random-weight checkpoints of the shipped configs."""

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from s2anet.engine import load_config

PAPER_CONFIG = "s2anet_r50_fpn_1x_dota"
NARROW_HEAD = {"neck.out_channels": 16, "bbox_head.in_channels": 16, "bbox_head.feat_channels": 16}
NARROW_CSPNEXT = {"backbone.widen_factor": 1 / 16, "neck.in_channels": [16, 32, 64]}


def load_shallow_config(name, levels):
    """Load the shipped config `name` with few layers, since tracing time grows with their count."""
    fields = (
        NARROW_HEAD | {"backbone.init_cfg": None} | (NARROW_CSPNEXT if "cspnext" in name else {})
    )
    cfg = load_config(name, {f"model.{key}": value for key, value in fields.items()})
    model = cfg.model
    if model.backbone.type == "ResNet":
        model.backbone.update(depth=18, base_channels=8, num_stages=1, out_indices=(0,))
        model.backbone.update(strides=(2,), dilations=(1,))
        model.neck.update(in_channels=[8], start_level=0, num_outs=levels)
        anchors = dict(model.bbox_head.get("anchors", {}), strides=[8, 16][:levels])
        model.bbox_head.update(anchors=anchors)
    model.bbox_head.update(num_classes=2, stacked_convs=1)
    model.test_cfg.update(score_thr=0.012, nms_pre=60)
    return cfg


def write_shallow_checkpoint(directory, name=PAPER_CONFIG, levels=1, **model_fields):
    """Write `directory`/model.pth for the config `name`. Equal layers get equal random weights."""
    cfg = load_shallow_config(name, levels)
    cfg.model.update(model_fields)
    with torch.random.fork_rng(devices=[]), DefaultScope.overwrite_default_scope("mmdet"):
        torch.manual_seed(0)
        weights = MODELS.build(cfg.model).state_dict()
        for key, value in weights.items():
            if "running_" in key:
                value.uniform_(0.5, 1.5)
            elif value.dim() == 4:  # so that both boxes and scores depend on the image
                gain = 0.1 if "regress.output" in key else 1.2
                value.normal_(0, gain / value[0].numel() ** 0.5)
    vars(cfg)["_format_python_code"] = False  # yapf is slow
    meta = {"cfg": cfg.pretty_text, "dataset_meta": {"classes": ("plane", "船")}}
    torch.save({"state_dict": weights, "meta": meta}, directory / "model.pth")
    return directory / "model.pth"


def detect_with_mmdet(checkpoint, image):
    """Return the instances that mmdet's inference API detects in `image`."""
    from mmdet.apis import inference_detector, init_detector

    cfg = Config.fromstring(torch.load(checkpoint)["meta"]["cfg"], ".py")
    model = init_detector(cfg, str(checkpoint), "random", "cpu")
    return inference_detector(model, image).pred_instances
