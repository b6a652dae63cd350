_base_ = [
    "../_base_/s2anet_r50_fpn.py",
    "../_base_/hrsc.py",
    "../_base_/schedule_1x.py",
    "../_base_/runtime.py",
]

model = dict(bbox_head=dict(odm=dict(assigner=dict(pos_iou_thr=0.6, neg_iou_thr=0.5))))
train_cfg = dict(max_epochs=36)
param_scheduler = [
    dict(type="LinearLR", start_factor=1 / 3, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[24, 33], gamma=0.1),
]
