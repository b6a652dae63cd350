"""The training loader of a pipeline whose `PatchMosaic` is rendered on the device."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmengine.dataset import InfiniteSampler
from torch.utils.data import DataLoader

from s2anet.datasets.loaders.batches import MosaicRenderer, TensorBatch
from s2anet.datasets.loaders.mosaic_planner import MosaicPlanner
from s2anet.datasets.loaders.tile_pool import Shard, TilePool, create_executor
from s2anet.datasets.scene_dataset import SceneDataset
from s2anet.datasets.transforms.loading import LoadBoxes, LoadImage
from s2anet.datasets.transforms.mosaic import PatchMosaic
from s2anet.progress import run_progress

DEVICE_PIPELINE = LoadImage, LoadBoxes, PatchMosaic, PackDetInputs


def has_device_pipeline(dataset: Any) -> bool:
    """Return whether `MosaicLoader` implements the entire pipeline of `dataset`."""
    is_supported = type(dataset) is SceneDataset
    return is_supported and tuple(map(type, dataset.pipeline.transforms)) == DEVICE_PIPELINE


class MosaicLoader:
    """A DataLoader replacement. A thread plans each batch while the previous one trains.

    Args:
        loader: Provides the dataset, the batch size and the length. Its batches are used instead
            if a hook replaces the dataset's pipeline.
        pad_size_divisor: The value in the model's data preprocessor.
        pool_bytes: The device memory limit for decoded tiles.
        device: The device that stores the tiles and renders the mosaics.
        seed: The seed of the pool. The batches use `numpy.random`, as pipeline transforms do.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        pad_size_divisor: int,
        pool_bytes: float,
        device: torch.device,
        seed: int,
    ) -> None:
        dataset: Any = loader.dataset
        assert loader.batch_size is not None
        self._loader, self.dataset, self.batch_size = loader, dataset, loader.batch_size
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler
        self._transforms = list(dataset.pipeline.transforms)
        self.planner = MosaicPlanner(dataset, pad_size_divisor)
        shapes, sample_tiles = dataset.image_shapes, self.planner.sample_tiles
        self.pool = TilePool(dataset.load_pixels, shapes, sample_tiles, pool_bytes, device, seed)
        self._renderer = MosaicRenderer(self.pool.pixels, self.planner.mosaic.size)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[TensorBatch]:
        if self.dataset.pipeline.transforms == self._transforms:
            return self._generate_batches()
        return iter(self._loader)

    def _generate_batches(self) -> Iterator[TensorBatch]:
        rng = np.random.RandomState(np.random.randint(2**32))
        length = math.inf if isinstance(self.sampler, InfiniteSampler) else len(self)
        with create_executor(1, self.pool.pixels.device) as executor:

            def submit_plan() -> tuple[Shard, Future[TensorBatch]]:
                shard = self.pool.select_shard(self.batch_size * self.planner.grid_size**2)
                return shard, executor.submit(self._plan_batch, shard, run_progress(), rng)

            pending = submit_plan()
            if not self.pool.is_streaming:  # no tile will be read again
                self.dataset.tile_store = None
            for index in takewhile(lambda index: index < length, count()):
                shard, batch = pending[0], pending[1].result()
                self.pool.refill_after(shard)
                if index + 1 < length:
                    pending = submit_plan()
                yield batch

    def _plan_batch(self, shard: Shard, progress: float, rng: Any) -> TensorBatch:
        tensors, metainfo = self.planner.plan_batch(self.batch_size, shard, progress, rng)
        batch = TensorBatch(tensors, metainfo, self._renderer)
        return batch.pin_memory() if self.pool.pixels.is_cuda else batch
