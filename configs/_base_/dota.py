# These fields apply to training, validation and testing; docs/data.md explains them.
data_root = "data/DOTA"
classes = None  # None reads them from the labels
select_classes = False  # True drops the objects of other classes, which are otherwise an error
# heading = ["plane", "ship"] also learns the headings of those classes
label_folder = None  # such as "labelTxt-v1.5", if a split has several label directories
# encoding = "gbk" reads label files that are not UTF-8
scene_labels = None  # the original labelTxt directories, if data_root is already tiled
splits = dict(train=None, val=None, test=None, holdout=0.1)
tiling = dict(size=1024, overlap=200, scales=[1.0])
pixels = dict(bands=None, range=None, nodata=None)  # for imagery that is not 8-bit RGB

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="s2anet.SceneDataset",
        role="train",
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(type="RandomFlip", prob=0.5, direction="horizontal"),
            dict(type="PackDetInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="s2anet.SceneDataset",
        role="val",
        pipeline=[dict(type="s2anet.LoadImage"), dict(type="PackDetInputs")],
    ),
)
test_dataloader = dict(val_dataloader, dataset=dict(val_dataloader["dataset"], role="test"))

val_evaluator = dict(type="s2anet.DOTAMetric", merge_iou_thr=0.1)
test_evaluator = dict(val_evaluator)

tta_model = dict(type="s2anet.MergeViews")
views = dict(
    type="TestTimeAug",
    transforms=[
        [dict(type="s2anet.Zoom", factor=factor) for factor in (1.0, 0.8, 1.25)],
        [
            dict(type="RandomFlip", prob=0.0),
            dict(type="RandomFlip", prob=1.0, direction="horizontal"),
            dict(type="RandomFlip", prob=1.0, direction="vertical"),
        ],
        [dict(type="PackDetInputs")],
    ],
)
tta_pipeline = [dict(type="s2anet.LoadImage"), views]
