_base_ = "../s2anet/s2anet_r50_fpn_1x_dota.py"

stage = dict(loss_bbox=dict(type="s2anet.RotatedIoULoss"))
model = dict(bbox_head=dict(_delete_=True, type="s2anet.CascadeS2ANetHead", stages=[stage, stage]))
