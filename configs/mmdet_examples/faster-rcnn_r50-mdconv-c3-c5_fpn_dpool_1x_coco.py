# Deformable RoI pooling, and modulated deformable convolution in the backbone.
_base_ = "mmdet::dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py"

model = dict(
    backbone=dict(
        dcn=dict(type="s2anet.ModulatedDeformConv2dPack", deform_groups=1),
        stage_with_dcn=(False, True, True, True),
    )
)
