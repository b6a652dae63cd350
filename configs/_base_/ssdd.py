# SSDD's radar images are about 500 x 350, and are resized to fit 512 x 512.
_base_ = "./dota.py"

data_root = "data/SSDD"
# Only an image more than twice that size is tiled, at its native scale.
tiling = dict(size=512, overlap=128, max_whole=1024)

load = dict(type="s2anet.LoadImage")
resize = dict(type="Resize", scale=(512, 512), keep_ratio=True)
flip = dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"])
pack = dict(type="PackDetInputs")
train_dataloader = dict(
    num_workers=0,
    dataset=dict(
        fit="min_area", pipeline=[load, dict(type="s2anet.LoadBoxes"), resize, flip, pack]
    ),
)
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=[load, resize, pack]))
test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[load, resize, pack]))
tta_pipeline = [load, resize, _base_.views]
