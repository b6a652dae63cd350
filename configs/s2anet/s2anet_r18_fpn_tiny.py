# Sized for a CPU: ResNet-18, a neck and head of 64 channels, and small tiles.
_base_ = ["../_base_/s2anet_plus_r50_fpn.py", "../_base_/dota.py", "../_base_/runtime.py"]

model = dict(
    backbone=dict(depth=18, init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k")),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=64),
    bbox_head=dict(in_channels=64, feat_channels=64, hidden_std=0.04),
)

tiling = dict(size=512, overlap=128, max_whole=768)

# Loading a tile takes 1% of a CPU step, and a worker would compete for the cores.
train_dataloader = dict(num_workers=0)
val_dataloader = dict(num_workers=0)
test_dataloader = dict(num_workers=0)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="s2anet.Muon", lr=2e-3, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(enable=False, base_batch_size=2)
# Without `end`, the cosine schedule spans the complete run.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
