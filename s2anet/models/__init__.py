"""Detectors, heads and their components, registered in the `s2anet` scope."""

from s2anet.registry import MODELS, TASK_UTILS  # isort: skip  (lets mmdet import)
from s2anet.layers import AlignConvPack, DeformConv2dPack, ModulatedDeformConv2dPack
from s2anet.layers.decoding.coders import DeltaCoder, DirectionCoder, ElongationCoder
from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models.backbones.slim_resnet import SlimResNet
from s2anet.models.backbones.timm_backbone import TimmBackbone
from s2anet.models.box_types import RotatedBoxes
from s2anet.models.dense_heads.cascade_head import CascadeS2ANetHead
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.dense_heads.retina_head import RotatedRetinaHead
from s2anet.models.dense_heads.s2anet_head import S2ANetHead
from s2anet.models.dense_heads.stage import Stage
from s2anet.models.detectors.aligned_detector import AlignedDetector
from s2anet.models.detectors.image_pyramid import ImagePyramidDetector
from s2anet.models.detectors.tta import MergeViews
from s2anet.models.losses.box_losses import (
    CenterLoss,
    KFIoULoss,
    KLDLoss,
    ProbIoULoss,
    RotatedIoULoss,
)
from s2anet.models.losses.score_losses import QualityFocalLoss
from s2anet.models.task_modules.anchors import RetinaAnchors, SquareAnchors
from s2anet.models.task_modules.assigners import (
    CenterAssigner,
    MaxIoUAssigner,
    TaskAlignedAssigner,
    accept_batches,
)

for _coder in (DeltaCoder, DirectionCoder, ElongationCoder):
    TASK_UTILS.register_module(module=_coder)
for _pack in (AlignConvPack, DeformConv2dPack, ModulatedDeformConv2dPack):
    MODELS.register_module(module=_pack)

__all__ = [
    "AlignedDetector",
    "CascadeS2ANetHead",
    "CenterAssigner",
    "CenterLoss",
    "DeltaCoder",
    "DenseHead",
    "DirectionCoder",
    "ElongationCoder",
    "ImagePyramidDetector",
    "KFIoULoss",
    "KLDLoss",
    "LevelOutput",
    "MaxIoUAssigner",
    "MergeViews",
    "Postprocessing",
    "ProbIoULoss",
    "QualityFocalLoss",
    "RetinaAnchors",
    "RotatedBoxes",
    "RotatedIoULoss",
    "RotatedRetinaHead",
    "S2ANetHead",
    "SlimResNet",
    "SquareAnchors",
    "Stage",
    "TaskAlignedAssigner",
    "TimmBackbone",
    "accept_batches",
]
