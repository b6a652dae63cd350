"""The geometry and color jitter of mosaic patches, for `PatchMosaic` and `MosaicPlanner`.

The functions are vectorized over P patches. A cell is a patch's (x, y, width, height) in the
mosaic, in pixels. `rng` is `numpy.random` or a `RandomState`.
"""

from typing import Any, NamedTuple

import numpy as np

# The points at which a box's visible fraction is estimated, in units of its sides.
SAMPLE_POINTS = (np.stack(np.meshgrid(range(7), range(7)), axis=-1).reshape(-1, 2) - 3) / 7
MIN_HALVED_LENGTH = 16  # pixels; a shorter object is detected at a finer pyramid level
CONTRAST_PIVOT = 100  # the gray level that a contrast change preserves


class PatchViews(NamedTuple):
    """The rotation, scale and target object of each patch.

    Attributes:
        angle: (P,) clockwise rotations, in radians.
        zoom: (P,) scale factors.
        center: (P, 2) object centers, in tile pixels. NaN for a random patch.
        extent: (P, 2) object widths and heights, in patch pixels. 0 for a random patch.
        is_halved: (P,) whether `zoom` includes at least one halving.
    """

    angle: np.ndarray
    zoom: np.ndarray
    center: np.ndarray
    extent: np.ndarray
    is_halved: np.ndarray

    @property
    def matrices(self) -> np.ndarray:
        """The (P, 2, 2) linear maps from tile to patch coordinates."""
        cos, sin = self.zoom * np.cos(self.angle), self.zoom * np.sin(self.angle)
        return np.column_stack([cos, -sin, sin, cos]).reshape(-1, 2, 2)

    def shrink_to(self, max_extent: np.ndarray | float) -> "PatchViews":
        """Reduce the zoom of each object that is wider or taller than `max_extent` pixels."""
        factor = max_extent / np.maximum(self.extent.max(axis=1), max_extent)
        return self._replace(zoom=self.zoom * factor, extent=self.extent * factor[:, None])


def sample_affines(
    views: PatchViews, tile_sizes: np.ndarray, cells: np.ndarray, rng: Any
) -> np.ndarray:
    """Sample (P, 2, 3) tile-to-mosaic maps that put each object at a random point of its cell.

    Args:
        views: The rotation, scale and object of each patch.
        tile_sizes: (P, 2) widths and heights.
        cells: (P, 4) destination rectangles.
        rng: The random generator.
    """
    matrices, sizes = views.matrices, cells[:, 2:]
    inverses = np.linalg.inv(matrices)
    is_transposed = np.abs(np.sin(views.angle)) > np.abs(np.cos(views.angle))
    source_sizes = np.where(is_transposed[:, None], sizes[:, ::-1], sizes) / views.zoom[:, None]
    # The largest shift from the tile's center at which the patch stays about inside the tile.
    max_shift = np.maximum(tile_sizes - source_sizes, 0) / 2
    max_offset, jitter = np.maximum(sizes - views.extent, 0) / 2, rng.uniform(-1, 1, sizes.shape)
    centers = views.center + _apply_matrices(inverses, jitter * max_offset)
    clamped = centers.clip(tile_sizes / 2 - max_shift, tile_sizes / 2 + max_shift)
    offsets = _apply_matrices(matrices, clamped - views.center).clip(-max_offset, max_offset)
    centers = views.center + _apply_matrices(inverses, offsets)
    centers = np.where(np.isnan(centers), tile_sizes / 2 + jitter * max_shift, centers)
    shifts = cells[:, :2] + sizes / 2 - _apply_matrices(matrices, centers)
    return np.concatenate([matrices, shifts[..., None]], axis=2)


def invert_to_pixel_indices(affines: np.ndarray) -> np.ndarray:
    """Invert (P, 2, 3) `affines` to mosaic-to-tile maps between pixel indices, for a warp."""
    inverses = np.linalg.inv(affines[..., :2])
    shifts = _apply_matrices(inverses, 0.5 - affines[..., 2]) - 0.5
    return np.concatenate([inverses, shifts[..., None]], axis=2)


