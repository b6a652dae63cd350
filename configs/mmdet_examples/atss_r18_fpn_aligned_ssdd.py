# Supervised alignment in front of mmdet's ATSS head.
_base_ = "./atss_r18_fpn_ssdd.py"

model = dict(type="s2anet.AlignedDetector")
