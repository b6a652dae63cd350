_base_ = "./s2anet_r50_fpn_1x_dota.py"

loss = dict(_delete_=True, type="s2anet.ProbIoULoss")
model = dict(bbox_head=dict(fam=dict(loss_bbox=loss), odm=dict(loss_bbox=loss)))
