"""Size and shape statistics of a dataset, and the tiling that they suggest."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from s2anet.datasets.tiling.tile_labels import MAX_UNTILED_SIDE

SIZE_BIN_EDGES = (8, 16, 32, 64, 128, 256, 512)
ASPECT_BIN_EDGES = (1.5, 2, 3, 5, 8, 12)
ANGLE_BIN_WIDTH = 15  # degrees

SMALL_TILE_SIZE, LARGE_TILE_SIZE = 512, 1024
MIN_TILE_TO_OVERLAP_RATIO = 4  # a wider overlap costs more than a second, smaller scale
OVERLAP_STEP = 32
EXTENT_PERCENTILE = 95  # the overlap covers this percentile of each class's extents


@dataclass(frozen=True)
class SizeStatistics:
    """The `sizes` of `check --json`, in pixels.

    Attributes:
        images: The (width, height) of the smallest, median and largest image by longer side.
        objects: The smallest, median and largest extent: the longer side of the axis-aligned box.
        tiling: The suggested keys of the config's `tiling`.
        reason: Why that tiling is suggested.
    """

    images: dict[str, list[int]]
    objects: dict[str, int]
    tiling: dict[str, Any]
    reason: str


def compute_histograms(boxes: np.ndarray) -> dict[str, dict[str, int]]:
    """Count (N, 5) long-side `boxes` by size, aspect ratio and clockwise angle in degrees.

    Each bin includes its lower edge.
    """
    long_side, short_side, angle = boxes[:, 2:].T
    angle_bins = (np.degrees(angle).round(3) % 180 // ANGLE_BIN_WIDTH).astype(int)
    angle_names = [f"{low}-{low + ANGLE_BIN_WIDTH}" for low in range(0, 180, ANGLE_BIN_WIDTH)]
    angle_counts = np.bincount(angle_bins, minlength=len(angle_names)).tolist()
    return {
        "size": _count_by_bin(np.sqrt(long_side * short_side), SIZE_BIN_EDGES),
        "aspect": _count_by_bin(long_side / short_side, ASPECT_BIN_EDGES),
        "angle": dict(zip(angle_names, angle_counts, strict=True)),
    }


def measure_sizes(
    image_sizes: np.ndarray, polygons: np.ndarray, names: np.ndarray
) -> SizeStatistics:
    """Summarize the sizes of images and objects, and suggest a tiling.

    Args:
        image_sizes: (M, 2) widths and heights.
        polygons: (N, 4, 2) corners of the objects, in pixels.
        names: (N,) class names.
    """
    extents = np.ptp(polygons, axis=1).max(axis=1)
    extent = max(np.percentile(extents[names == n], EXTENT_PERCENTILE) for n in np.unique(names))
    order = np.lexsort((image_sizes.min(axis=1), image_sizes.max(axis=1)))
    images = _summarize_range(image_sizes[order])
    objects = _summarize_range(np.sort(extents).round().astype(int))
    tiling, reason = _suggest_tiling(int(image_sizes.max()), math.ceil(extent))
    return SizeStatistics(images, objects, tiling, reason)


def _count_by_bin(values: np.ndarray, edges: tuple[float, ...]) -> dict[str, int]:
    names = [f"<{edges[0]}", *(f"{low}-{high}" for low, high in pairwise(edges)), f"{edges[-1]}+"]
    counts = np.bincount(np.digitize(values.round(3), edges), minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=True))


def _summarize_range(sorted_values: np.ndarray) -> dict[str, Any]:
    indices = {"smallest": 0, "median": len(sorted_values) // 2, "largest": -1}
    return {name: sorted_values[index].tolist() for name, index in indices.items()}


def _suggest_tiling(image_side: int, extent: int) -> tuple[dict[str, Any], str]:
    """Return `tiling` keys and their reason. An object no larger than the overlap fits a tile."""
    max_overlap = LARGE_TILE_SIZE // MIN_TILE_TO_OVERLAP_RATIO
    if image_side <= LARGE_TILE_SIZE:
        return {"max_whole": image_side}, "the images are small enough to leave whole"
    reason = f"{EXTENT_PERCENTILE}% of each class span up to {extent:,} pixels"
    if extent <= max_overlap:
        overlap = math.ceil(extent / OVERLAP_STEP) * OVERLAP_STEP
        is_small = overlap * MIN_TILE_TO_OVERLAP_RATIO <= SMALL_TILE_SIZE
        size = SMALL_TILE_SIZE if is_small else LARGE_TILE_SIZE
        return {"size": size, "overlap": overlap}, f"{reason}, which this overlap covers"
    if image_side <= MAX_UNTILED_SIDE:
        return {"max_whole": image_side}, f"{reason}, so tiles would cut many"
    scale = 0.5 ** math.ceil(math.log2(extent / max_overlap))
    tiling = {"size": LARGE_TILE_SIZE, "overlap": max_overlap, "scales": [1, scale]}
    return tiling, f"{reason}, which this overlap covers at the smaller scale"
