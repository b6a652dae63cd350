"""Plans batches of `PatchMosaic` images on the host, for rendering on the device."""

import math
from typing import Any

import numpy as np
import torch

from s2anet.datasets.loaders.batches import BatchTensors, Patches, round_up
from s2anet.datasets.loaders.tile_pool import Shard
from s2anet.datasets.scene_dataset import SceneDataset
from s2anet.datasets.transforms import patch_sampling
from s2anet.datasets.transforms.loading import LoadBoxes
from s2anet.datasets.transforms.patch_sampling import sample_color_matrices
from s2anet.models.box_types import as_box_type
from s2anet.models.task_modules.targets import PADDING_LABEL, PaddedTargets

RANDOM_PATCH_FRACTION = 0.25  # of the patches; each shows a random region of a random tile


class MosaicPlanner:
    """A sampler of patches and their boxes. It runs on the host, so no count needs a device sync.

    An image is a grid of cells of at least `min_patch` pixels. A patch occupies one cell or, for a
    large object, a square block of 4, 16 or more.

    Args:
        dataset: A dataset whose pipeline has a `PatchMosaic`.
        pad_size_divisor: The value in the model's data preprocessor.
    """

    def __init__(self, dataset: SceneDataset, pad_size_divisor: int) -> None:
        assert dataset.mosaic is not None
        self.mosaic, self._sampler = dataset.mosaic, dataset.object_sampler
        self._max_level = int(math.log2(self.mosaic.size / self.mosaic.min_patch))
        self.grid_size = 1 << self._max_level
        self._padded_size = round_up(self.mosaic.size, pad_size_divisor)
        self._shapes, load_boxes = dataset.image_shapes, LoadBoxes()
        tiles = [
            load_boxes(dataset.get_data_info(index) | {"img_shape": tuple(shape)})
            for index, shape in enumerate(self._shapes.tolist())
        ]
        self._boxes = np.concatenate([tile["gt_bboxes"].numpy() for tile in tiles])
        self._labels = np.concatenate([tile["gt_bboxes_labels"] for tile in tiles])
        self._is_upright = np.array([self.mosaic.has_upright_class(tile) for tile in tiles])
        self._metainfo = [{key: tile[key] for key in ("img_id", "img_path")} for tile in tiles]

    def sample_tiles(self, count: int, rng: Any) -> tuple[np.ndarray, np.ndarray]:
        """Sample tile indices for `count` patches, and a mask of the patches that are random."""
        is_random = rng.random(count) < RANDOM_PATCH_FRACTION
        weighted_tiles = self._sampler.sample_tiles(count, rng)
        uniform_tiles = rng.randint(len(self._shapes), size=count)
        return np.where(is_random, uniform_tiles, weighted_tiles), is_random

    def plan_batch(
        self, batch_size: int, shard: Shard, progress: float, rng: Any
    ) -> tuple[BatchTensors, list[dict[str, Any]]]:
        """Plan `batch_size` mosaics.

        Args:
            batch_size: The number of images.
            shard: The tiles to sample from.
            progress: The completed fraction of the run.
            rng: A `numpy.random.RandomState`.

        Returns:
            The batch's tensors, and for each image the metainfo of its first patch's tile.
        """
        mosaic, grid = self.mosaic, self.grid_size
        tiles, is_random = shard.sample_tiles(batch_size * grid**2, rng)
        objects = np.full((len(tiles), 5), np.nan)
        object_indices = self._sampler.sample_objects(tiles[~is_random], rng)
        objects[~is_random] = self._boxes[object_indices, :5]
        views = mosaic.sample_views(objects, self._is_upright[tiles], progress, rng)
        order, levels = self._select_levels(views.extent.max(axis=1), progress)
        tiles, views = tiles[order], patch_sampling.PatchViews(*(values[order] for values in views))
        images, cells, patch_of_cell = self._pack_patches(levels)
        views = views.shrink_to(cells[:, 2:].min(axis=1))
        affines = patch_sampling.sample_affines(views, self._shapes[tiles, ::-1], cells, rng)

        starts = self._sampler.offsets[tiles]
        counts = self._sampler.offsets[tiles + 1] - starts
        patches = np.repeat(np.arange(len(tiles)), counts)
        rows = np.arange(len(patches)) + np.repeat(starts - np.cumsum(counts) + counts, counts)
        visible, boxes, is_ignored = patch_sampling.transform_boxes(
            self._boxes.take(rows, axis=0), patches, views, affines, cells, mosaic.min_visible
        )
        patches, labels = patches[visible], self._labels[rows[visible]]
        is_mirrored = mosaic.sample_flips(len(tiles), progress, rng)
        _mirror_in_cells(is_mirrored, cells, affines, boxes, patches)

        by_patch = (
            np.column_stack([shard.offsets[tiles], self._shapes[tiles]]),
            patch_sampling.invert_to_pixel_indices(affines).astype(np.float32),
            sample_color_matrices(len(tiles), mosaic.recolour, rng).astype(np.float32),
        )
        tensors = BatchTensors(
            Patches(*(torch.from_numpy(values[patch_of_cell]) for values in by_patch)),
            torch.full((batch_size, 2), mosaic.size),
            self._pad_targets(batch_size, images[patches], boxes, labels, is_ignored),
        )
        shape = {"img_shape": (mosaic.size, mosaic.size)}
        return tensors, [self._metainfo[tile] | shape for tile in tiles[patch_of_cell[:, 0, 0]]]

    def _select_levels(self, extents: np.ndarray, progress: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples that fill the batch, largest first, and log2 of their sides in cells.

        `extents` has one sample per cell, so some are unused if any patch occupies several cells.
        """
        ratios = np.maximum(extents * self.grid_size / self.mosaic.size, 1)
        min_level = self._max_level if progress > self.mosaic.until else 0
        levels = np.log2(ratios).round().clip(min_level, self._max_level).astype(int)
        levels[np.cumsum(4**levels) > len(levels)] = 0
        count = np.searchsorted(np.cumsum(4**levels), len(levels)) + 1
        order = np.argsort(-levels[:count], kind="stable")
        return order, levels[order]

    def _pack_patches(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Assign grid cells to patches whose sides are 2 ** `levels` cells, in descending order.

        Blocks of descending size along a Z-order curve tile the images without gaps.

        Returns:
            Each patch's image index and (x, y, width, height), and the (N, G, G) patch index of
            each cell.
        """
        grid, bits = self.grid_size, np.arange(self._max_level)
        curve = np.arange(grid**2)[:, None]
        columns, rows = (((curve >> (2 * bits + axis) & 1) << bits).sum(axis=1) for axis in (0, 1))
        images, starts = np.divmod(np.cumsum(4**levels) - 4**levels, grid**2)
        first_cells = np.column_stack([columns[starts], rows[starts]])
        edges = -(np.arange(grid + 1) * self.mosaic.size // -grid)  # as in `warp_patches`
        low, high = edges[first_cells], edges[first_cells + 2 ** levels[:, None]]
        patches_in_z_order = np.repeat(np.arange(len(levels)), 4**levels).reshape(-1, grid**2)
        patch_of_cell = np.empty((len(patches_in_z_order), grid, grid), int)
        patch_of_cell[:, rows, columns] = patches_in_z_order
        return images, np.column_stack([low, high - low]), patch_of_cell

    def _pad_targets(
        self,
        batch_size: int,
        images: np.ndarray,
        boxes: np.ndarray,
        labels: np.ndarray,
        is_ignored: np.ndarray,
    ) -> PaddedTargets:
        """Group the boxes by `images`, the ascending image index of each, and pad the groups."""
        rows = np.arange(len(images)) - np.searchsorted(images, images)

        def pad_values(values: np.ndarray, fill_value: int) -> torch.Tensor:
            shape = batch_size, rows.max(initial=0) + 1, *values.shape[1:]
            padded = np.full(shape, fill_value, values.dtype)
            padded[images, rows] = values
            return torch.from_numpy(padded)

        return PaddedTargets(
            pad_values(boxes.astype(np.float32), 0),
            pad_values(labels, PADDING_LABEL),
            pad_values(is_ignored, False),
            torch.full((batch_size, 2), self._padded_size),
        )


def _mirror_in_cells(
    is_mirrored: np.ndarray,
    cells: np.ndarray,
    affines: np.ndarray,
    boxes: np.ndarray,
    patches: np.ndarray,
) -> None:
    """Flip `affines` and `boxes` in place, about the vertical axis of each mirrored cell."""
    shifts, rows = 2 * cells[:, 0] + cells[:, 2], is_mirrored[patches]
    affines[is_mirrored, 0] *= -1
    affines[is_mirrored, 0, 2] += shifts[is_mirrored]
    flipped = as_box_type(boxes[rows])
    flipped.flip_((0, 0))
    boxes[rows] = flipped.numpy()
    boxes[rows, 0] += shifts[patches[rows]]
