"""The dataset and its transforms. They load lazily, so that the data commands need no torch."""

from typing import TYPE_CHECKING

from s2anet.utils.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from s2anet.datasets.scene_dataset import SceneDataset
    from s2anet.datasets.transforms.geometric import (
        RandomPatch,
        RandomQuarterTurn,
        RandomRotate,
        Zoom,
    )
    from s2anet.datasets.transforms.loading import LoadBoxes, LoadImage
    from s2anet.datasets.transforms.mosaic import PatchMosaic

__all__ = [
    "LoadBoxes",
    "LoadImage",
    "PatchMosaic",
    "RandomPatch",
    "RandomQuarterTurn",
    "RandomRotate",
    "SceneDataset",
    "Zoom",
]
__getattr__ = build_lazy_getattr(
    __name__,
    {
        "LoadBoxes": ".transforms.loading",
        "LoadImage": ".transforms.loading",
        "PatchMosaic": ".transforms.mosaic",
        "RandomPatch": ".transforms.geometric",
        "RandomQuarterTurn": ".transforms.geometric",
        "RandomRotate": ".transforms.geometric",
        "SceneDataset": ".scene_dataset",
        "Zoom": ".transforms.geometric",
    },
)
