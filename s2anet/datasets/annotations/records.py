"""The annotations of one image, and the value parsers that all label formats share."""

import re
import reprlib
import struct
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from s2anet.datasets.documents import ERROR_CELL
from s2anet.structures.boxes import boxes_to_polygons, fit_min_area_rectangles
from s2anet.structures.headings import HALF_PI, reorder_corners_by_heading
from s2anet.structures.issues import DatasetIssue, FileLocation, InvalidFileError
from s2anet.structures.records import GroundTruth
from s2anet.utils import limits
from s2anet.utils.filesystem import is_valid_file_name

T = TypeVar("T")
MAX_ERRORS = 20  # reported for one image
MAX_COORDINATE = 1e7
MAX_NAME_BYTES = 200
MAX_RADIANS = 2 * np.pi + 0.01
TRUNCATED_FLAG = 2  # the DOTA devkit's and mmrotate's difficult flag for objects at a tile's edge
DIFFICULT_FLAGS = {"": 0, "0": 0, "1": 1, "2": 2, "false": 0, "true": 1, "none": 0}
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
# Packed corners and interned locations make a million objects much faster to pickle.
PACKED_CORNERS = struct.Struct("8d")
_intern_location = lru_cache(maxsize=4096)(FileLocation)


@dataclass
class Annotations:
    """The labels of one image, which a format's reader adds one object at a time.

    The `add_*` methods take a class `name`, coordinates and a `difficult` flag as the file stores
    them, and raise a ValueError for an invalid one. Call them inside `capture_errors`.

    Attributes:
        file: the label file.
        image: the image's name, with or without directories and a suffix. It is never opened.
        format: the format's name, or None if the content does not determine it.
        size: the image's width and height, if the file declares them.
        normalized: whether coordinates are fractions of the image's width and height.
        has_class_indices: whether classes are indices, which a separate class list may name.
        classes: the classes that the file declares, in its order.
        subset: the split to which the file assigns the image.
        alias: the name that the image may have outside the labeling tool.
        drop_counts: the number of labels that did not become an object, by reason.
        locations: the position of each object in `file`.
        issues: the errors and warnings.
    """

    file: Path
    image: str
    format: str | None = None
    size: tuple[float, float] | None = None
    normalized: bool = False
    has_class_indices: bool = False
    classes: Sequence[str] = ()
    subset: str | None = None
    alias: str | None = None
    drop_counts: Counter[str] = field(default_factory=Counter)
    locations: list[FileLocation] = field(default_factory=list)
    issues: list[DatasetIssue] = field(default_factory=list)
    _rows: list[tuple[bytes, str, int, bool]] = field(default_factory=list)
    _location: FileLocation = field(default=FileLocation(0))
    _error_count: int = 0

    @contextmanager
    def capture_errors(self, number: int, unit: str = "line") -> Iterator[None]:
        """Set the current location to `unit` `number`, and record a ValueError as a fatal issue."""
        self._location = location = _intern_location(number, unit)
        try:
            yield
        except ValueError as error:
            self._error_count += 1
            if self._error_count <= MAX_ERRORS:
                self.issues.append(
                    DatasetIssue("unreadable label", str(error), self.file, location, fatal=True)
                )
        if len(self._rows) + self._error_count > limits.OBJECTS:
            detail = f"more than {limits.OBJECTS:,} objects for one image; split the image"
            raise InvalidFileError(self.file, detail)

    def add_polygon(
        self, name: object, outline: Sequence[object], difficult: object = 0, has_front: bool = True
    ) -> None:
        """Add an object from the coordinates x1 y1 x2 y2 ... of its `outline`.

        Four corners are stored unchanged, and with `has_front` the first two are the object's
        front. Any other polygon is replaced by its smallest enclosing rectangle.
        """
        values = list(map(to_number, outline))
        if len(values) % 2:
            raise ValueError(f"expected x, y pairs for the outline, got {len(values)} coordinates")
        if len(values) == 10 and values[:2] == values[8:]:  # a closed ring
            values = values[:8]
        if len(values) < 6:
            self.drop_object(f"{reprlib.repr(name)} has fewer than three corners")
            return
        if len(values) != 8:
            points = shapely.multipoints([np.reshape(values, (-1, 2))])
            values, has_front = fit_min_area_rectangles(points).ravel().tolist(), False
        flag = _parse_difficult_flag(difficult)
        has_front = has_front and flag != TRUNCATED_FLAG
        self._rows.append((PACKED_CORNERS.pack(*values), parse_class_name(name), flag, has_front))
        self.locations.append(self._location)

    def add_box(
        self, name: object, box: Sequence[object], difficult: object = 0, heading: float = np.nan
    ) -> None:
        """Add a (cx, cy, w, h, theta) `box`. It has a front only if `heading` is not NaN."""
        *center_and_size, angle = map(to_number, box)
        if abs(angle) > MAX_RADIANS:
            raise ValueError(
                f"expected an angle of at most 2 pi radians, got {angle:g}; if the angles are "
                "degrees, multiply them all by pi/180"
            )
        corners = boxes_to_polygons(np.array([[*center_and_size, angle]]))
        if has_front := not np.isnan(heading):
            corners = reorder_corners_by_heading(corners, np.array([heading]))
        self.add_polygon(name, corners.ravel().tolist(), difficult, has_front)

    def add_bounds(self, name: object, bounds: Sequence[object], difficult: object = 0) -> None:
        """Add a horizontal box, without a front, from its `bounds` (left, top, right, bottom)."""
        left, top, right, bottom = bounds
        corners = [left, top, right, top, right, bottom, left, bottom]
        self.add_polygon(name, corners, difficult, has_front=False)

    def add_rotated_bounds(
        self, name: object, bounds: Sequence[object], degrees: object, difficult: object
    ) -> None:
        """Add `bounds` rotated clockwise by `degrees` about their center, as CVAT stores a box.

        The front is the edge that was at the top before the rotation.
        """
        left, top, right, bottom = map(to_number, bounds)
        angle = np.radians(to_number(degrees) % 360)
        box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle]
        self.add_box(name, box, difficult, heading=angle - HALF_PI)

    def add_warning(self, kind: str, detail: str) -> None:
        """Record a non-fatal `DatasetIssue` with `kind` and `detail` at the current location."""
        self.issues.append(DatasetIssue(kind, detail, self.file, self._location))

    def drop_object(self, detail: str, reason: str = "no area") -> None:
        """Count the current label as dropped for `reason`, and record `detail` as a warning."""
        self.drop_counts[reason] += 1
        self.add_warning(reason, detail)

    def merge_annotations(self, other: "Annotations") -> None:
        """Append the objects and issues of `other`, which labels the same image."""
        self._rows += other._rows
        self.locations += other.locations
        self.issues += other.issues
        self.drop_counts += other.drop_counts

    def to_ground_truth(self) -> GroundTruth:
        """Return the added objects as arrays."""
        if not self._rows:
            return GroundTruth()
        corners, *other_columns = zip(*self._rows, strict=True)
        polygons = np.frombuffer(bytearray().join(corners)).reshape(-1, 4, 2)
        return GroundTruth(polygons, *map(np.array, other_columns))


