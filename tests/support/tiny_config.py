# A complete S2A-Net of about 20,000 weights.
_base_ = "s2anet::s2anet_r18_fpn_tiny"

model = dict(
    backbone=dict(
        base_channels=8,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[8, 16], out_channels=16, num_outs=2, add_extra_convs=False),
    bbox_head=dict(
        in_channels=16,
        feat_channels=16,
        stacked_convs=1,
        hidden_std=0.1,
        anchors=dict(strides=[8, 16]),
    ),
)
tiling = dict(size=96, overlap=48, max_whole=0)
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=0.01))
train_cfg = dict(max_epochs=12, val_interval=12)
