# AlignConv in the 3x3 convolutions of the neck and of the head's towers.
_base_ = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"

model = dict(
    neck=dict(conv_cfg=dict(type="s2anet.AlignConvPack")),
    bbox_head=dict(conv_cfg=dict(type="s2anet.AlignConvPack")),
)
