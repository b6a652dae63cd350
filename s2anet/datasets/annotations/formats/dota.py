"""DOTA's text: four corners in pixels, a class and a difficult flag on each line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats import yolo
from s2anet.datasets.annotations.records import Annotations, is_number, split_fields
from s2anet.datasets.annotations.writing import DECIMALS, Splits, copy_images, prepare_path
from s2anet.datasets.documents import Rows, read_rows
from s2anet.errors import UserError
from s2anet.structures.issues import raise_fatal_issues
from s2anet.structures.records import GroundTruth
from s2anet.utils.console import format_count

SUFFIXES = (".txt",)
IS_FALLBACK = True
LINE_FORMAT = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"


def matches_format(rows: Rows) -> bool:
    """Accept all `rows` that are not YOLO's, so that malformed lines are reported."""
    return not yolo.matches_format(rows)


def parse_annotations(rows: Rows, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `rows`, for the image that has the name of the file `path`."""
    labels = Annotations(path, path.stem, "dota" if rows else None)
    for number, line in rows:
        with labels.capture_errors(number):
            try:
                labels.add_polygon(*_parse_line(line))
            except ValueError as error:
                raise ValueError(f"{error}. Expected '{LINE_FORMAT}', got {line[:120]!r}") from None
    yield labels


def read_labels(path: Path, encoding: str | None = None) -> GroundTruth:
    """Read the DOTA label file `path`. Raise a `UserError` for the first malformed line."""
    (labels,) = parse_annotations(read_rows(path, encoding), path)
    raise_fatal_issues(labels.issues)
    return labels.to_ground_truth()


def _parse_line(line: str) -> tuple[str, list[str], str]:
    """Split `line` into the class name, the eight coordinates and the difficult flag."""
    fields = split_fields(line)
    corners, words = fields[:8], fields[8:]
    if len(words) == 1 and is_number(words[0]):
        raise ValueError("the line has nine numbers and no class name")
    has_flag = len(words) > 1 and (is_number(words[-1]) or words[-1].lower() in ("true", "false"))
    flag = words.pop() if has_flag else ""
    # A name may be "3", "storage tank" or, before a flag, "Boeing 737". Other numbers are columns.
    number_count = sum(map(is_number, words))
    if not words or (len(words) > 1 and (is_number(words[0]) or number_count > has_flag)):
        raise ValueError(f"the line has {format_count(len(fields), 'field')}, not 9 or 10")
    return " ".join(words), corners, flag


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write images/ and labelTxt/ for each of `splits`. All `classes` must be representable."""
    if invalid := [name for name in classes if not _is_representable(name)]:
        raise UserError(f"DOTA labels cannot store the class {invalid[0]!r}; use yolo or coco")
    for split, images in splits.items():
        for image, objects in copy_images(images, output_directory / split / "images"):
            path = prepare_path(output_directory / split / "labelTxt", f"{image.name}.txt")
            write_labels(path, objects, DECIMALS)


def _is_representable(name: str) -> bool:
    try:
        return _parse_line(f"0 0 0 0 0 0 0 0 {name} 0")[0] == name
    except ValueError:
        return False


def write_labels(path: Path, objects: GroundTruth, decimals: int = 3) -> None:
    """Write `objects` to the DOTA label file `path`, with `decimals` digits after the point."""
    rows = zip(objects.polygons, objects.names, objects.difficulty, strict=True)
    lines = (f"{format_corners(polygon, decimals)} {name} {flag}\n" for polygon, name, flag in rows)
    path.write_text("".join(lines), encoding="utf-8")


def format_corners(polygon: np.ndarray, decimals: int = 3) -> str:
    """Format the (4, 2) `polygon` as "x1 y1 ... x4 y4", with `decimals` digits after the point."""
    return " ".join(f"{value:.{decimals}f}" for value in polygon.ravel().tolist())
