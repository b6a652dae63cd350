# s2anet_small's recipe on the first three stages of ConvNeXt-T, for a GPU. It needs timm.
_base_ = "./s2anet_small.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="s2anet.TimmBackbone",
        name="convnext_tiny.fb_in1k",
        strides=(4, 8, 16),
        drop_path_rate=0.1,
        normalize_outputs=True,
    ),
    neck=dict(in_channels=[96, 192, 384], out_channels=128),
    bbox_head=dict(in_channels=128, feat_channels=128, hidden_std=0.029, odm_convs=(2, 1)),
)

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(
                type="s2anet.PatchMosaic",
                size=512,
                margin=56,
                min_patch=112,
                halvings=2,
                zoom=(0.75, 1.7),
                turn_prob=0.5,
                flip_prob=0.5,
                turn_until=0.85,
                recolour=0.3,
                upright_classes=["storage-tank", "roundabout"],
            ),
            dict(type="PackDetInputs"),
        ]
    )
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"backbone": dict(lr_mult=0.5)}))
