# UNTRAINED, and none of its settings was tuned.
# s2anet_medium's recipe on ConvNeXt-B with a wider head, for a GPU and all of DOTA.
_base_ = "./s2anet_medium.py"

model = dict(
    backbone=dict(name="convnext_base.fb_in1k", drop_path_rate=0.3),
    neck=dict(in_channels=[128, 256, 512], out_channels=256),
    bbox_head=dict(in_channels=256, feat_channels=256, hidden_std=0.02, odm_convs=(2, 2)),
)

tiling = dict(size=1024, overlap=200, max_whole=0)  # so that some tile contains each large object
train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=36, val_interval=6)
optim_wrapper = dict(optimizer=dict(lr=7.5e-4))
