"""Decodes one image, and validates it and its objects."""

import warnings
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import shapely

from s2anet.datasets.images.decoding import CorruptImageWarning
from s2anet.datasets.images.io import read_header, read_image
from s2anet.errors import UserError
from s2anet.structures.issues import CORRUPT_IMAGE, UNREADABLE_IMAGE, DatasetIssue
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.polygons import repair_polygons
from s2anet.structures.records import GroundTruth, Scene

OUTSIDE_IMAGE = "outside the image"  # an issue kind, and a key of `ObjectCounts.dropped`
EXIF_DETAIL = "its EXIF orientation rotates it, which some tools ignore; check labels with --draw"


@dataclass
class CheckedScene:
    """The result of `check_scene`. `dropped` and `events` are increments for `ObjectCounts`."""

    scene: Scene  # with only the trainable objects
    size: tuple[int, int] | None = None  # (width, height), or None if the image is unreadable
    issues: list[DatasetIssue] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    events: dict[tuple[str, str], int] = field(default_factory=dict)


def check_scene(scene: Scene) -> CheckedScene:
    """Decode the image of `scene`, repair or drop its invalid objects, and report each issue."""
    (image,) = scene.files
    issues: list[DatasetIssue] = []
    try:
        width, height, is_high_depth, _, orientation = read_header(image)
        with warnings.catch_warnings():
            warnings.simplefilter("error", CorruptImageWarning)
            read_image(image, PixelScaling(range=(0, 1)) if is_high_depth else None)
    except CorruptImageWarning as warning:
        issues.append(DatasetIssue(CORRUPT_IMAGE, str(warning), image))
    except UserError as error:
        issues.append(DatasetIssue(UNREADABLE_IMAGE, str(error), image, fatal=True))
        dropped = {UNREADABLE_IMAGE: len(scene.objects or ())}
        return CheckedScene(replace(scene, objects=None), None, issues, dropped)
    if not scene.objects:
        return CheckedScene(scene, (width, height), issues)
    if orientation in range(2, 9):
        issues.append(DatasetIssue("turned image", EXIF_DETAIL, image))
    polygons, is_self_intersecting, is_degenerate = repair_polygons(scene.objects.polygons)
    is_outside = _is_outside_image(polygons, width, height) & ~is_degenerate
    is_duplicate = _is_duplicate(scene.objects)
    checks = {
        "no area": (is_degenerate, "the object has no area, and is not trained on"),
        "bow tie": (is_self_intersecting, "its edges cross, so training reorders its corners"),
        OUTSIDE_IMAGE: (is_outside, f"it lies outside the image of {width} x {height} pixels"),
        "repeated label": (is_duplicate, "an earlier label has these corners and class"),
    }
    for kind, (mask, detail) in checks.items():
        locations = [scene.locations[index] for index in np.flatnonzero(mask).tolist()]
        issues += [DatasetIssue(kind, detail, scene.label_file, location) for location in locations]
    is_valid = ~is_degenerate & ~is_outside
    objects = replace(scene.objects, polygons=polygons)[is_valid]
    dropped = {"no area": int(is_degenerate.sum()), OUTSIDE_IMAGE: int(is_outside.sum())}
    events = {
        ("self-intersecting polygon", "repaired"): int(is_self_intersecting.sum()),
        ("difficult object", "among those kept"): int(np.count_nonzero(objects.difficulty)),
    }
    scene = replace(scene, objects=objects, locations=list(compress(scene.locations, is_valid)))
    return CheckedScene(scene, (width, height), issues, dropped, events)


def _is_outside_image(polygons: np.ndarray, width: int, height: int) -> np.ndarray:
    is_corner_outside = np.any((polygons < 0) | (polygons > (width, height)), axis=2)
    is_outside = np.all(is_corner_outside, axis=1)
    if is_outside.any():  # an edge can cross the image although no corner is inside it
        image = shapely.box(0, 0, width, height)
        is_outside[is_outside] = ~shapely.intersects(shapely.polygons(polygons[is_outside]), image)
    return is_outside


def _is_duplicate(objects: GroundTruth) -> np.ndarray:
    keys = zip(map(np.ndarray.tobytes, objects.polygons), objects.names.tolist(), strict=True)
    first_index: dict[tuple[bytes, str], int] = {}
    return np.array([first_index.setdefault(key, index) != index for index, key in enumerate(keys)])
