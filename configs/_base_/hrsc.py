# HRSC2016 as in the paper: untiled images, resized to fit 800 x 512.
_base_ = "./dota.py"

data_root = "data/HRSC2016"
# Only an image more than twice that size is tiled, at its native scale.
tiling = dict(size=512, overlap=128, max_whole=1600)

load = dict(type="s2anet.LoadImage")
resize = dict(type="Resize", scale=(800, 512), keep_ratio=True)
pack = dict(type="PackDetInputs")
train_dataloader = dict(
    dataset=dict(
        fit="edge",  # the authors' polygon-to-box conversion
        pipeline=[
            load,
            dict(type="s2anet.LoadBoxes"),
            resize,
            dict(type="RandomFlip", prob=0.5, direction="horizontal"),
            dict(type="s2anet.RandomRotate", prob=0.5, angles=[-30, -60, -90, -120, -150]),
            pack,
        ],
    )
)
val_dataloader = dict(dataset=dict(pipeline=[load, resize, pack]))
test_dataloader = dict(dataset=dict(pipeline=[load, resize, pack]))
tta_pipeline = [load, resize, _base_.views]
