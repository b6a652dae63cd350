"""Types and helpers that the writers of all label formats share."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.headings import HALF_PI, polygons_to_headings
from s2anet.structures.records import GroundTruth

DECIMALS = 6  # of written coordinates
RECTANGLE_TOLERANCE = 0.01  # the maximum offset of a corner from an exact rectangle, in pixels


class LabeledImage(NamedTuple):
    """An image file and the objects to write for it."""

    name: str  # without a suffix
    file: Path
    size: tuple[int, int]  # width and height
    objects: GroundTruth | None  # None if it is unlabeled
    scores: np.ndarray | None = None  # set if the objects are predictions

    @property
    def file_name(self) -> str:
        """The name of the image's copy in the output directory."""
        return self.name + self.file.suffix


Splits = Mapping[str, Sequence[LabeledImage]]


def copy_images(
    images: Sequence[LabeledImage], directory: Path
) -> list[tuple[LabeledImage, GroundTruth]]:
    """Copy all `images` into `directory`, and return the labeled ones with their objects."""
    for image in images:
        shutil.copyfile(image.file, prepare_path(directory, image.file_name))
    return [(image, image.objects) for image in images if image.objects is not None]


def prepare_path(directory: Path, name: str) -> Path:
    """Create `directory`, and return the path of the file `name` in it."""
    directory.mkdir(parents=True, exist_ok=True)
    return directory / name


def iter_objects(objects: GroundTruth) -> Iterator[tuple[np.ndarray, str, int]]:
    """Iterate over the (4, 2) corners, class name and difficult flag of each of `objects`."""
    return zip(objects.polygons, objects.names.tolist(), objects.difficulty.tolist(), strict=True)


def to_rotated_box(corners: np.ndarray) -> tuple[float, ...] | None:
    """Convert (4, 2) `corners` to (cx, cy, w, h, degrees), or None if they are not a rectangle.

    The angle is clockwise, and the front is the top edge at 0 degrees.
    """
    angle = float(polygons_to_headings(corners[None])[0] + HALF_PI)
    box = (*corners.mean(axis=0).tolist(), math.dist(*corners[:2]), math.dist(*corners[1:3]))
    rectangle = boxes_to_polygons(np.array([[*box, angle]]))[0]
    error = min(np.abs(rectangle - order).max() for order in (corners, corners[[1, 0, 3, 2]]))
    if error > RECTANGLE_TOLERANCE:
        return None
    return *box, round(math.degrees(angle), DECIMALS) % 360
