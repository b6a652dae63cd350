# For comparison, not accuracy: mmrotate 1.x's model, with a short schedule that mmrotate also ran.
_base_ = ["../_base_/s2anet_r50_fpn.py", "../_base_/ssdd.py", "../_base_/runtime.py"]

model = dict(
    backbone=dict(depth=18, init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k")),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=64),
    bbox_head=dict(
        in_channels=64,
        feat_channels=64,
        anchors=dict(centered=False, angle=1.5707963267948966),
        fam=dict(output_kernel=3, coder=dict(min_size_ratio=0.016), loss_bbox=dict(beta=0.11)),
        odm=dict(loss_bbox=dict(beta=0.11)),
    ),
    test_cfg=dict(nms_pre_counts="pairs", clamp_centers=True, undo_resize="exact"),
)

splits = dict(holdout=0)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=2)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=4e-4, weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=100),
    dict(type="CosineAnnealingLR", by_epoch=False, begin=100, eta_min=1e-5),
]
