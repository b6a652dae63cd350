"""UCAS-AOD's text: four corners, an angle and a horizontal box. The directory names the class."""

from collections.abc import Iterator
from pathlib import Path

from s2anet.datasets.annotations.formats.yolo import MAX_NORMALIZED_COORDINATE
from s2anet.datasets.annotations.records import Annotations, is_number, split_fields, to_number
from s2anet.datasets.directory_names import LABEL_DIRECTORY_PATTERN, SPLIT_PATTERN
from s2anet.datasets.documents import Rows

SUFFIXES = (".txt",)
COLUMN_COUNT = 13


def matches_format(rows: Rows) -> bool:
    """Return whether the first of `rows` has 13 numbers in pixels, unlike a YOLO hexagon's 13."""
    fields = split_fields(rows[0][1]) if rows else []
    if len(fields) - COLUMN_COUNT not in (0, 1) or not all(map(is_number, fields[-COLUMN_COUNT:])):
        return False
    values = [float(text) for text in fields[-COLUMN_COUNT:]]
    has_valid_prefix = len(fields) == COLUMN_COUNT or not is_number(fields[0])
    is_in_pixels = max(values[1:]) > MAX_NORMALIZED_COORDINATE
    return has_valid_prefix and is_in_pixels and _is_center_in_box(values)


def parse_annotations(rows: Rows, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `rows`, for the image that has the name of the file `path`."""
    labels, directory = Annotations(path, path.stem, "ucas-aod"), path.absolute().parent.name
    is_generic = LABEL_DIRECTORY_PATTERN.fullmatch(directory) or SPLIT_PATTERN.fullmatch(directory)
    for number, line in rows:
        with labels.capture_errors(number):
            fields = split_fields(line)
            # The repackaged dataset has one directory, and starts each line with the class.
            has_name = len(fields) > COLUMN_COUNT and not is_number(fields[0])
            name = fields.pop(0) if has_name else None
            if len(fields) != COLUMN_COUNT:
                raise ValueError(f"expected {COLUMN_COUNT} numbers for UCAS-AOD, got {len(fields)}")
            if not name and is_generic:
                raise ValueError(f"a UCAS-AOD directory must name the class, got {directory!r}")
            values = [to_number(text) for text in fields]
            labels.add_polygon(name or directory, values[:8], has_front=False)
    yield labels


def _is_center_in_box(values: list[float]) -> bool:
    """Return whether the last four `values` are a box that contains the mean of the corners."""
    x, y, width, height = values[9:]
    center_x, center_y = sum(values[0:8:2]) / 4, sum(values[1:8:2]) / 4
    return x <= center_x <= x + width and y <= center_y <= y + height
