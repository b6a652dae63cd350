# The plus recipe, which was chosen on SSDD and has not been trained on DOTA. Muon uses a typical
# AdamW learning rate. DOTA's tiles contain enough objects to train without patch sampling.
_base_ = ["../_base_/s2anet_plus_r50_fpn.py", "../_base_/dota.py", "../_base_/runtime.py"]

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
            dict(type="s2anet.RandomRotate", upright_classes=["storage-tank", "roundabout"]),
            dict(type="PackDetInputs"),
        ]
    )
)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="s2anet.Muon", lr=1e-4, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(enable=False, base_batch_size=2)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=500),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
