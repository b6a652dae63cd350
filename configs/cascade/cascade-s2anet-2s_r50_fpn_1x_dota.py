_base_ = "../s2anet/s2anet_r50_fpn_1x_dota.py"

model = dict(
    bbox_head=dict(_delete_=True, type="s2anet.CascadeS2ANetHead", stages=[dict(), dict()])
)
