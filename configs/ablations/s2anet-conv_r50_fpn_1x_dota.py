_base_ = "../s2anet/s2anet_r50_fpn_1x_dota.py"

model = dict(bbox_head=dict(alignment="Conv"))
