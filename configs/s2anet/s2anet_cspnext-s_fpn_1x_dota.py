# RTMDet's backbone. Any backbone needs its arguments, the neck's in_channels and an optimizer.
_base_ = "./s2anet_r50_fpn_1x_dota.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="CSPNeXt",
        deepen_factor=0.33,
        widen_factor=0.5,
        norm_cfg=dict(type="BN"),
        norm_eval=True,  # batch size 2 is too small for BatchNorm statistics
        init_cfg=dict(
            type="Pretrained",
            prefix="backbone.",
            checkpoint="https://download.openmmlab.com/mmdetection/v3.0/rtmdet/"
            "cspnext_rsb_pretrain/cspnext-s_imagenet_600e.pth",
        ),
    ),
    neck=dict(in_channels=[128, 256, 512], start_level=0),
    # The normalization that RTMDet uses with these weights.
    data_preprocessor=dict(
        mean=[103.53, 116.28, 123.675], std=[57.375, 57.12, 58.395], bgr_to_rgb=False
    ),
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0),
)
