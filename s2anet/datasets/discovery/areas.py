"""Restricts a scene to an area of interest, or splits it into training and validation areas."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np
import shapely

from s2anet.datasets.annotations.map_labels import MIN_VISIBLE_FRACTION
from s2anet.datasets.annotations.records import TRUNCATED_FLAG
from s2anet.datasets.images.io import read_image_size
from s2anet.structures.polygons import to_shapes
from s2anet.structures.records import Scene

OUTSIDE_AREA = "outside the area"


def restrict_to_area(scene: Scene, area: shapely.Geometry) -> Scene:
    """Return `scene` without the objects outside `area`, which is in pixels.

    An object with less than `MIN_VISIBLE_FRACTION` of its area inside is not trained on or scored.
    """
    if not scene.objects:
        return replace(scene, area=area)
    shapes = to_shapes(scene.objects.polygons)
    shapely.prepare(area)
    keep, is_truncated = shapely.intersects(area, shapes), np.zeros(len(shapes), dtype=bool)
    is_on_edge = keep & ~shapely.contains(area, shapes)
    visible = shapely.area(shapely.intersection(shapes[is_on_edge], area))
    is_truncated[is_on_edge] = visible < MIN_VISIBLE_FRACTION * shapely.area(shapes[is_on_edge])
    difficulty = np.where(is_truncated, TRUNCATED_FLAG, scene.objects.difficulty)
    has_front = scene.objects.has_front & ~is_on_edge
    objects = replace(scene.objects, difficulty=difficulty, has_front=has_front)
    dropped = Counter(scene.dropped) + Counter({OUTSIDE_AREA: int((~keep).sum())})
    locations = list(compress(scene.locations, keep))
    return replace(scene, area=area, objects=objects[keep], locations=locations, dropped=dropped)


def hold_out_strip(scene: Scene, fraction: float) -> tuple[Scene, Scene] | None:
    """Split off a strip along one side of `scene` with about `fraction` of its objects.

    Of the sides that leave every class in the training area, the one whose strip has the most
    classes is chosen.

    Returns:
        The training scene and the validation scene, or None if no side qualifies.
    """
    assert scene.image and scene.objects
    size, centers = read_image_size(scene.image), scene.objects.polygons.mean(axis=1)
    area = scene.area or shapely.box(0, 0, *size)
    val_count, candidates = max(1, round(fraction * len(centers))), []
    for axis, side in np.ndindex(2, 2) if val_count < len(centers) else ():
        coordinates = np.sort(centers[:, axis])[:: -1 if side else 1]
        bounds = [0.0, 0.0, *size]
        bounds[axis + 2 * (1 - side)] = round(coordinates[val_count - 1 : val_count + 1].mean())
        strip = shapely.box(*bounds)
        train, val = (restrict_to_area(scene, region) for region in (area - strip, area & strip))
        has_all_classes = _get_trainable_classes(train) == _get_trainable_classes(scene)
        if has_all_classes and _get_trainable_classes(val):
            candidates.append((train, val))
    return max(candidates, key=lambda pair: len(_get_trainable_classes(pair[1])), default=None)


def _get_trainable_classes(scene: Scene) -> set[str]:
    objects = scene.objects
    return set(objects.names[objects.difficulty == 0].tolist()) if objects else set()
