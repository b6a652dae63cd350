"""Applies `paramwise_cfg.dcn_offset_lr_mult` to s2anet's deformable convolution packs.

mmengine applies it only to the offset convolutions of compiled mmcv's layers.
"""

from functools import wraps
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from s2anet.layers.packs import BaseConvPack


def patch_optim_wrapper_constructor() -> None:
    """Make `DefaultOptimWrapperConstructor` add a `custom_keys` entry for each offset parameter."""
    original_call = DefaultOptimWrapperConstructor.__call__
    if hasattr(original_call, "__wrapped__"):
        return

    @wraps(original_call)
    def call_with_offset_keys(self: Any, model: nn.Module) -> Any:
        if (lr_mult := self.paramwise_cfg.get("dcn_offset_lr_mult")) is not None:
            user_keys = self.paramwise_cfg.get("custom_keys", {})
            offset_keys = {
                name: {"lr_mult": lr_mult}
                for name in _get_offset_parameter_names(getattr(model, "module", model))
                if not any(key in name for key in user_keys)  # those take precedence in mmengine
            }
            self.paramwise_cfg = {**self.paramwise_cfg, "custom_keys": {**user_keys, **offset_keys}}
        return original_call(self, model)

    DefaultOptimWrapperConstructor.__call__ = call_with_offset_keys


def _get_offset_parameter_names(model: nn.Module) -> list[str]:
    packs = [(path, m) for path, m in model.named_modules() if isinstance(m, BaseConvPack)]
    return [f"{path}.{name}" for path, layer in packs for name in layer.get_offset_parameters()]
