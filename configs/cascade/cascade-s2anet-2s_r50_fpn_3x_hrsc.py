_base_ = "../s2anet/s2anet_r50_fpn_3x_hrsc.py"

model = dict(
    bbox_head=dict(
        _delete_=True,
        type="s2anet.CascadeS2ANetHead",
        stages=[dict(), dict(assigner=dict(pos_iou_thr=0.6, neg_iou_thr=0.5))],
    )
)
