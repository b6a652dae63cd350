# For short runs. docs/model.md explains the components, and docs/benchmarks.md has the results.
_base_ = ["../_base_/dota.py", "../_base_/runtime.py"]

model = dict(
    type="s2anet.ImagePyramidDetector",
    halvings=2,
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="s2anet.SlimResNet",
        widths=(64, 128, 256),
        blocks=(2, 2, 2),
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(
        type="FPN",
        in_channels=[64, 128, 256],
        out_channels=96,
        start_level=1,
        add_extra_convs="on_output",
        num_outs=3,
    ),
    bbox_head=dict(
        type="s2anet.S2ANetHead",
        in_channels=96,
        feat_channels=96,
        hidden_std=0.033,
        with_orconv=False,  # its pooling would leave only 12 channels for the classifier
        fam_convs=(2, 0),
        odm_convs=(1, 1),
        anchors=dict(type="s2anet.SquareAnchors", strides=[8, 16, 32], scale=4),
        fam=dict(
            coder=dict(type="s2anet.DirectionCoder"),
            assigner=dict(type="s2anet.CenterAssigner"),
            loss_cls=dict(type="mmdet.FocalLoss", loss_weight=3),
            loss_bbox=dict(type="mmdet.SmoothL1Loss", beta=0.05),
            loss_extra=dict(type="s2anet.RotatedIoULoss", mode="linear", loss_weight=2),
            balance=0.5,
        ),
        odm=dict(
            output_kernel=1,
            coder=dict(type="s2anet.DeltaCoder", angle_range="le90", angle_unit=1),
            assigner=dict(type="s2anet.MaxIoUAssigner", pos_iou_thr=0.4, neg_iou_thr=0.4),
            loss_cls=dict(type="s2anet.QualityFocalLoss", loss_weight=5),
            loss_bbox=dict(type="s2anet.RotatedIoULoss", loss_weight=2),
            balance=0.5,
        ),
    ),
    test_cfg=dict(
        score_thr=0.05, nms_pre=2000, nms_iou_thr=0.1, max_per_img=2000, vote_iou_thr=0.5
    ),
)

tiling = dict(size=512, overlap=128, max_whole=768)
train_dataloader = dict(
    batch_size="auto",  # mosaics of about a dozen patches: 1 on a CPU, and 16 on a GPU
    num_workers=4,
    dataset=dict(
        fit="equal_area",  # mAP uses the labeled polygon, which an enclosing box exceeds
        train_on_difficult=True,  # as negatives they would contradict similar positives
        pipeline=[
            dict(type="s2anet.LoadImage"),
            dict(type="s2anet.LoadBoxes"),
            dict(
                type="s2anet.PatchMosaic",
                size=448,
                margin=40,
                min_patch=88,
                halvings=2,
                zoom=(0.85, 1.18),
                turn_prob=0.2,
                flip_prob=0.5,
                turn_until=0.8,
                recolour=0.3,
                upright_classes=["storage-tank", "roundabout"],
            ),
            dict(type="PackDetInputs"),
        ],
    ),
)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=10, val_interval=10, max_minutes=30)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="s2anet.Muon", lr=1.5e-3, weight_decay=0.05),
    # These ImageNet weights are five times as large as the head's, so they need larger updates.
    paramwise_cfg=dict(
        custom_keys={
            "backbone": dict(lr_mult=5),
            "classify.output": dict(lr_mult=4),
            "regress.output": dict(lr_mult=0.5),
        }
    ),
    clip_grad=dict(max_norm=35),
)
cpu_bfloat16 = True  # if the CPU supports it, which gives 25% more steps in the same time
cuda_amp = True
auto_scale_lr = dict(enable=True, base_batch_size=1, max_factor=2)
param_scheduler = [dict(type="s2anet.ProgressLR", warmup=0.03, hold=0.12, decay="linear")]
default_hooks = dict(checkpoint=dict(max_keep_ckpts=2))
