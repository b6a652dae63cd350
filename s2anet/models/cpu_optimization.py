"""Selection of the CPU-specific implementations of a model's modules."""

from typing import Any, Literal, get_args

import torch
from mmdet.models import ResNet
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from torch import Tensor, nn

from s2anet.errors import check_choice
from s2anet.layers.cpu.banded_stem import BandedStem
from s2anet.layers.cpu.halving import OpenCVHalving
from s2anet.layers.cpu.narrow_shortcuts import SubsampledConv2d, is_narrow_shortcut
from s2anet.layers.cpu.pointwise_conv import PointwiseConv2d, is_wide_pointwise_conv
from s2anet.layers.cpu.replacement import convert_module, replace_modules
from s2anet.layers.cpu.training_conv import TrainingConv2d, TrainingORConv2d, is_same_padded_or_conv
from s2anet.layers.cpu.winograd_conv import WinogradConv2d, is_same_padded_3x3_conv
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.detectors.image_pyramid import Halving
from s2anet.ops.cpu import winograd
from s2anet.ops.cpu.allocation import allocate_channels_last_like

Mode = Literal["channels_last", "training", "frozen_norms", "inference"]


def optimize_for_cpu(model: nn.Module, mode: Mode) -> None:
    """Replace submodules of `model` with equivalents that are faster on a CPU.

    State-dict keys and the identity and order of parameters do not change, and no random numbers
    are drawn. Each replacement falls back to torch for inputs that its kernel does not support.

    Args:
        model: Module to modify in place.
        mode: Which optimizations to apply:

            - "channels_last": only the oneDNN workaround without which channels-last training can
              crash or compute wrong gradients.
            - "training": that workaround, and 3x3 convolutions with faster gradients.
            - "frozen_norms": fold a ResNet backbone's frozen BatchNorms into its convolutions
              during training. This binds the backbone's `forward` to its current submodules, so
              apply it last, and after any `deepcopy` such as an EMA hook's.
            - "inference": kernels without gradients, for convolutions, the ResNet stem, input
              normalization and the image pyramid.
    """
    if mode == "inference":
        _use_inference_kernels(model)
    elif mode == "frozen_norms":
        _fold_frozen_norms(model)
    else:
        check_choice("mode", mode, get_args(Mode))
        replace_modules(model, SubsampledConv2d, is_narrow_shortcut)
        if mode == "training":
            replace_modules(model, TrainingConv2d, is_same_padded_3x3_conv)
            replace_modules(model, TrainingORConv2d, is_same_padded_or_conv)


def _use_inference_kernels(model: Any) -> None:
    replace_modules(model, WinogradConv2d, is_same_padded_3x3_conv)
    if torch.backends.mkldnn.is_available():
        replace_modules(model, PointwiseConv2d, is_wide_pointwise_conv)
    replace_modules(model, CpuPreprocessor, lambda module: type(module) is NonBlockingPreprocessor)
    if type(getattr(model, "halve", None)) is Halving:
        model.halve = OpenCVHalving(model.halve)
    resnet = _get_plain_resnet(model)
    # The fused stem requires that `norm1` has already been folded into `conv1`.
    has_plain_stem = resnet is not None and not resnet.deep_stem and type(resnet.conv1) is nn.Conv2d
    if has_plain_stem and type(resnet.norm1) is nn.Identity:
        resnet.conv1 = convert_module(resnet.conv1, BandedStem)
        resnet.relu = resnet.maxpool = nn.Identity()


def _fold_frozen_norms(model: nn.Module) -> None:
    """Fold BatchNorms so that backward need not save the convolutions' outputs.

    The gradients do not change. mmengine traces the backbone, which is only known to work for a
    plain ResNet.
    """
    resnet = _get_plain_resnet(model)
    is_frozen = getattr(resnet, "block", None) in (BasicBlock, Bottleneck) and resnet.norm_eval
    if is_frozen and not any((resnet.dcn, resnet.conv_cfg, resnet.plugins, resnet.with_cp)):
        turn_on_efficient_conv_bn_eval(model, "backbone")


def _get_plain_resnet(model: nn.Module) -> Any:
    """Return the backbone of `model` if it runs mmdet's `ResNet.forward`, and None otherwise."""
    backbone = getattr(model, "backbone", None)
    return backbone if getattr(type(backbone), "forward", None) is ResNet.forward else None


class CpuPreprocessor(NonBlockingPreprocessor):
    """A preprocessor whose tensor-only normalization is vectorized for channels-last images."""

    def _standardize(self, images: Tensor, inplace: bool = False) -> Tensor:
        if not winograd.is_cpu_inference(images):
            return super()._standardize(images)
        # Expanding mean and std to a full row makes the inner loops long enough to vectorize.
        mean, std = (
            allocate_channels_last_like(images[:1, :, :1]).copy_(x) for x in (self.mean, self.std)
        )
        output = images if inplace else allocate_channels_last_like(images)
        return torch.sub(images, mean, out=output).div_(std)
