"""Writers of detections and their measurements as JSON and CSV."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from s2anet.datasets.images.georeference import compute_offsets_in_meters
from s2anet.structures.headings import polygons_to_headings
from s2anet.structures.records import Detections

CHUNK_SIZE = 4096  # detections converted to rows at a time
PIXEL_DIGITS, DEGREE_DIGITS = 3, 9  # a billionth of a degree is 0.1 mm
BOX_FIELDS = ("cx", "cy", "w", "h", "theta")
CORNER_FIELDS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
GEOGRAPHIC_FIELDS = ("lon", "lat", "length_m", "width_m", "bearing_deg")
HEADING_FIELDS = ("heading", "heading_score")
COMPASS_FIELD = "heading_deg"
FORMULA_PREFIXES = ("=", "+", "-", "@")


def iter_rows(detections: Detections) -> Iterator[dict[str, Any]]:
    """Yield a dict per row of `detections`: class, score, box, polygon and any optional fields."""
    for start in range(0, len(detections), CHUNK_SIZE):
        chunk = detections[start : start + CHUNK_SIZE]
        columns = {
            "class": chunk.names,
            "score": chunk.scores.astype(str).astype(float),  # a float32's shortest digits
            "box": np.c_[chunk.boxes[:, :4].round(PIXEL_DIGITS), chunk.boxes[:, 4].round(6)],
            "polygon": chunk.polygons.round(PIXEL_DIGITS),
            **({} if chunk.lon_lat is None else _compute_geographic_columns(chunk.lon_lat)),
            **_compute_heading_columns(chunk),
        }
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            yield dict(zip(columns, values, strict=True))


def get_optional_fields(predictions: Sequence[Detections]) -> tuple[str, ...]:
    """Return the names of the geographic and heading fields that any of `predictions` has."""
    is_georeferenced = any(detections.lon_lat is not None for detections in predictions)
    has_headings = any(detections.headings is not None for detections in predictions)
    fields = GEOGRAPHIC_FIELDS * is_georeferenced + HEADING_FIELDS * has_headings
    return (*fields, COMPASS_FIELD) if is_georeferenced and has_headings else fields


def _compute_heading_columns(detections: Detections) -> dict[str, np.ndarray]:
    """Return the heading columns, which hold None for classes without a heading.

    `COMPASS_FIELD` is in degrees clockwise from true north.
    """
    if detections.headings is None or detections.heading_scores is None:
        return {}
    scores = detections.heading_scores.astype(float).round(4)
    columns = dict(zip(HEADING_FIELDS, (detections.headings.round(6), scores), strict=True))
    if detections.lon_lat is not None:
        centers = unwrap_longitudes(detections.lon_lat).mean(axis=1)
        offsets = compute_offsets_in_meters(centers[:, None], detections.lon_lat)
        bearings = (90 - np.degrees(polygons_to_headings(offsets))) % 360
        columns[COMPASS_FIELD] = bearings.round(3) % 360
    has_front = ~np.isnan(detections.headings)
    return {name: np.where(has_front, column, np.array(None)) for name, column in columns.items()}


def _compute_geographic_columns(corners: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `GEOGRAPHIC_FIELDS` of (n, 4, 2) `corners`, as longitude and latitude in degrees.

    The sides are measured on the ground, where the longer one may differ from that in pixels.
    The bearing is that of the longer side, clockwise from true north, in [0, 180).
    """
    centers = unwrap_longitudes(corners).mean(axis=1)
    offsets = compute_offsets_in_meters(centers[:, None], corners)
    edges = np.roll(offsets, -1, axis=1) - offsets
    axes = (edges[:, :2] - edges[:, 2:]) / 2  # opposite edges have opposite directions
    sides = np.linalg.norm(axes, axis=2)
    east, north = axes[np.arange(len(axes)), sides.argmax(axis=1)].T
    lon, lat = centers.T
    return {
        "lon": _wrap_longitude(lon).round(DEGREE_DIGITS),
        "lat": lat.round(DEGREE_DIGITS),
        "length_m": sides.max(axis=1).round(3),
        "width_m": sides.min(axis=1).round(3),
        "bearing_deg": (np.degrees(np.arctan2(east, north)) % 180).round(3) % 180,
    }


def _wrap_longitude(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180


def unwrap_longitudes(corners: np.ndarray) -> np.ndarray:
    """Wrap the first of (..., 4, 2) `corners` to [-180, 180), and the rest to within 180° of it."""
    first = _wrap_longitude(corners[..., :1, 0])
    return np.stack([first + _wrap_longitude(corners[..., 0] - first), corners[..., 1]], axis=-1)


def write_json(path: Path, predictions: Sequence[Detections]) -> None:
    """Write `predictions`, one per image, to `path` as JSON."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f'{{"classes": {_to_json(list(predictions[0].classes))}, "images": [')
        for index, prediction in enumerate(predictions):
            width, height = prediction.image.width, prediction.image.height
            file.write(f'{"," if index else ""}\n{{"image": {_to_json(prediction.image.name)}, ')
            file.write(f'"width": {width}, "height": {height}, "detections": ')
            write_json_list(file, iter_rows(prediction))
            file.write("}")
        file.write("]}\n")


def write_json_list(file: TextIO, items: Iterable[object]) -> None:
    """Stream `items` to `file` as a JSON array, one item per line."""
    file.write("[")
    file.writelines(f"{',' if index else ''}\n{_to_json(x)}" for index, x in enumerate(items))
    file.write("]")


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def write_csv(path: Path, predictions: Sequence[Detections]) -> None:
    """Write `predictions` to `path` as CSV, one row per detection."""
    extra_fields = get_optional_fields(predictions)
    # Excel reads UTF-8 only after a byte order mark, which breaks other readers.
    names = (name for p in predictions for name in (p.image.name, *p.classes))
    encoding = "utf-8" if all(name.isascii() for name in names) else "utf-8-sig"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["image", "class", "score", *BOX_FIELDS, *CORNER_FIELDS, *extra_fields])
        for prediction in predictions:
            image = _escape_cell(prediction.image.name)
            for row in iter_rows(prediction):
                values = row["score"], *row["box"], *row["polygon"], *map(row.get, extra_fields)
                writer.writerow([image, _escape_cell(row["class"]), *values])


def _escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would parse it as a formula or a number."""
    start = text.lstrip()
    is_number_or_date = not set(start.lower()) - set("0123456789e.,:/%+- ") and not start.isalpha()
    return f"'{text}" if start.startswith(FORMULA_PREFIXES) or is_number_or_date else text
