# The paper's best recipe: three scales in training and testing, and random rotation.
_base_ = "./s2anet_r50_fpn_1x_dota.py"

tiling = dict(scales=[0.5, 1.0, 1.5], overlap=500)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(type="RandomFlip", prob=0.5, direction="horizontal"),
            dict(type="s2anet.RandomRotate", prob=0.5, angles=[-30, -60, -90, -120, -150]),
            dict(type="PackDetInputs"),
        ]
    )
)
