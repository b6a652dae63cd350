# The tiny network that `s2anet demo` trains on mosaics, from random weights, in about a minute.
_base_ = "./s2anet_r18_fpn_demo.py"

model = dict(
    bbox_head=dict(
        with_orconv=False,
        fam_convs=(2, 0),
        odm_convs=(1, 1),
        fam=dict(coder=dict(_delete_=True, type="s2anet.DirectionCoder")),
    ),
    test_cfg=dict(vote_iou_thr=0.5),
)

tiling = dict(max_whole=512)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(type="s2anet.PatchMosaic", size=192, margin=16, min_patch=56, zoom=(0.9, 1.1)),
            dict(type="PackDetInputs"),
        ]
    ),
)
train_cfg = dict(max_epochs=6, val_interval=6)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
param_scheduler = [dict(type="s2anet.ProgressLR", warmup=0.05, hold=0.3, decay="linear")]
