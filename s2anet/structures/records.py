"""Records of ground truth, detections, tiles and scenes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.headings import (
    polygons_to_headings,
    reorder_corners_by_heading,
    snap_headings,
)
from s2anet.structures.issues import FileLocation
from s2anet.structures.windows import Window


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The labeled objects of one image.

    Attributes:
        polygons: (n, 4, 2) float64 corners, in pixels.
        names: (n,) class names.
        difficulty: (n,) difficult flags, where 0 is a normal object.
        has_front: (n,) whether the corner order gives a heading. True for all by default.
    """

    polygons: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 2)))
    names: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=str))
    difficulty: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    has_front: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))

    def __post_init__(self) -> None:
        if not len(self.has_front):
            object.__setattr__(self, "has_front", np.ones(len(self), dtype=bool))

    @classmethod
    def join(cls, parts: Sequence["GroundTruth"]) -> "GroundTruth":
        """Concatenate the objects of all `parts`."""
        columns = zip(*(vars(part).values() for part in (cls(), *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, index: np.ndarray) -> "GroundTruth":
        return GroundTruth(*(column[index] for column in vars(self).values()))

    @property
    def corners(self) -> np.ndarray:
        """`polygons` under the name that `Detections` uses, for code that accepts either type."""
        return self.polygons

    @property
    def headings(self) -> np.ndarray:
        """(n,) headings in radians, NaN where `has_front` is false."""
        return np.where(self.has_front, polygons_to_headings(self.polygons), np.nan)


@dataclass(frozen=True)
class SourceImage:
    """The path and size in pixels of the image that a `Detections` belongs to."""

    path: Path = Path()  # empty for an array
    width: int = 0
    height: int = 0

    @property
    def name(self) -> str:
        """`path` as text, with bytes that are not valid UTF-8 escaped."""
        return str(self.path).encode(errors="backslashreplace").decode()


# The API page publishes every public member that has a docstring, so internal ones have comments.
@dataclass(frozen=True, eq=False)
class Detections:
    """The objects detected in one image, in that image's pixel coordinates.

    Every array field is a column with one row per object. Indexing and `join` apply to all
    columns: `detections[detections.scores > 0.5]`.

    Attributes:
        boxes: (n, 5) cx, cy, w and h in pixels, and theta in radians clockwise from the x axis.
            They are float64, because float32 is too coarse for a large scene.
        scores: (n,) confidence scores from 0 to 1.
        labels: (n,) indices into `classes`.
        classes: the class names.
        notes: descriptions of how the image was read and tiled.
        quads: (n, 4, 2) corners read from a file, which need not form rectangles.
        lon_lat: (n, 4, 2) corners in WGS 84 degrees, if the image is georeferenced.
        image: the image's `path`, `width` and `height`.
        headings: (n,) the direction in which each object faces, if the model predicts it. It is in
            radians clockwise from the x axis, and NaN for a class that has no front.
        heading_scores: (n,) the probability that the chosen side of the box is the front.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()
    quads: np.ndarray | None = None
    lon_lat: np.ndarray | None = None
    image: SourceImage = field(default_factory=SourceImage)
    headings: np.ndarray | None = None
    heading_scores: np.ndarray | None = None

    @classmethod
    def from_model(
        cls,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
        with_front: Collection[str] = (),
    ) -> "Detections":
        """Build detections from a model's output arrays.

        Args:
            boxes: (n, 5) boxes. If `with_front` is not empty, (n, 7): each box is followed by a
                heading and its score.
            scores: (n,) confidence scores.
            labels: (n,) indices into `classes`.
            classes: the class names.
            with_front: the names of the classes that have a heading.
        """
        detections = cls(boxes[:, :5], scores, labels, tuple(classes))
        if not with_front:
            return detections
        has_front = np.isin(detections.names, list(with_front))
        headings, heading_scores = np.where(has_front, boxes.T[5:], np.nan)
        headings = snap_headings(headings.astype(float), boxes)
        return replace(detections, headings=headings, heading_scores=heading_scores)

    @classmethod
    def empty(cls, classes: Sequence[str] = ()) -> "Detections":
        return cls(np.zeros((0, 5)), np.zeros(0, np.float32), np.zeros(0, np.int64), tuple(classes))

    @classmethod
    def join(cls, parts: Iterable["Detections"], classes: Sequence[str] = ()) -> "Detections":
        """Concatenate the rows of `parts`.

        Args:
            parts: detections. Those that are not empty must have the same classes and columns.
            classes: the class names of the result if there are no `parts`.
        """
        parts = list(parts) or [cls.empty(classes)]
        parts = [part for part in parts if len(part)] or [max(parts, key=lambda p: len(p.columns))]
        if len({(part.classes, *part.columns) for part in parts}) > 1:
            raise ValueError("detections with different classes or columns cannot be joined")
        tables = [part.columns for part in parts]
        columns = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
        return parts[0]._replace_columns(columns)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int | np.ndarray | slice) -> "Detections":
        if isinstance(index, int | np.integer):
            index = np.array([index])  # keep the row dimension
        return self._replace_columns({name: column[index] for name, column in self.columns.items()})

    # The array fields, by name.
    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def names(self) -> np.ndarray:
        """(n,) class names."""
        return np.array(self.classes, dtype=str)[self.labels]

    @property
    def corners(self) -> np.ndarray:
        """(n, 4, 2) corners. If an object has a heading, its first two corners are the front."""
        corners = boxes_to_polygons(self.boxes) if self.quads is None else self.quads
        headings = self.headings
        return corners if headings is None else reorder_corners_by_heading(corners, headings)

    @property
    def polygons(self) -> np.ndarray:
        """(n, 8) corners: x1, y1, ... x4, y4."""
        return self.corners.reshape(-1, 8)

    def within(self, area: shapely.Geometry | None) -> "Detections":
        """Return the detections whose center lies in `area`, in pixels. None keeps all of them."""
        return self if area is None else self[shapely.contains_xy(area, *self.boxes.T[:2])]

    # Return a copy that is shifted by `x` and `y` pixels.
    def translate_boxes(self, x: float, y: float) -> "Detections":
        quads = None if self.quads is None else np.add(self.quads, (x, y))
        return replace(self, boxes=np.add(self.boxes, (x, y, 0, 0, 0), dtype=float), quads=quads)

    # Return a copy with all coordinates and sizes multiplied by `factor`.
    def scale_boxes(self, factor: float) -> "Detections":
        quads = None if self.quads is None else self.quads * factor
        return replace(self, boxes=np.multiply(self.boxes, [*[factor] * 4, 1.0]), quads=quads)

    def _replace_columns(self, columns: Mapping[str, Any]) -> "Detections":
        return replace(self, **columns)


@dataclass(frozen=True, eq=False)
class Tile:
    """An image file that shows one window of a scene, which may be the full scene."""

    image: Path
    window: Window
    objects: GroundTruth  # in the file's pixel coordinates
    zoom: float = 1.0  # the scale factor to apply on loading


@dataclass(frozen=True, eq=False)
class Scene:
    """A full image with its labels: the unit of dataset splits and of evaluation.

    Attributes:
        name: the name that identifies it in its split.
        objects: the ground truth, or None if it is unlabeled.
        label_file: the file that `objects` was read from.
        image: the image file.
        tiles: replaces `image` for a scene that another tool has tiled.
        locations: the position of each object in `label_file`.
        dropped: the number of labels that are not in `objects`, by reason.
        area: the area of interest in pixels, or None for the full image.
    """

    name: str
    objects: GroundTruth | None
    label_file: Path | None
    image: Path | None = None
    tiles: Sequence[Tile] = ()
    locations: Sequence[FileLocation] = ()
    dropped: Mapping[str, int] = field(default_factory=dict)
    area: shapely.Geometry | None = None

    @property
    def files(self) -> list[Path]:
        """The image file, or the files of all tiles."""
        return [self.image] if self.image else [tile.image for tile in self.tiles]

    @property
    def class_names(self) -> set[str]:
        """The class names that occur in `objects`."""
        return set(self.objects.names.tolist()) if self.objects else set()
