"""Argument checks shared by the operators and layers."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_shape(name: str, tensor: Tensor, expected: Sequence[int | str]) -> None:
    """Raise ValueError unless `tensor` has shape `expected`, in which a string matches any size."""
    if tensor.dim() != len(expected) or any(
        not isinstance(expected_size, str) and size != expected_size
        for size, expected_size in zip(tensor.shape, expected, strict=True)
    ):
        expected_text = ", ".join(map(str, expected))
        raise ValueError(f"{name} must have shape ({expected_text}), got {tuple(tensor.shape)}")


def check_groups(groups: int, in_channels: int, out_channels: int) -> None:
    """Raise ValueError unless `groups` divides both `in_channels` and `out_channels`."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}"
        )


def check_one_device(**tensors: Tensor | None) -> None:
    """Raise ValueError unless all `tensors` other than None are on one device."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    first_device, *other_devices = devices.values()
    if any(device != first_device for device in other_devices):
        description = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"all tensors must be on one device, got {description}")


def check_floats(**tensors: Tensor | None) -> None:
    """Raise unless all `tensors` other than None are floating point and on one device."""
    check_one_device(**tensors)
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def promote_to_float32(dtype: torch.dtype) -> torch.dtype:
    """Return float64 if `dtype` is float64, and float32 otherwise.

    Coordinates need this precision: above 512, the spacing of float16 is half a pixel.
    """
    return torch.float64 if dtype == torch.float64 else torch.float32
