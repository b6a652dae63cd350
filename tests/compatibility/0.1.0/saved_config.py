auto_scale_lr = dict(base_batch_size=2, enable=False)
classes = (
    'plane',
    'ship',
)
custom_imports = dict(imports=[
    's2anet.registry',
])
data_root = 'data'
default_hooks = dict(
    checkpoint=dict(interval=1, type='s2anet.CheckpointHook'),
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
        base_channels=8,
        depth=18,
        dilations=(
            1,
            1,
        ),
        frozen_stages=-1,
        init_cfg=None,
        norm_eval=False,
        num_stages=2,
        out_indices=(
            0,
            1,
        ),
        strides=(
            1,
            2,
        ),
        type='ResNet'),
    bbox_head=dict(
        anchors=dict(scale=4, strides=[
            8,
            16,
        ], type='s2anet.SquareAnchors'),
        fam=dict(
            assigner=dict(type='s2anet.CenterAssigner'),
            coder=dict(type='s2anet.ElongationCoder'),
            loss_bbox=dict(beta=0.05, type='mmdet.SmoothL1Loss'),
            loss_cls=dict(alpha=0.25, gamma=2.0, type='mmdet.FocalLoss')),
        feat_channels=16,
        hidden_std=0.1,
        in_channels=16,
        num_classes=2,
        odm=dict(
            assigner=dict(
                neg_iou_thr=0.4, pos_iou_thr=0.4,
                type='s2anet.MaxIoUAssigner'),
            coder=dict(
                angle_range='le90', angle_unit=1, type='s2anet.DeltaCoder'),
            loss_bbox=dict(type='s2anet.RotatedIoULoss'),
            loss_cls=dict(type='s2anet.QualityFocalLoss')),
        stacked_convs=1,
        type='s2anet.S2ANetHead'),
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
    neck=dict(
        add_extra_convs=False,
        in_channels=[
            8,
            16,
        ],
        num_outs=2,
        out_channels=16,
        start_level=1,
        type='FPN'),
    test_cfg=dict(
        max_per_img=2000, nms_iou_thr=0.1, nms_pre=2000, score_thr=0.05),
    type='SingleStageDetector')
optim_wrapper = dict(
    clip_grad=dict(max_norm=35),
    optimizer=dict(lr=0.01, type='s2anet.Muon', weight_decay=0.05),
    type='OptimWrapper')
param_scheduler = [
    dict(by_epoch=False, end=50, start_factor=0.05, type='LinearLR'),
    dict(by_epoch=False, type='CosineAnnealingLR'),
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
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(merge_iou_thr=0.1, type='s2anet.DOTAMetric')
tiling = dict(
    max_whole=0, overlap=48, scales=[
        1.0,
    ], size=96)
train_cfg = dict(max_epochs=12, type='EpochBasedTrainLoop', val_interval=12)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type='s2anet.LoadImage'),
            dict(type='s2anet.LoadBoxes'),
            dict(direction='horizontal', prob=0.5, type='RandomFlip'),
            dict(type='PackDetInputs'),
        ],
        role='train',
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
    num_workers=0,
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
