# s2anet_small's recipe on a network of under 8 G multiply-adds for 1024 x 1024 pixels.
_base_ = "./s2anet_small.py"

model = dict(
    backbone=dict(widths=(24, 48, 80), blocks=(1, 1, 2), frozen_stages=0),
    neck=dict(in_channels=[24, 48, 80], out_channels=48),
    bbox_head=dict(in_channels=48, feat_channels=48, hidden_std=0.046, odm_convs=(0, 1)),
)
