_base_ = "../s2anet/s2anet_r50_fpn_3x_hrsc.py"

pi = 3.141592653589793
model = dict(
    bbox_head=dict(
        _delete_=True,
        type="s2anet.RotatedRetinaHead",
        anchors=dict(angles=[0, pi / 3, pi / 6, pi / 2]),
        stage=dict(loss_bbox=dict(beta=0.11)),
    )
)
optim_wrapper = dict(optimizer=dict(lr=0.00125))  # the authors' 0.005 at batch size 8, scaled to 2
train_cfg = dict(max_epochs=72)
param_scheduler = [
    dict(type="LinearLR", start_factor=1 / 3, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[48, 66], gamma=0.1),
]
