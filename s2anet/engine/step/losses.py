"""The tensor-only function from a uint8 batch and padded targets to the losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s2anet.datasets.loaders.batches import BatchTensors, MosaicRenderer, Patches, round_up
from s2anet.models.data_preprocessor import NonBlockingPreprocessor


def compute_losses(
    model: Any, batch: BatchTensors, renderer: MosaicRenderer | None = None
) -> dict[str, Tensor]:
    """Compute the losses that the data preprocessor and `loss` give for `batch` in mmdet's format.

    Args:
        model: a detector with one of s2anet's heads and mmdet's `DetDataPreprocessor`.
        batch: images and padded targets on the model's device.
        renderer: required if `batch.images` is `Patches`.
    """
    images = batch.images
    if isinstance(images, Patches):
        assert renderer is not None
        images = renderer(images)
    inputs = _normalize_images(images, batch.image_shapes, model.data_preprocessor)
    return model(inputs=inputs.contiguous(), data_samples=batch.targets, mode="loss")


def _normalize_images(images: Tensor, image_shapes: Tensor, preprocessor: Any) -> Tensor:
    height, width = (round_up(side, preprocessor.pad_size_divisor) for side in images.shape[2:])
    if (height, width) != images.shape[2:]:
        images = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
    pixels = NonBlockingPreprocessor.from_preprocessor(preprocessor).normalize(images)
    rows = torch.arange(height, device=images.device)[:, None] >= image_shapes[:, 0, None, None]
    columns = torch.arange(width, device=images.device) >= image_shapes[:, 1, None, None]
    return pixels.float().masked_fill_((rows | columns)[:, None], preprocessor.pad_value)
