# mmdet's ATSS, sized for a CPU, on horizontal boxes in COCO format.
# tools/benchmarks/alignment.py writes this data from SSDD.
_base_ = "mmdet::atss/atss_r50_fpn_1x_coco.py"

data_root = "data/ssdd_coco/"
classes = ("ship",)

model = dict(
    backbone=dict(
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(in_channels=[64, 128, 256], out_channels=64, num_outs=3),
    bbox_head=dict(
        num_classes=len(classes),
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        anchor_generator=dict(strides=[8, 16, 32], octave_base_scale=4),
    ),
)

load = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="Resize", scale=(384, 256), keep_ratio=True),
]
train_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        data_root=data_root,
        metainfo=dict(classes=classes),
        ann_file="train.json",
        data_prefix=dict(img="train/"),
        pipeline=[*load, dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")],
    ),
)
test_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        data_root=data_root,
        metainfo=dict(classes=classes),
        ann_file="test.json",
        data_prefix=dict(img="test/"),
        pipeline=[*load, dict(type="PackDetInputs")],
    ),
)
test_evaluator = dict(ann_file=data_root + "test.json")
val_cfg = val_dataloader = val_evaluator = None  # SSDD has no validation split

train_cfg = dict(max_epochs=2)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=4e-4, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
randomness = dict(seed=0)
