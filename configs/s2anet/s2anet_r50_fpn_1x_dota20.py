_base_ = "./s2anet_r50_fpn_1x_dota.py"

label_folder = "labelTxt-v2.0"
