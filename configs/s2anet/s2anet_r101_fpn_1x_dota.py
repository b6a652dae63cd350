_base_ = "./s2anet_r50_fpn_1x_dota.py"

model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint="hf://timm/resnet101.tv_in1k")))
