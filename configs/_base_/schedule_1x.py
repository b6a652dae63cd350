train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)

# The authors' lr=0.01 at batch size 8, scaled to 2. For a larger batch, pass --auto-scale-lr.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=0.0025, momentum=0.9, weight_decay=1e-4),
    clip_grad=dict(max_norm=35),
)
auto_scale_lr = dict(enable=False, base_batch_size=2)
param_scheduler = [
    dict(type="LinearLR", start_factor=1 / 3, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[8, 11], gamma=0.1),
]
