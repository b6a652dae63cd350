"""Mixed precision in the device's fastest dtype, and fused optimizers.

mmengine's `AmpOptimWrapper` always uses a loss scaler, and runs only on a GPU.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from torch import nn
from torch.optim import Optimizer

# When fused, these read the learning rate and skip an overflowed step on the device.
FUSABLE_OPTIMIZERS = ("SGD", "Adam", "AdamW")


class BFloat16OptimWrapper(OptimWrapper):
    """A wrapper that autocasts to bfloat16, which has float32's range and needs no loss scaler."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), torch.bfloat16):
            yield


def has_bfloat16(device: str) -> bool:
    """Return whether `device`, "cuda" or "cpu", has bfloat16 instructions.

    Emulated bfloat16 is slower than float32.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def select_precision(wrapper_cfg: Mapping[str, Any], device: str) -> tuple[dict[str, Any], str]:
    """Adapt the `AmpOptimWrapper` config `wrapper_cfg` to `device`, "cuda" or "cpu".

    Returns:
        The new config, and a line for the user that names the precision.
    """
    dtype = str(wrapper_cfg.get("dtype") or "").removeprefix("torch.")
    unscaled_cfg = {k: v for k, v in wrapper_cfg.items() if k not in ("loss_scale", "dtype")}
    is_native = has_bfloat16(device)
    if device == "cpu" and not is_native and dtype != "bfloat16":
        note = "This CPU has no bfloat16 instructions, so the run stays in float32."
        return unscaled_cfg | {"type": "OptimWrapper"}, note
    prefers_bfloat16 = dtype == "bfloat16" or (is_native and not dtype)
    if device == "cpu" or (prefers_bfloat16 and "loss_scale" not in wrapper_cfg):
        note = f"Mixed precision: bfloat16{'' if is_native else ', emulated'}."
        if device == "cpu" and is_native and wrapper_cfg["optimizer"].get("type") == "s2anet.Muon":
            unscaled_cfg["optimizer"] = {"bfloat16": True, **wrapper_cfg["optimizer"]}
        return unscaled_cfg | {"type": BFloat16OptimWrapper}, note
    note = f"Mixed precision: {dtype or 'float16'}, with a loss scaler."
    return use_fused_optimizer(wrapper_cfg), note


def use_fused_optimizer(wrapper_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return `wrapper_cfg` with `fused=True` for its optimizer, if torch supports that."""
    optimizer = dict(wrapper_cfg["optimizer"])
    has_conflict = optimizer.get("foreach") or optimizer.get("dampening")
    if optimizer.get("type") in FUSABLE_OPTIMIZERS and not has_conflict:
        optimizer.setdefault("fused", True)
    return {**wrapper_cfg, "optimizer": optimizer}


def prepare_fused_optimizer(optimizer: Optimizer) -> None:
    """Make `optimizer` keep its `fused` setting when it loads a state, and initialize fused SGD."""
    if "fused" not in optimizer.defaults:
        return
    optimizer.register_load_state_dict_pre_hook(_restore_fused_setting)
    if isinstance(optimizer, torch.optim.SGD):
        _init_momentum(optimizer)


def _restore_fused_setting(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    override = {"fused": optimizer.defaults["fused"]}
    state_dict["param_groups"] = [group | override for group in state_dict["param_groups"]]


def _init_momentum(optimizer: Optimizer) -> None:
    """Fused SGD leaves the momentum uninitialized if the loss scaler skips the first step."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group["fused"] and group["momentum"] else ():
            if weight.requires_grad:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
