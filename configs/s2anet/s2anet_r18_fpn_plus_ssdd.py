# The plus recipe on patches of SSDD, for a CPU. docs/benchmarks.md has the results.
_base_ = ["../_base_/s2anet_plus_r50_fpn.py", "../_base_/ssdd.py", "../_base_/runtime.py"]

model = dict(
    # On small patches, ResNet's last stage would take half of the backbone's time.
    backbone=dict(
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k?without=layer4"),
    ),
    neck=dict(in_channels=[64, 128, 256], out_channels=64, num_outs=3, add_extra_convs="on_output"),
    bbox_head=dict(
        in_channels=64, feat_channels=64, hidden_std=0.04, anchors=dict(strides=[8, 16, 32])
    ),
)

boxes = dict(type="s2anet.LoadBoxes")
# An epoch is one patch of each image. Most of an image is empty sea.
patch = dict(type="s2anet.RandomPatch", size=160)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(pipeline=[_base_.load, boxes, _base_.resize, patch, _base_.flip, _base_.pack]),
)

splits = dict(holdout=0)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=40, val_interval=10)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="s2anet.Muon", lr=2e-3, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(enable=False, base_batch_size=8)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
default_hooks = dict(checkpoint=dict(max_keep_ckpts=2))
