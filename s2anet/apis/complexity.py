"""Parameter and multiply-add counts for each module of a model."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from s2anet.apis.export.graph import StandardOperatorMode
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.detectors.rotated_detector import RotatedDetector


class ModuleComplexity(NamedTuple):
    """A module's name, parameter count and multiply-add count."""

    name: str
    parameters: int
    multiply_adds: int


def measure_complexity(model: Any, side: int) -> list[ModuleComplexity]:
    """Measure each top-level module of `model` for inference on one `side` x `side` image.

    Only convolutions and matrix products are counted. A final row named "other" holds whatever
    belongs to no listed module. This puts `model` in eval mode and leaves forward hooks on it.
    """
    modules, counter = dict(_iter_callable_modules(model, "")), FlopCounterMode(display=False)
    flops = Counter[str]()

    def record_flops(name: str, sign: int, *hook_args: Any) -> None:
        flops[name] += sign * counter.get_total_flops()

    for name, module in modules.items():
        module.register_forward_pre_hook(partial(record_flops, name, -1))
        module.register_forward_hook(partial(record_flops, name, 1))
    images = torch.zeros(1, 3, side, side)
    model.eval()
    # In standard operators, AlignConv's matrix product is a convolution that the counter supports.
    with torch.no_grad(), StandardOperatorMode(), counter:
        if isinstance(model, RotatedDetector):
            model.forward_last_stage(images)
        else:
            shapes = dict.fromkeys(("img_shape", "pad_shape", "batch_input_shape"), (side, side))
            model(images, [DetDataSample(metainfo=shapes)], mode="tensor")
    sizes = {name: _count_parameters(module) for name, module in modules.items()}
    rows = [ModuleComplexity(name, size, flops[name] // 2) for name, size in sizes.items()]
    other_parameters = _count_parameters(model) - sum(sizes.values())
    other_flops = counter.get_total_flops() - flops.total()
    if other_parameters or other_flops:
        rows.append(ModuleComplexity("other", other_parameters, other_flops // 2))
    return rows


def _iter_callable_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children with parameters, descending into heads and plain containers."""
    for name, child in module.named_children():
        if isinstance(child, DenseHead):
            yield from _iter_callable_modules(child, "")
        elif type(child).forward is nn.Module.forward:
            yield from _iter_callable_modules(child, f"{prefix}{name}.")
        elif _count_parameters(child):
            yield prefix + name, child


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
