"""S2A-Net for oriented object detection. Each name is imported on first access."""

from typing import TYPE_CHECKING

from s2anet.utils.lazy_imports import build_lazy_getattr
from s2anet.version import __version__ as __version__

if TYPE_CHECKING:
    from s2anet.apis.detector import Detector
    from s2anet.apis.image_detections import ImageDetections
    from s2anet.apis.runs import Run, evaluate, train
    from s2anet.layers import (
        AlignConv,
        AlignConvPack,
        DeformConv2d,
        DeformConv2dPack,
        ModulatedDeformConv2dPack,
        ORConv2d,
    )
    from s2anet.structures.records import Detections

__all__ = [
    "AlignConv",
    "AlignConvPack",
    "DeformConv2d",
    "DeformConv2dPack",
    "Detections",
    "Detector",
    "ImageDetections",
    "ModulatedDeformConv2dPack",
    "ORConv2d",
    "Run",
    "evaluate",
    "train",
]
__getattr__ = build_lazy_getattr(
    __name__,
    {
        "AlignConv": ".layers",
        "AlignConvPack": ".layers",
        "DeformConv2d": ".layers",
        "DeformConv2dPack": ".layers",
        "Detections": ".structures.records",
        "Detector": ".apis.detector",
        "ImageDetections": ".apis.image_detections",
        "ModulatedDeformConv2dPack": ".layers",
        "ORConv2d": ".layers",
        "Run": ".apis.runs",
        "evaluate": ".apis.runs",
        "train": ".apis.runs",
    },
)
