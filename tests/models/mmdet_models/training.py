"""Reduces an mmdet COCO config to a few steps on the `coco` fixture's data, and runs it."""

import torch
from mmengine.runner import Runner

from tests.support.engine_fixtures import skip_config_formatting

CHANNELS = 32  # mmdet's heads use GroupNorm with 32 groups


def get_small_model_options(model):
    widths = [channels // 16 for channels in model.neck.in_channels]
    options = {
        "backbone": dict(base_channels=4, init_cfg=None, zero_init_residual=False),
        "neck": dict(in_channels=widths, out_channels=CHANNELS),
    }
    head = dict(in_channels=CHANNELS, feat_channels=CHANNELS)
    if "roi_head" not in model:
        head |= dict(num_classes=1, stacked_convs=1)
        return options | {"bbox_head": head, "test_cfg": dict(score_thr=0, nms_pre=20)}
    deformable = "output_channels" in model.roi_head.bbox_roi_extractor.roi_layer
    layer = dict(output_channels=CHANNELS, deform_fc_channels=8) if deformable else {}
    return options | {
        "rpn_head": head,
        # With this finest scale, the small RoIs of these images spread over the levels.
        "roi_head.bbox_roi_extractor": dict(out_channels=CHANNELS, finest_scale=8, roi_layer=layer),
        "roi_head.bbox_head": dict(in_channels=CHANNELS, fc_out_channels=16, num_classes=1),
        "train_cfg.rpn_proposal.max_per_img": 40,
        "test_cfg": dict(rpn=dict(max_per_img=20), rcnn=dict(score_thr=0)),
    }


def get_small_options(cfg):
    options = {f"model.{key}": value for key, value in get_small_model_options(cfg.model).items()}
    for role, split in (("train", "train"), ("test", "val")):
        options[f"{role}_dataloader"] = dict(num_workers=0, persistent_workers=False)
        options[f"{role}_dataloader.dataset"] = dict(
            data_root="data/mine/",
            metainfo=dict(classes=("ship",)),
            ann_file=f"{split}.json",
            data_prefix=dict(img="images/"),
            filter_cfg=None,
            pipeline=[
                dict(type="LoadImageFromFile"),
                dict(type="LoadAnnotations"),
                dict(type="Resize", scale=(144, 96), keep_ratio=True),
                dict(type="PackDetInputs"),
            ],
        )
    return options | {
        "val_cfg": None,
        "val_dataloader": None,
        "val_evaluator": None,
        "test_evaluator.ann_file": "data/mine/val.json",
        "train_cfg.max_epochs": 1,
        "log_level": "ERROR",
        "work_dir": "run",
        "randomness": dict(seed=0),
    }


def train_and_test(cfg):
    """Train and test `cfg`, check that every parameter gets a gradient, and return the model."""
    for key, value in get_small_options(cfg).items():
        cfg.merge_from_dict({key: value})
    runner, names_with_grad = Runner.from_cfg(skip_config_formatting(cfg)), set()
    trainable = {name: p for name, p in runner.model.named_parameters() if p.requires_grad}
    for name, parameter in trainable.items():
        parameter.register_hook(lambda grad, name=name: names_with_grad.add(name))
    model = runner.train()
    assert names_with_grad == set(trainable)
    assert all(torch.isfinite(parameter).all() for parameter in model.parameters())
    assert 0 <= runner.test()["coco/bbox_mAP"] <= 1
    return model
