"""Training batches as a few tensors, which a step can upload and replay with fixed shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.utils._pytree import tree_map_only

from s2anet.models.box_types import as_box_type
from s2anet.models.task_modules.targets import PADDING_LABEL, PaddedTargets
from s2anet.ops.patches import warp_patches


class Patches(NamedTuple):
    """The arguments of `warp_patches` that describe a batch of mosaics."""

    tiles: Tensor
    affines: Tensor
    colors: Tensor


class BatchTensors(NamedTuple):
    """The tensors of a batch. The first dimension of each is the batch size N.

    Attributes:
        images: (N, 3, H, W) zero-padded BGR images, or the mosaics to render.
        image_shapes: (N, 2) int64 heights and widths before padding.
        targets: The ground truth, padded to a common length.
    """

    images: Tensor | Patches
    image_shapes: Tensor
    targets: PaddedTargets

    def apply(self, function: Callable[[Tensor], Tensor]) -> "BatchTensors":
        """Return a copy with `function` applied to each tensor."""
        return tree_map_only(Tensor, function, self)


@dataclass(frozen=True, eq=False)
class MosaicRenderer:
    """A callable that renders `Patches` from `pool` to (N, 3, image_size, image_size) images."""

    pool: Tensor
    image_size: int

    def __call__(self, patches: Patches) -> Tensor:
        return warp_patches(self.pool, *patches, self.image_size).permute(0, 3, 1, 2)


@dataclass
class TensorBatch:
    """A batch on the host. Like mmdet's, it has the keys "inputs" and "data_samples" for hooks.

    Attributes:
        tensors: The images and their targets.
        metainfo: The metainfo of each image's `DetDataSample`.
        renderer: Required if `tensors.images` is `Patches`.
    """

    tensors: BatchTensors
    metainfo: list[dict[str, Any]]
    renderer: MosaicRenderer | None = None

    def pin_memory(self) -> "TensorBatch":
        """Return a copy in page-locked memory. torch's DataLoader calls this."""
        return replace(self, tensors=self.tensors.apply(Tensor.pin_memory))

    def __getitem__(self, key: str) -> list[Any]:
        return self.mmdet_batch[key]

    @cached_property
    def mmdet_batch(self) -> dict[str, list[Any]]:
        """The batch in the format of mmdet's pipeline, on the CPU."""
        images, shapes, targets = self.tensors
        if isinstance(images, Patches):
            assert self.renderer is not None
            device = self.renderer.pool.device
            images = self.renderer(Patches(*(values.to(device) for values in images))).cpu()
        samples = [DetDataSample(metainfo=metainfo) for metainfo in self.metainfo]
        is_present = targets.labels != PADDING_LABEL
        is_positive = targets.mask_ignored().labels != PADDING_LABEL
        for field, masks in ("gt", is_positive), ("ignored", is_present & ~is_positive):
            for index, (sample, mask) in enumerate(zip(samples, masks, strict=True)):
                boxes, labels = as_box_type(targets.boxes[index, mask]), targets.labels[index, mask]
                setattr(sample, f"{field}_instances", InstanceData(bboxes=boxes, labels=labels))
        inputs = [image[:, :h, :w] for image, (h, w) in zip(images, shapes.tolist(), strict=True)]
        return {"inputs": inputs, "data_samples": samples}


def round_up(value: int, divisor: int) -> int:
    """Return the smallest multiple of `divisor` that is at least `value`."""
    return -(value // -divisor) * divisor


def collate_tensors(items: Sequence[dict[str, Any]], pad_size_divisor: int) -> TensorBatch:
    """Collate `items` from mmdet's PackDetInputs, padded to multiples of `pad_size_divisor`."""
    images, samples = ([item[key] for item in items] for key in ("inputs", "data_samples"))
    for image, sample in zip(images, samples, strict=True):
        pad_shape = tuple(round_up(side, pad_size_divisor) for side in image.shape[1:])
        sample.set_metainfo({"pad_shape": pad_shape})
    targets = PaddedTargets.from_samples(samples)
    # A random transform may convert some images to float32 and leave others as uint8.
    dtype = torch.float32 if any(map(torch.is_floating_point, images)) else images[0].dtype
    size = targets.pad_shapes.amax(dim=0).tolist()
    batch = torch.zeros(len(images), len(images[0]), *size, dtype=dtype)
    for padded, image in zip(batch, images, strict=True):
        padded[:, : image.shape[1], : image.shape[2]] = image
    shapes = torch.tensor([image.shape[1:] for image in images])
    return TensorBatch(BatchTensors(batch, shapes, targets), [item.metainfo for item in samples])