def to_number(value: Any) -> float:
    """Convert `value` to a float within MAX_COORDINATE, or raise a ValueError with the cause."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if abs(number) <= MAX_COORDINATE:
        return number
    _reject_error_cell(value)
    text = reprlib.repr(value)
    if isinstance(value, str) and DECIMAL_COMMA.fullmatch(value):
        raise ValueError(f"{text} is not a number: write decimal commas as points")
    raise ValueError(f"{text} is not a number between -1e7 and 1e7")


def _reject_error_cell(value: object) -> None:
    if isinstance(value, str) and ERROR_CELL.fullmatch(value.strip()):
        raise ValueError(f"{reprlib.repr(value)} is a spreadsheet error; restore the value")


def is_number(text: str) -> bool:
    """Return whether `text` parses as a float other than NaN."""
    try:
        return abs(float(text)) >= 0
    except ValueError:
        return False


def parse_image_size(width: object, height: object) -> tuple[float, float] | None:
    """Parse `width` and `height`. Return None for 0 or no value, which tools write if unknown."""
    try:
        size = to_number(width), to_number(height)
    except ValueError:
        return None
    return size if min(size) > 0 else None


def split_fields(line: str) -> list[str]:
    """Split `line` at whitespace, semicolons and commas.

    Decimal commas are not separators, so that `to_number` can report them.
    """
    fields = line.replace(";", " ").split()
    # In a short line that ends in a class name, "10,20" is a corner.
    numeric_fields = fields if len(fields) >= 9 else fields[-1:]
    if "," in line and not any(map(DECIMAL_COMMA.fullmatch, numeric_fields)):
        fields = " ".join(fields).replace(",", " ").split()
    return [text.strip('"') for text in fields] if '"' in line else fields


def split_points(texts: Iterable[str]) -> list[str]:
    """Flatten "x,y" `texts` to [x1, y1, x2, y2, ...]."""
    values = []
    for text in texts:
        if len(point := text.split(",")) != 2:
            raise ValueError(f"points must be x,y pairs, got {reprlib.repr(text)}")
        values += point
    return values


def flatten_points(points: list[Any]) -> list[float]:
    """Flatten the JSON `points` [[x1, y1], [x2, y2], ...] to [x1, y1, x2, y2, ...]."""
    if not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise ValueError(f"points must be [x, y] pairs, got {reprlib.repr(points)}")
    return [to_number(value) for point in points for value in point]


def get_child_texts(node: Element, *tags: str) -> list[str]:
    """Return the texts of the children `tags` of `node`. Raise a ValueError if one is missing."""
    texts = [node.findtext(tag, "").strip() for tag in tags]
    if "" in texts:
        raise ValueError(f"<{node.tag}> has no <{tags[texts.index('')]}>")
    return texts


def get_field(item: object, key: str, value_type: type[T]) -> T:
    """Return `key` of the JSON object `item`. Raise a ValueError unless it has `value_type`."""
    value = item.get(key) if isinstance(item, dict) else None
    if value is None or not isinstance(value, value_type):
        raise ValueError(f"{key!r} is missing or not of type {value_type.__name__}")
    return value


def parse_class_name(value: object) -> str:
    """Normalize the whitespace and Unicode form of the class name `value`, and validate it."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("the object has no class name")
    return _normalize_class_name(str(value))


@lru_cache(maxsize=4096)  # the same few names recur in every file
def _normalize_class_name(text: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    for word in name.split():
        _reject_error_cell(word)
    if not is_valid_file_name(name):
        raise ValueError(f"the class name {name[:80]!r} contains a slash or an invisible character")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"the class name is longer than {MAX_NAME_BYTES} bytes")
    return name


def _parse_difficult_flag(value: object) -> int:
    text = "?" if isinstance(value, list | dict) else str(value).strip().lower().removesuffix(".0")
    if text not in DIFFICULT_FLAGS:
        raise ValueError(f"the difficult flag is {reprlib.repr(value)}, expected 0, 1 or 2")
    return DIFFICULT_FLAGS[text]
