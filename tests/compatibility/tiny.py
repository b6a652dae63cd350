# s2anet_small's recipe (image pyramid, mosaics, Muon) on a network of about 25,000 weights.
_base_ = "s2anet::s2anet_small"

model = dict(
    halvings=1,
    backbone=dict(widths=(8, 16), blocks=(1, 1), frozen_stages=-1, norm_eval=False, init_cfg=None),
    neck=dict(in_channels=[8, 16], out_channels=16, num_outs=2),
    bbox_head=dict(in_channels=16, feat_channels=16, hidden_std=0.1, anchors=dict(strides=[8, 16])),
)
tiling = dict(size=96, overlap=48, max_whole=0)
train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(type="s2anet.PatchMosaic", size=128, margin=8, min_patch=56, flip_prob=0.5),
            dict(type="PackDetInputs"),
        ]
    ),
)
cpu_bfloat16 = False
optim_wrapper = dict(optimizer=dict(lr=0.004))
train_cfg = dict(max_epochs=12, val_interval=12, max_minutes=None)
