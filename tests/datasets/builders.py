"""Builds the datasets that the transform and loader tests share."""

from mmengine.registry import DefaultScope

from s2anet.datasets import SceneDataset

LOADING_TRANSFORMS = [dict(type="s2anet.LoadImage"), dict(type="s2anet.LoadBoxes")]


def build_dataset(root, *transforms, **options):
    """Build a training set of all scenes in `root`, with `transforms` after the loading ones."""
    pipeline = [*LOADING_TRANSFORMS, *transforms]
    with DefaultScope.overwrite_default_scope("mmdet"):
        return SceneDataset("train", root, dict(holdout=0), pipeline=pipeline, **options)
