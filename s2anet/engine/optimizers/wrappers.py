"""Adapts optimizer wrappers to the device and the batch size."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor

from s2anet.engine.config.lr_scaling import compute_lr_factor
from s2anet.engine.device import is_static_step_enabled
from s2anet.engine.optimizers import precision
from s2anet.engine.runner_state import list_optim_wrappers
from s2anet.errors import UserError
from s2anet.layers.memory_format import match_state_memory_format


def configure_optim_wrapper(runner: Runner, wrapper_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return `wrapper_cfg` with the precision and the fused optimizer that suit the device.

    Reads `cuda_amp`, `cpu_bfloat16` and `static_step` from `runner.cfg`, and logs the precision if
    mixed precision is requested.
    """
    cfg, device = runner.cfg, get_device()
    use_cuda_amp = device == "cuda" and cfg.get("cuda_amp")
    use_cpu_bfloat16 = device == "cpu" and cfg.get("cpu_bfloat16") and precision.has_bfloat16("cpu")
    is_default_type = wrapper_cfg.get("type", "OptimWrapper") == "OptimWrapper"
    if is_default_type and (use_cuda_amp or use_cpu_bfloat16):
        wrapper_cfg = {**wrapper_cfg, "type": "AmpOptimWrapper"}
    if wrapper_cfg.get("type") == "AmpOptimWrapper" and device in ("cpu", "cuda"):
        wrapper_cfg, note = precision.select_precision(wrapper_cfg, device)
        runner.log_message(note)
    if is_static_step_enabled(cfg) and isinstance(wrapper_cfg.get("optimizer"), dict):
        wrapper_cfg = precision.use_fused_optimizer(wrapper_cfg)
    return wrapper_cfg


def prepare_optimizers(optim_wrapper: OptimWrapper) -> None:
    """Make the optimizers of `optim_wrapper` accept the state of a run on any device."""
    for wrapper in list_optim_wrappers(optim_wrapper):
        precision.prepare_fused_optimizer(wrapper.optimizer)
        wrapper.optimizer.register_load_state_dict_post_hook(match_state_memory_format)


def scale_learning_rates(
    runner: Runner, optim_wrapper: OptimWrapper, auto_scale_lr: Mapping[str, Any]
) -> None:
    """Scale the rates of `optim_wrapper` in place to the batch size of `runner`, and log them.

    Without `enable` in the config field `auto_scale_lr`, the scaled rate is only suggested.
    """
    loader, world_size = runner.train_dataloader, runner.world_size
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
    total_size, base_size = batch_size * world_size, auto_scale_lr.get("base_batch_size")
    is_enabled = auto_scale_lr.get("enable")
    if is_enabled and not (isinstance(base_size, int | float) and base_size > 0):
        raise UserError(
            f"auto_scale_lr needs base_batch_size, the batch size that lr is for; got {base_size!r}"
        )
    split = f" ({batch_size} in each of {world_size} processes)" if world_size > 1 else ""
    for wrapper in list_optim_wrappers(optim_wrapper):
        rate, suffix = wrapper.param_groups[-1]["lr"], ""  # the last group has the base settings
        size_ratio = total_size / (base_size or total_size)
        factor = compute_lr_factor(type(wrapper.optimizer).__name__, size_ratio)
        factor = min(factor, auto_scale_lr.get("max_factor") or factor)
        if factor != 1 and is_enabled:
            for group in wrapper.param_groups:
                group["lr"] *= factor
            rate, suffix = rate * factor, f", scaled from {rate:.3g} for a batch of {base_size}"
        elif factor != 1:
            hint = f"--auto-scale-lr makes it {rate * factor:.3g}"
            suffix = f", which is set for a batch of {base_size}; {hint}"
        runner.log_message(f"Total batch {total_size}{split}; learning rate {rate:.3g}{suffix}.")


@contextmanager
def redirect_grad_norm(wrapper: OptimWrapper, callback: Callable[[Tensor], None]) -> Iterator[None]:
    """Pass each gradient norm that `wrapper` clips by to `callback`, as a tensor on the device.

    mmengine would convert the norm to a float, which synchronizes with the device.
    """
    if getattr(wrapper, "grad_name", None) != "grad_norm":
        yield
        return
    clip_func = wrapper.clip_func

    def clip_gradients(*args: Any, **kwargs: Any) -> None:
        callback(clip_func(*args, **kwargs))

    with patch.object(wrapper, "clip_func", clip_gradients):
        yield
