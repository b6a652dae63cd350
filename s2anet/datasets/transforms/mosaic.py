"""Training images that are packed with patches, each sized to fit one object."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmcv.transforms import BaseTransform

from s2anet.datasets.transforms import patch_sampling
from s2anet.datasets.transforms.loading import Results
from s2anet.datasets.transforms.patch_sampling import PatchViews, sample_color_matrices
from s2anet.errors import UserError, check_choice
from s2anet.models.box_types import as_box_type
from s2anet.progress import run_progress
from s2anet.registry import TRANSFORMS

PACKING_DENSITY = 0.7  # the fraction of a mosaic's area for which object patches are sampled

# Returns a tile and the index of one of its objects, or None if it has none.
SampleObject = Callable[[], tuple[Results, int | None]]


class Cell(NamedTuple):
    """A rectangle of the mosaic, in pixels."""

    x: int
    y: int
    width: int
    height: int


class Patch(NamedTuple):
    """A source tile and the view to render from it."""

    tile: Results
    view: PatchViews  # of length 1


@TRANSFORMS.register_module()
class PatchMosaic(BaseTransform):
    """A square mosaic of rotated and zoomed patches from several tiles, each around an object.

    A patch is sized to its object, so a car costs few pixels and a harbor is visible in full. The
    remaining space shows random regions of the sample's own tile. `SceneDataset` samples the
    objects. On a GPU, `MosaicPlanner` arranges the same patches on a grid for the device to render.

    Args:
        size: The side of the mosaic, in pixels. A larger object is scaled down to fit.
        margin: The context that a patch adds to its object's width and height, in pixels.
        min_patch: The minimum side of a patch, in pixels.
        zoom: The (min, max) scale factor, which is sampled log-uniformly.
        turn_prob: The probability that a patch is rotated by an arbitrary angle instead of a
            multiple of 90 degrees, from 0 to 1.
        upright_classes: A tile with one of these classes is rotated only by multiples of 90
            degrees.
        min_visible: An object with a smaller fraction of its area in the patch is ignored: it is
            neither a target nor background.
        until: The fraction of the run after which a single patch fills the mosaic.
        halvings: The maximum number of times that a patch is downsampled by 2, from 0 to 3. Use the
            `halvings` of the `ImagePyramidDetector`.
        longest: A patch is halved while its object is longer than a threshold that is sampled from
            this (min, max) range, in pixels.
        recolour: The strength of the color jitter, from 0 to 1. Each patch's brightness and
            contrast change by a factor of up to exp(`recolour`).
        flip_prob: The probability of flipping the mosaic, or on a GPU each patch, horizontally.
        turn_until: The fraction of the run after which nothing is rotated or flipped. The model
            then learns directional biases of the data, such as labels that are offset by a pixel.
    """

    def __init__(
        self,
        size: int,
        margin: int = 32,
        min_patch: int = 96,
        zoom: tuple[float, float] = (0.8, 1.25),
        turn_prob: float = 0.5,
        upright_classes: Sequence[str] = (),
        min_visible: float = 0.7,
        until: float = 1.0,
        halvings: int = 0,
        longest: tuple[float, float] = (56, 96),
        recolour: float = 0,
        flip_prob: float = 0,
        turn_until: float = 1.0,
    ) -> None:
        if not (0 < min_patch <= size and margin >= 0 and 0 < min_visible <= 1):
            raise UserError(
                "PatchMosaic needs 0 < min_patch <= size, margin >= 0 and 0 < min_visible <= 1, "
                f"got {min_patch=}, {size=}, {margin=} and {min_visible=}"
            )
        check_choice("PatchMosaic's halvings", halvings, (0, 1, 2, 3))
        for name, bounds in {"zoom": zoom, "longest": longest}.items():
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1]:
                raise UserError(f"PatchMosaic needs {name}=(min, max) above 0, got {bounds}")
        fractions = {"recolour": recolour, "flip_prob": flip_prob, "turn_until": turn_until}
        for name, value in fractions.items():
            if not 0 <= value <= 1:
                raise UserError(f"PatchMosaic needs {name} from 0 to 1, got {value}")
        self.size = size
        self.margin = margin
        self.min_patch = min_patch
        self.zoom = zoom
        self.turn_prob = turn_prob
        self.upright_classes = set(upright_classes)
        self.min_visible = min_visible
        self.until = until
        self.halvings = halvings
        self.longest = longest
        self.recolour = recolour
        self.flip_prob = flip_prob
        self.turn_until = turn_until

    def transform(self, results: Results) -> Results:
        if "draw_object" not in results:
            raise UserError("PatchMosaic must be directly in the pipeline of a s2anet.SceneDataset")
        layout = self._sample_layout(results, results.pop("draw_object"))
        image, box_array, labels, is_ignored = self._render_layout(layout)
        boxes = as_box_type(box_array)
        if self.flip_prob and self.sample_flips(1, run_progress(), np.random)[0]:
            image = cv2.flip(image, 1)
            boxes.flip_((self.size, self.size))
        return results | {
            "img": image,
            "img_shape": image.shape[:2],
            "gt_bboxes": boxes,
            "gt_bboxes_labels": labels,
            "gt_ignore_flags": is_ignored,
        }

    # The next three methods serve `MosaicPlanner`. A docstring would publish them on the API page.

    def has_upright_class(self, tile: Results) -> bool:
        names = (tile["classes"][label] for label in set(tile["gt_bboxes_labels"].tolist()))
        return not self.upright_classes.isdisjoint(names)

    def sample_flips(self, count: int, progress: float, rng: Any) -> np.ndarray:
        return (rng.random(count) < self.flip_prob) & (progress <= self.turn_until)

    def sample_views(
        self, objects: np.ndarray, is_upright: np.ndarray, progress: float, rng: Any
    ) -> PatchViews:
        # `objects` is (P, 5): the box that each patch shows, or NaN for a random patch.
        # `is_upright` is (P,): whether the patch may be rotated only by multiples of 90 degrees.
        rotation, quarters, zoom_fraction, length_fraction = rng.random((4, len(objects)))
        is_any_angle, is_random = (rotation < self.turn_prob) & ~is_upright, np.isnan(objects[:, 0])
        quarters = np.where(is_any_angle, 4 * quarters, np.floor(4 * quarters))
        angle = quarters * (math.pi / 2 if progress <= self.turn_until else 0)
        _, _, w, h, theta = np.where(is_random[:, None], 0, objects).T
        longest = self.longest[0] + length_fraction * (self.longest[1] - self.longest[0])
        random_factor = 2 ** np.floor(length_fraction * (self.halvings + 1))
        factor = np.where(is_random, random_factor, self.shrinking(np.maximum(w, h), longest))
        zoom = self.zoom[0] * (self.zoom[1] / self.zoom[0]) ** zoom_fraction / factor
        cos, sin = zoom * np.abs(np.cos(theta + angle)), zoom * np.abs(np.sin(theta + angle))
        extent = np.column_stack([w * cos + h * sin, w * sin + h * cos])
        return PatchViews(angle, zoom, objects[:, :2], extent, factor > 1).shrink_to(self.size)

    def shrinking(
        self, lengths: np.ndarray, longest: np.ndarray | float | None = None
    ) -> np.ndarray:
        """Return the downsampling factor, a power of 2, for each object.

        Args:
            lengths: (N,) the longer sides of the objects, in pixels.
            longest: The length above which an object is halved, in pixels. The default is the
                midpoint of the constructor's `longest`.
        """
        ratios = np.maximum(lengths / (np.mean(self.longest) if longest is None else longest), 1)
        return 2 ** np.minimum(np.ceil(np.log2(ratios)), self.halvings)

    def _sample_layout(
        self, filler_tile: Results, sample_object: SampleObject
    ) -> list[tuple[Patch, Cell]]:
        """Sample patches, and assign them cells that partition the mosaic."""
        free_cells, layout = [Cell(0, 0, self.size, self.size)], []
        if run_progress() > self.until:
            return [(self._sample_patch(*sample_object()), free_cells[0])]
        patches, area = [], 0
        # Packing is imperfect, and a patch that gets no cell would waste a tile load.
        while area < PACKING_DENSITY * self.size**2:
            patch = self._sample_patch(*sample_object())
            size = (patch.view.extent[0] + self.margin).clip(self.min_patch, self.size).astype(int)
            patches.append((patch, int(size[0]), int(size[1])))
            area += size.prod()
        for patch, width, height in sorted(patches, key=lambda item: -item[1] * item[2]):
            min_width, min_height = np.minimum(patch.view.extent[0], self.size).tolist()
            candidates = [c for c in free_cells if min_width <= c.width and min_height <= c.height]
            if candidates:
                cell = min(candidates, key=lambda cell: cell.width * cell.height)
                free_cells.remove(cell)
                patch_cell, *remainder = self._split_cell(cell, width, height)
                layout.append((patch, patch_cell))
                free_cells += remainder
        return layout + [(self._sample_patch(filler_tile, None), cell) for cell in free_cells]

    def _split_cell(self, cell: Cell, width: int, height: int) -> list[Cell]:
        """Split `cell` into a corner of about `width` x `height` pixels, and the remainder.

        No resulting cell has a side below `min_patch`.
        """
        x, y, full_width, full_height = cell
        width = width if full_width - width >= self.min_patch else full_width
        height = height if full_height - height >= self.min_patch else full_height
        # Split in the direction that keeps the larger remainder in one piece.
        is_horizontal = full_width - width < full_height - height
        right = Cell(x + width, y, full_width - width, height if is_horizontal else full_height)
        below = Cell(x, y + height, full_width if is_horizontal else width, full_height - height)
        return [c for c in (Cell(x, y, width, height), right, below) if min(c.width, c.height) > 0]

    def _sample_patch(self, tile: Results, index: int | None) -> Patch:
        box = np.full(5, np.nan) if index is None else tile["gt_bboxes"].numpy()[index, :5]
        is_upright = np.array([self.has_upright_class(tile)])
        view = self.sample_views(box[None].astype(float), is_upright, run_progress(), np.random)
        return Patch(tile, view)

    def _render_layout(self, layout: Sequence[tuple[Patch, Cell]]) -> tuple[np.ndarray, ...]:
        """Render `layout`. Return the image, its boxes, their labels and their ignore flags."""
        tiles, cells = [patch.tile for patch, _ in layout], np.array([cell for _, cell in layout])
        fields = zip(*(patch.view for patch, _ in layout), strict=True)
        views = PatchViews(*map(np.concatenate, fields))
        tile_sizes = np.array([tile["img"].shape[1::-1] for tile in tiles])
        affines = patch_sampling.sample_affines(views, tile_sizes, cells, np.random)
        cell_affines = affines.copy()
        cell_affines[..., 2] -= cells[:, :2]
        warps = patch_sampling.invert_to_pixel_indices(cell_affines)
        colors = sample_color_matrices(len(tiles), self.recolour, np.random)
        image = np.zeros((self.size, self.size, 3), np.uint8)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        for index, (x, y, width, height) in enumerate(cells.tolist()):
            patch = cv2.warpAffine(tiles[index]["img"], warps[index], (width, height), flags=flags)
            patch = cv2.transform(patch, colors[index]) if self.recolour else patch
            image[y : y + height, x : x + width] = patch

        boxes = [tile["gt_bboxes"].numpy() for tile in tiles]
        patches = np.repeat(np.arange(len(tiles)), list(map(len, boxes)))
        visible, box_array, is_ignored = patch_sampling.transform_boxes(
            np.concatenate(boxes), patches, views, affines, cells, self.min_visible
        )
        labels = np.concatenate([tile["gt_bboxes_labels"] for tile in tiles])[visible]
        was_ignored = np.concatenate([tile["gt_ignore_flags"] for tile in tiles])[visible]
        return image, box_array, labels, is_ignored | was_ignored
