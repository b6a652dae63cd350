"""Adapts the launcher, the model and its distributed wrapper to the device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel
from torch import nn

from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.step.graphs import use_step_stream
from s2anet.errors import UserError
from s2anet.layers.memory_format import set_memory_format
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.utils.distributed import LOCAL_RANK_VARIABLES, select_gpu


def is_static_step_enabled(cfg: Config) -> bool:
    """Return whether `cfg` selects the fixed-shape step, which is the default on CUDA."""
    setting = cfg.get("static_step")
    is_enabled = get_device() == "cuda" if setting is None else setting
    return bool(is_enabled) and _has_supported_model(cfg)


def is_channels_last_enabled(cfg: Config) -> bool:
    """Return whether `cfg` selects channels-last, which is the default for s2anet's heads."""
    return bool(cfg.get("channels_last", _has_supported_model(cfg)))


def _has_supported_model(cfg: Config) -> bool:
    return "model" in cfg and has_supported_head(cfg)


@contextmanager
def prepare_launcher(launcher: str, env_cfg: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Patch the process while mmengine initializes `launcher`, and yield the `env_cfg` to use.

    mmengine assumes that distributed training runs on GPUs, and that each task sees all the GPUs
    of its node.
    """
    is_cuda = get_device() == "cuda"
    if is_cuda and launcher == "pytorch":
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if process_count > (gpu_count := torch.cuda.device_count()):
            raise UserError(f"{process_count} processes need a GPU each; torch sees {gpu_count}")
    if get_device() == "cpu":
        with patch.object(torch.cuda, "set_device"):  # every mmengine launcher calls it
            yield {**env_cfg, "dist_cfg": {**env_cfg.get("dist_cfg", {}), "backend": "gloo"}}
    elif is_cuda and (variable := LOCAL_RANK_VARIABLES.get(launcher, "")) in os.environ:
        task_index = os.environ[variable]  # mmengine uses it as the GPU index
        os.environ[variable] = os.environ["LOCAL_RANK"] = str(select_gpu(int(task_index)))
        try:
            yield env_cfg
        finally:
            os.environ[variable] = task_index
    else:
        yield env_cfg


def optimize_model(model: nn.Module, cfg: Config) -> None:
    """Apply `cfg.channels_last` to `model` in place, with the CPU optimizations that need it."""
    if is_channels_last_enabled(cfg):
        set_memory_format(model, torch.channels_last)
        if get_device() == "cpu":
            # The fixed-shape step runs the same operators on a CPU as on a GPU.
            optimize_for_cpu(model, "channels_last" if is_static_step_enabled(cfg) else "training")


def wrap_distributed(
    model: nn.Module,
    wrapper_cfg: dict[str, Any] | None,
    cfg: Config,
    default_wrap: Callable[[dict[str, Any] | None, nn.Module], nn.Module],
) -> nn.Module:
    """Return `model` in a distributed wrapper, on a CPU or a GPU.

    Args:
        wrapper_cfg: the config's `model_wrapper_cfg`.
        default_wrap: mmengine's `wrap_model`, whose default wrapper needs a GPU.
    """
    if get_device() == "cpu" and wrapper_cfg is None:
        find_unused = cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            module=model, broadcast_buffers=False, find_unused_parameters=find_unused
        )
    if get_device() == "cuda" and is_static_step_enabled(cfg):
        # DDP binds gradient accumulation to the stream on which it is built.
        model = model.cuda()
        with use_step_stream(next(model.parameters()).device):
            return default_wrap(wrapper_cfg, model)
    return default_wrap(wrapper_cfg, model)
