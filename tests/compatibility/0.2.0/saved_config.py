auto_scale_lr = dict(base_batch_size=1, enable=True)
classes = (
    'plane',
    'ship',
)
cpu_bfloat16 = False
custom_imports = dict(imports=[
    's2anet.registry',
])
data_root = 'data'
default_hooks = dict(
    checkpoint=dict(
        interval=1, max_keep_ckpts=2, type='s2anet.CheckpointHook'),
    console=dict(seconds=20, type='s2anet.ConsoleHook'),
    divergence=dict(type='s2anet.DivergenceHook'),
    history=dict(steps=10, type='s2anet.HistoryHook'),
    logger=dict(interval=10, type='LoggerHook'))
default_scope = 'mmdet'
env_cfg = dict(dist_cfg=dict(backend='nccl'))
finetune = False
label_folder = None
launcher = 'none'
lineage = None
load_from = None
model = dict(
    backbone=dict(
        blocks=(
            1,
            1,
        ),
        frozen_stages=-1,
        init_cfg=None,
        norm_eval=False,
        type='s2anet.SlimResNet',
        widths=(
            8,
            16,
        )),
    bbox_head=dict(
        anchors=dict(scale=4, strides=[
            8,
            16,
        ], type='s2anet.SquareAnchors'),
        fam=dict(
            assigner=dict(type='s2anet.CenterAssigner'),
            balance=0.5,
            coder=dict(type='s2anet.DirectionCoder'),
            loss_bbox=dict(beta=0.05, type='mmdet.SmoothL1Loss'),
            loss_cls=dict(loss_weight=3, type='mmdet.FocalLoss'),
            loss_extra=dict(
                loss_weight=2, mode='linear', type='s2anet.RotatedIoULoss')),
        fam_convs=(
            2,
            0,
        ),
        feat_channels=16,
        hidden_std=0.1,
        in_channels=16,
        num_classes=2,
        odm=dict(
            assigner=dict(
                neg_iou_thr=0.4, pos_iou_thr=0.4,
                type='s2anet.MaxIoUAssigner'),
            balance=0.5,
            coder=dict(
                angle_range='le90', angle_unit=1, type='s2anet.DeltaCoder'),
            loss_bbox=dict(loss_weight=2, type='s2anet.RotatedIoULoss'),
            loss_cls=dict(loss_weight=5, type='s2anet.QualityFocalLoss'),
            output_kernel=1),
        odm_convs=(
            1,
            1,
        ),
        type='s2anet.S2ANetHead',
        with_orconv=False),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        pad_size_divisor=32,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor'),
    halvings=1,
    neck=dict(
        add_extra_convs='on_output',
        in_channels=[
            8,
            16,
        ],
        num_outs=2,
        out_channels=16,
        start_level=1,
        type='FPN'),
    test_cfg=dict(
        max_per_img=2000,
        nms_iou_thr=0.1,
        nms_pre=2000,
        score_thr=0.05,
        vote_iou_thr=0.5),
    type='s2anet.ImagePyramidDetector')
optim_wrapper = dict(
    clip_grad=dict(max_norm=35),
    optimizer=dict(lr=0.004, type='s2anet.Muon', weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict({
            'backbone': dict(lr_mult=5),
            'classify.output': dict(lr_mult=4),
            'regress.output': dict(lr_mult=0.5)
        })),
    type='OptimWrapper')
param_scheduler = [
    dict(decay='linear', hold=0.12, type='s2anet.ProgressLR', warmup=0.03),
]
pixels = dict(bands=None, nodata=None, range=None)
randomness = dict(seed=0)
resume = False
runner_type = 's2anet.Runner'
scene_labels = None
select_classes = False
splits = dict(holdout=0.1, test=None, train=None, val=None)
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        pipeline=[
            dict(type='s2anet.LoadImage'),
            dict(type='PackDetInputs'),
        ],
        role='test',
        type='s2anet.SceneDataset'),
    num_workers=2,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(merge_iou_thr=0.1, type='s2anet.DOTAMetric')
tiling = dict(
    max_whole=0, overlap=48, scales=[
        1.0,
    ], size=96)
train_cfg = dict(
    max_epochs=12,
    max_minutes=None,
    type='EpochBasedTrainLoop',
    val_interval=12)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(
        fit='equal_area',
        pipeline=[
            dict(type='s2anet.LoadImage'),
            dict(type='s2anet.LoadBoxes'),
            dict(
                flip_prob=0.5,
                margin=8,
                min_patch=56,
                size=128,
                type='s2anet.PatchMosaic'),
            dict(type='PackDetInputs'),
        ],
        role='train',
        train_on_difficult=True,
        type='s2anet.SceneDataset'),
    num_workers=0,
    sampler=dict(shuffle=True, type='DefaultSampler'))
tta_model = dict(type='s2anet.MergeViews')
tta_pipeline = [
    dict(type='s2anet.LoadImage'),
    dict(
        transforms=[
            [
                dict(factor=1.0, type='s2anet.Zoom'),
                dict(factor=0.8, type='s2anet.Zoom'),
                dict(factor=1.25, type='s2anet.Zoom'),
            ],
            [
                dict(prob=0.0, type='RandomFlip'),
                dict(direction='horizontal', prob=1.0, type='RandomFlip'),
                dict(direction='vertical', prob=1.0, type='RandomFlip'),
            ],
            [
                dict(type='PackDetInputs'),
            ],
        ],
        type='TestTimeAug'),
]
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
    batch_size=1,
    dataset=dict(
        pipeline=[
            dict(type='s2anet.LoadImage'),
            dict(type='PackDetInputs'),
        ],
        role='val',
        type='s2anet.SceneDataset'),
    num_workers=2,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = dict(merge_iou_thr=0.1, type='s2anet.DOTAMetric')
views = dict(
    transforms=[
        [
            dict(factor=1.0, type='s2anet.Zoom'),
            dict(factor=0.8, type='s2anet.Zoom'),
            dict(factor=1.25, type='s2anet.Zoom'),
        ],
        [
            dict(prob=0.0, type='RandomFlip'),
            dict(direction='horizontal', prob=1.0, type='RandomFlip'),
            dict(direction='vertical', prob=1.0, type='RandomFlip'),
        ],
        [
            dict(type='PackDetInputs'),
        ],
    ],
    type='TestTimeAug')
work_dir = 'work'
