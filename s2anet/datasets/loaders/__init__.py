"""Samplers, batches and loaders for training and validation."""

import s2anet.registry  # noqa: F401  (installs the mmcv shim that mmdet needs)
