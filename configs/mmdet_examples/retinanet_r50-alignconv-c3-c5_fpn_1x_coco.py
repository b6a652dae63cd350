# AlignConv in the 3x3 convolutions of the backbone's last three stages.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"

model = dict(
    backbone=dict(dcn=dict(type="s2anet.AlignConvPack"), stage_with_dcn=(False, True, True, True))
)
