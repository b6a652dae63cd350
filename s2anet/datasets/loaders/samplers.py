"""The object sampler of mosaic training, and the batch sampler of validation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from torch.utils.data import Sampler

LONG_OBJECT_QUANTILE = 0.75  # of the object lengths
MAX_BATCH_PIXELS = 8 * 512 * 512
MAX_BATCH_SIZE = 32


class ObjectSampler:
    """A weighted sampler that keeps dense tiles and frequent classes from dominating training.

    The n objects of one class in a tile have a total weight of sqrt(n), because one patch shows
    many of them. Above `LONG_OBJECT_QUANTILE`, an object's weight is inversely proportional to its
    length, because its patch costs more pixels.

    Args:
        labels: For each tile, the class indices of its objects.
        lengths: For each tile, the longer sides of its objects, in pixels.
        balance: At 0, classes are sampled in proportion to their weight. At 1, uniformly.

    Attributes:
        offsets: (tiles + 1,) the global index of each tile's first object, then the object count.
    """

    def __init__(
        self, labels: Sequence[np.ndarray], lengths: Sequence[np.ndarray], balance: float
    ) -> None:
        weights = np.concatenate([np.bincount(ids)[ids] ** -0.5 for ids in labels if len(ids)])
        classes = np.concatenate(labels)
        weights *= np.bincount(classes, weights)[classes] ** -balance
        sides = np.concatenate(lengths)
        weights /= np.maximum(sides, np.quantile(sides, LONG_OBJECT_QUANTILE))
        self.offsets = np.cumsum([0, *map(len, labels)])
        self._cumulative_weights = np.concatenate([[0], np.cumsum(weights)])
        self._tile_bounds = self._cumulative_weights[self.offsets]

    def sample_object(self) -> tuple[int, int]:
        """Sample one object with `numpy.random`. Return its tile and its index in that tile."""
        tiles = self.sample_tiles(1, np.random)
        objects = self.sample_objects(tiles, np.random)
        return int(tiles[0]), int(objects[0] - self.offsets[tiles[0]])

    def sample_tiles(self, count: int, rng: Any) -> np.ndarray:
        """Sample `count` tile indices, in proportion to the total weight of each tile's objects."""
        values = rng.uniform(0, self._tile_bounds[-1], count)
        return self._tile_bounds.searchsorted(values, side="right") - 1

    def sample_objects(self, tiles: np.ndarray, rng: Any) -> np.ndarray:
        """Sample one object from each of `tiles` by weight, and return their global indices."""
        values = rng.uniform(self._tile_bounds[tiles], self._tile_bounds[tiles + 1])
        objects = self._cumulative_weights.searchsorted(values, side="right") - 1
        return np.minimum(objects, self.offsets[tiles + 1] - 1)  # rounding may reach the bound


class SameShapeBatchSampler(Sampler[list[int]]):
    """A batch sampler that groups consecutive images of one shape, as padding alters detections.

    Args:
        sampler: Yields the image indices, in a fixed order.
        shapes: (images, 2) heights and widths.
        resized_pixels: The largest pixel count that the pipeline resizes an image to.
    """

    def __init__(self, sampler: Iterable[int], shapes: np.ndarray, resized_pixels: int = 0) -> None:
        self._batches: list[list[int]] = []
        for (height, width), group in groupby(sampler, lambda index: shapes[index].tolist()):
            pixel_count = max(height * width, resized_pixels)
            size = min(max(MAX_BATCH_PIXELS // pixel_count, 1), MAX_BATCH_SIZE)
            indices = list(group)
            self._batches += [indices[i : i + size] for i in range(0, len(indices), size)]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)
