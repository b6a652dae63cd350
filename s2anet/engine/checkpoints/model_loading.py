"""Construction of an inference model from a checkpoint."""

import s2anet.registry  # noqa: F401  # isort: skip  (mmdet needs its import hooks)

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import fuse_conv_bn
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from torch import nn

from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.checkpoints.weights import load_weights
from s2anet.engine.config.build_errors import convert_config_errors
from s2anet.engine.config.head_type import has_supported_head
from s2anet.errors import UserError
from s2anet.layers import ORConv2d
from s2anet.layers.memory_format import set_memory_format
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.detectors.rotated_detector import RotatedDetector, adapt_model_config


def load_inference_model(
    cfg: Config, checkpoint: Checkpoint, device: torch.device
) -> tuple[RotatedDetector, Sequence[str]]:
    """Build the model of `cfg` on `device`, with the weights of `checkpoint`.

    Returns:
        The frozen model, simplified by `simplify_for_inference`, and its class names.
    """
    source = cfg.filename or checkpoint.path
    if not has_supported_head(cfg):
        raise UserError(f"the model of {source} has none of s2anet's heads")
    classes = checkpoint.classes or tuple(cfg.get("classes") or ())
    if not classes:
        raise UserError(f"{checkpoint.path} does not name its classes; set `classes` in its config")
    head_config = {**cfg.model.bbox_head, "num_classes": len(classes)}
    with convert_config_errors("model"), DefaultScope.overwrite_default_scope("mmdet"):
        model_config = adapt_model_config({**cfg.model, "bbox_head": head_config})
        model = MODELS.build(ConfigDict(model_config))
    if not isinstance(model, RotatedDetector):
        raise UserError(f"{source}: model.type must be a SingleStageDetector, got {cfg.model.type}")
    model.data_preprocessor = NonBlockingPreprocessor.from_preprocessor(model.data_preprocessor)
    load_weights(model, checkpoint)
    simplify_for_inference(model.eval().requires_grad_(False))
    return model.to(device), classes


def simplify_for_inference(model: Any) -> None:
    """Precompute the rotated ORConv filters of `model`, and fold its backbone's BatchNorms."""
    for name, module in list(model.named_modules()):
        if isinstance(module, ORConv2d):
            model.set_submodule(name, _to_plain_conv(module))
    # mmcv pairs layers by attribute order, which may not be their call order: verify the result.
    folded = fuse_conv_bn(copy.deepcopy(model.backbone)).requires_grad_(False)
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    try:
        pairs = list(zip(folded(images), model.backbone(images), strict=True))
    except RuntimeError:
        return
    if all((a - b).abs().max() <= 1e-4 * b.abs().max() for a, b in pairs):
        model.backbone = folded


def optimize_inference_model(model: RotatedDetector, dtype: torch.dtype = torch.float32) -> None:
    """Select the fastest inference kernels and memory format for the device of `model`.

    The weights are cast to `dtype`. The data preprocessor stays in float32.
    """
    if next(model.parameters()).is_cpu:
        optimize_for_cpu(model, "inference")
    for child in model.children():
        if child is not model.data_preprocessor:
            child.to(dtype)
    set_memory_format(model, torch.channels_last)


def _to_plain_conv(layer: ORConv2d) -> nn.Conv2d:
    conv = nn.Conv2d(layer.in_channels, layer.out_channels, 3, layer.stride, layer.padding)
    conv.weight, conv.bias = nn.Parameter(layer.rotated_filters(), requires_grad=False), layer.bias
    return conv.eval()
