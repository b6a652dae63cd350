_base_ = "./s2anet_r50_fpn_1x_dota.py"

label_folder = "labelTxt-v1.5"
# The devkit's scripts for this version treat no object as difficult.
val_evaluator = dict(count_difficult=True)
test_evaluator = dict(count_difficult=True)
