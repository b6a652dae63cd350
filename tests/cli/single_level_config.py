# The tiny model with one feature level, which halves the time to trace it for export.
_base_ = "../support/tiny_config.py"

model = dict(neck=dict(num_outs=1), bbox_head=dict(anchors=dict(strides=[8])))
