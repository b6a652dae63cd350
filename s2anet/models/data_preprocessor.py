"""The data preprocessor that replaces mmdet's when s2anet builds a model."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import DetDataPreprocessor
from mmdet.structures.bbox import BaseBoxes
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement
from torch import Tensor

from s2anet.layers.cpu.replacement import convert_module


class NonBlockingPreprocessor(DetDataPreprocessor):
    """mmdet's preprocessor, with asynchronous copies and tensor-only entry points.

    The base class synchronizes with the GPU several times per image. This class copies from pinned
    memory, and processes images of equal size as one tensor.
    """

    @staticmethod
    def from_preprocessor(preprocessor: ImgDataPreprocessor) -> "NonBlockingPreprocessor":
        """Return `preprocessor`, or an instance of this class that shares its settings."""
        if isinstance(preprocessor, NonBlockingPreprocessor):
            return preprocessor
        return convert_module(preprocessor, NonBlockingPreprocessor)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images, swap_channels = data["inputs"], self._channel_conversion
        if not isinstance(images, Tensor) and len({(x.shape, x.dtype) for x in images}) == 1:
            first = images[0]
            batch = first.new_empty(len(images), *first.shape, pin_memory=self._should_pin(first))
            images = torch.stack(images, out=batch)
        images = self.cast_data(images)
        if swap_channels:  # mmengine indexes with a list, which it must first copy to the device
            is_batch = isinstance(images, Tensor)
            images = _swap_channels(images) if is_batch else list(map(_swap_channels, images))
        self._channel_conversion: bool = False
        try:
            return super().forward({**data, "inputs": images}, training)
        finally:
            self._channel_conversion = swap_channels

    def cast_data(self, data: Any) -> Any:
        if isinstance(data, Tensor) and self._should_pin(data):
            return data.pin_memory().to(self.device, non_blocking=True)
        if isinstance(data, BaseBoxes):
            return type(data)(self.cast_data(data.tensor), clone=False)
        if isinstance(data, BaseDataElement):
            return data.new(**{name: self.cast_data(value) for name, value in data.items()})
        return super().cast_data(data)

    def normalize(self, images: Tensor) -> Tensor:
        """Reorder the channels of (N, 3, H, W) BGR `images` as configured, and standardize them."""
        images = images.flip(1) if self._channel_conversion else images
        return self._standardize(images) if self._enable_normalize else images

    def preprocess_rgb(self, rgb: Tensor, inplace: bool = False) -> Tensor:
        """Normalize and pad images as `forward` does, using only operators that can be exported.

        Args:
            rgb: Float RGB images of shape (N, 3, H, W), with values in [0, 255].
            inplace: Whether `rgb` may be overwritten.

        Returns:
            The detector's input, with H and W padded to multiples of `pad_size_divisor`.
        """
        images = rgb if self._channel_conversion else rgb.flip(1)
        if self._enable_normalize:
            images = self._standardize(images, inplace)
        divisor = self.pad_size_divisor
        bottom, right = ((n + divisor - 1) // divisor * divisor - n for n in images.shape[2:])
        if not torch.compiler.is_exporting() and bottom == right == 0:
            return images  # F.pad would copy
        return F.pad(images, (0, right, 0, bottom), value=self.pad_value)

    def restore_rgb(self, inputs: Tensor) -> Tensor:
        """Convert normalized (N, 3, H, W) `inputs` back to RGB in [0, 255]. Padding remains."""
        images = inputs * self.std + self.mean if self._enable_normalize else inputs
        return images if self._channel_conversion else images.flip(1)

    def _standardize(self, images: Tensor, inplace: bool = False) -> Tensor:
        return (images - self.mean) / self.std

    def _should_pin(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and self.device.type == "cuda"


def _swap_channels(images: Tensor) -> Tensor:
    return images[..., :3, :, :].flip(-3)
