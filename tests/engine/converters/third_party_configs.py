"""Small configs in the style of mmrotate 0.x, mmrotate 1.x and the authors' code."""

STRIDES = [8, 16, 32, 64, 128]
SIZES = dict(num_classes=2, in_channels=16, feat_channels=16, stacked_convs=1)
NORM = dict(mean=[120.0, 110.0, 100.0], std=[60.0, 60.0, 60.0])
FOCAL = dict(type="FocalLoss", use_sigmoid=True, gamma=2.0, alpha=0.25)
STAGE_TRAIN_CFG = dict(
    assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.6, neg_iou_thr=0.3, min_pos_iou=0),
    allowed_border=-1,
    debug=False,
)
BACKBONE_AND_NECK = dict(
    backbone=dict(type="ResNet", depth=18, base_channels=8, stem_channels=8),
    neck=dict(
        type="FPN",
        in_channels=[8, 16, 32, 64],
        out_channels=16,
        start_level=1,
        add_extra_convs="on_input",
        num_outs=5,
    ),
)


def build_mmcv1_fields(resize, *transforms):
    load, norm = dict(type="LoadImageFromFile"), dict(type="Normalize", to_rgb=True, **NORM)
    pack = [norm, dict(type="Pad", size_divisor=32), dict(type="Collect", keys=["img"])]
    scale = dict(img_scale=(96, 96))
    train = [
        load,
        dict(type="LoadAnnotations", with_bbox=True),
        dict(type=resize, **scale),
        *transforms,
    ]
    test = [load, dict(type="MultiScaleFlipAug", transforms=[dict(type=resize), *pack], **scale)]

    def build_dataset(split, pipeline):
        paths = dict(ann_file=f"DOTA/{split}/labelTxt/", img_prefix=f"DOTA/{split}/images/")
        return dict(type="DOTADataset", pipeline=pipeline, **paths)

    return dict(
        data=dict(
            workers_per_gpu=0,
            train=build_dataset("train", [*train, *pack]),
            val=build_dataset("val", test),
            test=build_dataset("val", test),
        ),
        optimizer=dict(type="SGD", lr=0.004, momentum=0.9),
        optimizer_config=dict(grad_clip=dict(max_norm=35, norm_type=2)),
        lr_config=dict(policy="step", warmup="linear", warmup_iters=3, warmup_ratio=0.25, step=[1]),
        log_config=dict(interval=1, hooks=[dict(type="TextLoggerHook")]),
        workflow=[("train", 1)],
    )


def build_mmrotate0_config(angles="le135"):
    coder = dict(type="DeltaXYWHAOBBoxCoder", angle_range=angles, norm_factor=1, proj_xy=True)
    head = dict(SIZES, bbox_coder=coder, loss_cls=FOCAL, loss_bbox=dict(type="L1Loss"))
    anchors = dict(type="RotatedAnchorGenerator", scales=[4], ratios=[1.0], strides=STRIDES)
    model = dict(
        BACKBONE_AND_NECK,
        type="S2ANet",
        fam_head=dict(head, type="RotatedRetinaHead", anchor_generator=anchors),
        align_cfgs=dict(type="AlignConv", kernel_size=3, channels=16, featmap_strides=STRIDES),
        odm_head=dict(head, type="ODMRefineHead"),
        train_cfg=dict(fam_cfg=STAGE_TRAIN_CFG, odm_cfg=STAGE_TRAIN_CFG),
        test_cfg=dict(score_thr=0.005, nms=dict(iou_thr=0.2)),
    )
    rotation = dict(type="PolyRandomRotate", rotate_ratio=0.3, rect_classes=[9, 11], version=angles)
    fields = build_mmcv1_fields("RResize", dict(type="RRandomFlip", flip_ratio=0.5), rotation)
    return dict(fields, model=model, runner=dict(type="EpochBasedRunner", max_epochs=2))


def build_authors_config():
    head = dict(SIZES, type="S2ANetHead", num_classes=3, anchor_scales=[4], anchor_ratios=[1.0])
    fields = build_mmcv1_fields(
        "RotatedResize", dict(type="RandomRotate", rate=0.25, angles=[30, 60])
    )
    return dict(
        fields,
        model=dict(BACKBONE_AND_NECK, type="S2ANetDetector", pretrained=None, bbox_head=head),
        train_cfg=dict(fam_cfg=STAGE_TRAIN_CFG, odm_cfg=STAGE_TRAIN_CFG),
        test_cfg=dict(score_thr=0.005, nms=dict(type="nms_rotated", iou_thr=0.2)),
        total_epochs=2,
    )


def build_mmrotate1_config(angles="le90"):
    coder = dict(type="DeltaXYWHTRBBoxCoder", angle_version=angles, proj_xy=True)
    head = dict(SIZES, bbox_coder=coder, loss_bbox=dict(type="KFLoss", fun="ln", loss_weight=5.0))
    anchors = dict(type="FakeRotatedAnchorGenerator", angle_version=angles, strides=STRIDES)
    model = dict(
        BACKBONE_AND_NECK,
        type="RefineSingleStageDetector",
        data_preprocessor=dict(type="mmdet.DetDataPreprocessor", bgr_to_rgb=True, **NORM),
        bbox_head_init=dict(head, type="S2AHead", anchor_generator=anchors),
        bbox_head_refine=[dict(head, type="S2ARefineHead", frm_cfg=dict(type="AlignConv"))],
        train_cfg=dict(init=STAGE_TRAIN_CFG, refine=[STAGE_TRAIN_CFG], stage_loss_weights=[0.5]),
        test_cfg=dict(score_thr=0.005, nms=dict(type="nms_rotated", iou_threshold=0.2)),
    )
    resize = dict(type="mmdet.Resize", scale=(96, 96), keep_ratio=True)

    def build_loader(split, *transforms):
        pipeline = [dict(type="mmdet.LoadImageFromFile"), resize, *transforms]
        paths = dict(data_root="DOTA/", ann_file=f"{split}/labelTxt/")
        dataset = dict(type="DOTADataset", pipeline=pipeline, **paths)
        return dict(batch_size=2, num_workers=0, dataset=dataset)

    return dict(
        model=model,
        default_scope="mmrotate",
        train_dataloader=build_loader("train", dict(type="mmdet.RandomFlip", prob=0.5)),
        val_dataloader=build_loader("val"),
        test_dataloader=build_loader("val"),
        val_evaluator=dict(type="DOTAMetric", metric="mAP"),
        train_cfg=dict(type="EpochBasedTrainLoop", max_epochs=2),
        optim_wrapper=dict(type="OptimWrapper", optimizer=dict(type="SGD", lr=0.004)),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.25, by_epoch=False, end=3),
            dict(type="MultiStepLR", milestones=[1]),
        ],
        default_hooks=dict(visualization=dict(type="mmdet.DetVisualizationHook")),
        visualizer=dict(type="RotLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")]),
    )


def write_config(path, config):
    path.write_text("".join(f"{name} = {value!r}\n" for name, value in config.items()))
    return path
