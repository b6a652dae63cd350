"""S2A-Net's layers as plain torch modules."""

from s2anet.layers.align_conv import AlignConv
from s2anet.layers.deform_conv import DeformConv2d
from s2anet.layers.or_conv import ORConv2d, rotation_invariant_pool
from s2anet.layers.packs import AlignConvPack, DeformConv2dPack, ModulatedDeformConv2dPack

__all__ = [
    "AlignConv",
    "AlignConvPack",
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2dPack",
    "ORConv2d",
    "rotation_invariant_pool",
]
