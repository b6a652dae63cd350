# The paper's recipe. Its published scores come from training on both labeled splits, which is
# splits=dict(train=["train", "val"], holdout=0).
_base_ = [
    "../_base_/s2anet_r50_fpn.py",
    "../_base_/dota.py",
    "../_base_/schedule_1x.py",
    "../_base_/runtime.py",
]

train_dataloader = dict(dataset=dict(fit="edge"))  # the authors' polygon-to-box conversion