def transform_boxes(
    boxes: np.ndarray,
    patches: np.ndarray,
    views: PatchViews,
    affines: np.ndarray,
    cells: np.ndarray,
    min_visible: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Map boxes from their tiles to the mosaic.

    Args:
        boxes: (B, 5), or (B, 6) with headings.
        patches: (B,) the patch index of each box.
        views: The rotation and scale of each patch.
        affines: (P, 2, 3) tile-to-mosaic maps.
        cells: (P, 4) destination rectangles.
        min_visible: A box with a smaller fraction of its area in its cell is ignored.

    Returns:
        The indices of the visible boxes, those boxes in mosaic pixels, and their ignore flags.
    """
    centers, half_sizes = cells[:, :2] + cells[:, 2:] / 2, cells[:, 2:] / 2
    a, b, c, d, e, f = affines.reshape(-1, 6).T.take(patches, axis=1)
    x = a * boxes[:, 0] + b * boxes[:, 1] + c - centers[:, 0].take(patches)
    y = d * boxes[:, 0] + e * boxes[:, 1] + f - centers[:, 1].take(patches)
    half_width, half_height = half_sizes.T.take(patches, axis=1)
    distance = np.maximum(np.abs(x) - half_width, np.abs(y) - half_height)
    radius = np.sqrt(boxes[:, 2] ** 2 + boxes[:, 3] ** 2) * views.zoom.take(patches) / 2
    indices = np.flatnonzero(distance <= radius)

    boxes, patches = boxes[indices].astype(float), patches[indices]
    boxes[:, 0], boxes[:, 1] = x[indices], y[indices]
    boxes[:, 2:4] *= views.zoom[patches, None]
    boxes[:, 4:] += views.angle[patches, None]
    visible, is_near_edge = np.ones(len(boxes)), distance[indices] > -radius[indices]
    visible[is_near_edge] = _estimate_visible_fraction(
        boxes[is_near_edge], half_sizes[patches[is_near_edge]]
    )
    boxes[:, :2] += centers[patches]
    boxes[visible < 1, 5:] = np.nan  # a truncated object has no heading target
    is_tiny = views.is_halved[patches] & (np.maximum(boxes[:, 2], boxes[:, 3]) < MIN_HALVED_LENGTH)
    is_visible = visible > 0
    return indices[is_visible], boxes[is_visible], (is_tiny | (visible < min_visible))[is_visible]


def _apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return matrices[..., 0] * vectors[:, :1] + matrices[..., 1] * vectors[:, 1:]


def _estimate_visible_fraction(boxes: np.ndarray, half_sizes: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each of `boxes` that is within `half_sizes` of the origin."""
    cx, cy, w, h, theta = boxes.T[:5, :, None].astype(np.float32)
    (along, across), cos, sin = SAMPLE_POINTS.T.astype(np.float32), np.cos(theta), np.sin(theta)
    x = cx + w * cos * along - h * sin * across
    y = cy + w * sin * along + h * cos * across
    half_width, half_height = half_sizes.T[..., None].astype(np.float32)
    return ((np.abs(x) <= half_width) & (np.abs(y) <= half_height)).mean(axis=1)


def sample_color_matrices(count: int, strength: float, rng: Any) -> np.ndarray:
    """Sample (`count`, 3, 4) affine maps of 8-bit colors, which simulate sensors, haze and light.

    Each map is applied in one pass over the pixels. Brightness and contrast change by a factor of
    up to exp(`strength`). The exponent is twice as large for the saturation, and a quarter as large
    for the white balance.
    """
    log_ranges = strength * np.array([1, 1, 2, 0.25, 0.25, 0.25])
    factors = np.exp(rng.uniform(-log_ranges, log_ranges, (count, 6)))[..., None]
    brightness, contrast, saturation, balance = np.split(factors, [1, 2, 3], axis=1)
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    offsets = np.repeat(CONTRAST_PIVOT * (1 - contrast), 3, axis=1)
    return np.concatenate([brightness * contrast * balance * mixing, offsets], axis=2)
