# Rotation by right angles, and oversampling of the tiles that contain a rare class.
_base_ = "./s2anet_r50_fpn_1x_dota.py"

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        # A class in a fraction f of the tiles repeats them sqrt(0.1 / f) times, rounded up.
        type="ClassBalancedDataset",
        oversample_thr=0.1,
        dataset=dict(
            type="s2anet.SceneDataset",
            role="train",
            pipeline=[
                dict(type="s2anet.LoadImage"),
                dict(type="s2anet.LoadBoxes"),
                dict(type="RandomFlip", prob=0.5, direction="horizontal"),
                dict(type="s2anet.RandomQuarterTurn"),
                dict(type="PackDetInputs"),
            ],
        ),
    )
)
