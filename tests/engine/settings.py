"""Options for `make_runner`."""

SGD = {"optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 1e-3, "momentum": 0.9}}
ADAMW = {"optim_wrapper.optimizer": {"_delete_": True, "type": "AdamW", "lr": 1e-4}}
AMP = {"optim_wrapper.type": "AmpOptimWrapper"}
FLOAT16 = AMP | {"optim_wrapper.dtype": "float16"}
STATIC = {"static_step": True}
MOSAIC = {
    "train_dataloader.dataset.pipeline": [
        {"type": "s2anet.LoadImage"},
        {"type": "s2anet.LoadBoxes"},
        {"type": "s2anet.PatchMosaic", "size": 120, "min_patch": 48, "flip_prob": 0.5},
        {"type": "PackDetInputs"},
    ]
}
# The demo's architecture with fewer and narrower layers.
SMALL_MODEL = {
    "model.backbone.base_channels": 8,
    "model.backbone.num_stages": 2,
    "model.backbone.strides": [1, 2],
    "model.backbone.dilations": [1, 1],
    "model.backbone.out_indices": [0, 1],
    "model.neck.in_channels": [8, 16],
    "model.neck.out_channels": 16,
    "model.bbox_head.in_channels": 16,
    "model.bbox_head.feat_channels": 16,
    "model.bbox_head.stacked_convs": 1,
    "model.bbox_head.hidden_std": 0.1,
}
