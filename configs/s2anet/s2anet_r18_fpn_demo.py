# For synthetic shapes: the full head on a quarter-width ResNet-18, with no pretraining.
# The objects are small, so two pyramid levels are enough.
_base_ = "./s2anet_r18_fpn_tiny.py"

model = dict(
    backbone=dict(
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[16, 32, 64], out_channels=32, num_outs=2),
    bbox_head=dict(
        in_channels=32, feat_channels=32, hidden_std=0.06, anchors=dict(strides=[8, 16])
    ),
)

data_root = "work_dirs/demo/data"
tiling = dict(size=256, overlap=96, max_whole=0)

train_cfg = dict(max_epochs=6)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
