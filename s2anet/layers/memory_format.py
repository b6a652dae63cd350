"""Conversion of weights, optimizer state and checkpoints between memory formats.

cuDNN, oneDNN and AlignConv compute in channels-last. In any other format, each of them reorders
its input and its output.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Convert the convolution weights of `model` to `memory_format`, in place.

    A convolution's output has the format of its weight, so the images need no conversion.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            # With `contiguous`, a 1x1 filter's strides differ from its gradient's and DDP warns.
            layer.weight.data = layer.weight.data.to(memory_format=memory_format)


def match_state_memory_format(optimizer: Optimizer) -> None:
    """Give the state of `optimizer` the format of its weights, as fused and foreach steps need."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if _is_filter(value) and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def make_filters_contiguous(content: Any) -> Any:
    """Return a copy of the nested dict `content` in which every 4-D tensor is contiguous.

    A checkpoint then does not depend on the model's memory format, and safetensors accepts it.
    """
    if isinstance(content, dict):
        content = copy.copy(content)  # the optimizer still uses some of these dicts
        content.update({key: make_filters_contiguous(value) for key, value in content.items()})
    return content.contiguous() if _is_filter(content) else content


def _is_filter(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4
