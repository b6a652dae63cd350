"""Assigns a scene's labels to its tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from s2anet.datasets.images.io import read_image_size
from s2anet.structures.polygons import find_intersections, to_quadrilateral, to_rectangle, to_shapes
from s2anet.structures.records import GroundTruth, Scene
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.structures.windows import Window

FULLY_VISIBLE = 1 - 1e-6  # a visible fraction that differs from 1 only by rounding
MIN_VISIBLE_FOR_HEADING = 0.98  # below this fraction, the object's front may be cut off
MAX_UNTILED_SIDE = 2048  # pixels; tiling is never turned off automatically for a larger image
MAX_DROPPED_FRACTION = 0.25  # of the objects, above which tiling is turned off


def cut_labels(
    policy: TilingPolicy,
    objects: GroundTruth,
    windows: Sequence[Window],
    keep_direction: bool = False,
) -> tuple[list[GroundTruth], np.ndarray]:
    """Assign a scene's N `objects` to the `windows` that show more than `policy.min_visible`.

    A single window is the full image, and keeps every object that it intersects, unclipped.
    Otherwise a clipped object becomes the DOTA devkit's quadrilateral or, with `keep_direction`,
    the rectangle around its visible part.

    Returns:
        Each window's objects in tile pixels, and an (N,) mask of the objects in any window.
    """
    corners = np.array([window.scene_corners for window in windows])
    frames, shapes = shapely.box(*corners.reshape(-1, 4).T), to_shapes(objects.polygons)
    window_indices, object_indices, overlaps = find_intersections(frames, shapes)
    visible = overlaps / shapely.area(shapes)[object_indices]
    is_tiled = len(windows) > 1
    is_assigned = visible > (min(policy.min_visible, FULLY_VISIBLE) if is_tiled else 0)

    # Anchor assignment depends on the order of the labels, so it is preserved.
    order = np.lexsort((object_indices, window_indices))
    order = order[is_assigned[order]]
    by_window = np.split(order, np.searchsorted(window_indices[order], np.arange(1, len(windows))))

    results, fit_polygon = [], to_rectangle if keep_direction else to_quadrilateral
    for window, frame, pairs in zip(windows, frames, by_window, strict=True):
        tile_objects = objects[object_indices[pairs]]
        if is_tiled and policy.cut_objects == "visible":
            for index in np.flatnonzero(visible[pairs] < FULLY_VISIBLE):
                clipped = shapes[object_indices[pairs[index]]].intersection(frame)
                tile_objects.polygons[index] = fit_polygon(clipped, tile_objects.polygons[index])
        has_front = tile_objects.has_front & (visible[pairs] >= MIN_VISIBLE_FOR_HEADING)
        polygons = window.to_tile(tile_objects.polygons)
        results.append(replace(tile_objects, polygons=polygons, has_front=has_front))
    return results, np.isin(np.arange(len(objects)), object_indices[is_assigned])


def suggest_max_whole(tiling: TilingPolicy, scenes: Sequence[Scene]) -> int:
    """Return a `max_whole` that keeps the objects of `scenes` that are too large for `tiling`.

    The result is in pixels. It is 0 if `tiling` drops at most `MAX_DROPPED_FRACTION` of them.
    """
    scale, dropped_count, max_whole = min(tiling.scales), 0, 0
    for scene in scenes:
        if not (scene.image and scene.objects):
            continue
        extents = np.ptp(scene.objects.polygons, axis=1).max(axis=1) * scale
        large = scene.objects[extents > tiling.overlap]  # any other object fits in some tile
        if large and max(size := read_image_size(scene.image)) * scale <= MAX_UNTILED_SIDE:
            windows = tiling.make_windows(*size, scale)
            if len(windows) > 1 and (count := (~cut_labels(tiling, large, windows)[1]).sum()):
                dropped_count += count
                max_whole = max(max_whole, math.ceil(max(size) * scale))
    object_count = sum(len(scene.objects or ()) for scene in scenes)
    return max_whole if dropped_count > MAX_DROPPED_FRACTION * object_count else 0
