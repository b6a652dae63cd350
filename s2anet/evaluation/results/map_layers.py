"""Writers of detections as map layers: GeoJSON (RFC 7946) and GeoPackage."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from s2anet.datasets.images.georeference import WGS84
from s2anet.datasets.images.map_layers import import_pyogrio
from s2anet.evaluation.results import tables
from s2anet.structures.records import Detections

TEXT_FIELDS = ("class", "image")


def write_geojson(path: Path, predictions: Sequence[Detections]) -> None:
    """Write `predictions` to `path` in WGS 84, or in pixels for images without a georeference."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write('{"type": "FeatureCollection", "features": ')
        tables.write_json_list(file, (f for p in predictions for f in _iter_features(p)))
        file.write("}\n")


def _iter_features(prediction: Detections) -> Iterator[dict[str, Any]]:
    corners, extra_fields = prediction.corners, tables.get_optional_fields([prediction])
    for index, row in enumerate(tables.iter_rows(prediction)):
        has_front = row.get("heading") is not None
        if prediction.lon_lat is None:
            rings = [_build_ring(corners[index], tables.PIXEL_DIGITS, has_front)]
            sizes = {"length_px": max(row["box"][2:4]), "width_px": min(row["box"][2:4])}
        else:
            parts = _split_at_antimeridian(tables.unwrap_longitudes(prediction.lon_lat[index]))
            rings = [_build_ring(part, tables.DEGREE_DIGITS, has_front) for part in parts]
            sizes = {}
        geometry: dict[str, Any] = {"type": "Polygon", "coordinates": rings}
        if len(rings) > 1:
            geometry = {"type": "MultiPolygon", "coordinates": [[ring] for ring in rings]}
        properties = {
            "class": row["class"],
            "score": row["score"],
            **sizes,
            **{name: row[name] for name in extra_fields},
            "image": prediction.image.name,
        }
        yield {"type": "Feature", "properties": properties, "geometry": geometry}


def _build_ring(corners: np.ndarray, digits: int, has_front: bool) -> list[list[float]]:
    """Return a closed, counterclockwise ring. With `has_front`, the first edge stays first."""
    x, y = (corners - corners[0]).T
    if x[:-1] @ y[1:] < y[:-1] @ x[1:]:  # clockwise
        corners = np.roll(corners[::-1], 2 if has_front else 1, axis=0)
    points = corners.round(digits).tolist()
    return [*points, points[0]]


def _split_at_antimeridian(corners: np.ndarray) -> list[np.ndarray]:
    if abs(corners[:, 0]).max() <= 180:
        return [corners]
    shapes = [shapely.polygons(corners + np.array([offset, 0])) for offset in (-360, 0, 360)]
    parts = shapely.clip_by_rect(shapes, -180, -90, 180, 90)
    return [shapely.get_coordinates(part)[:-1] for part in parts if part.area > 0]


def write_geopackage(path: Path, predictions: Sequence[Detections]) -> None:
    """Write `predictions` to `path`, with the same features and attributes as GeoJSON.

    Images without a georeference go to a separate layer, in pixel coordinates.
    """
    for layer, crs in ("detections", WGS84), ("detections_in_pixels", None):
        if selected := [p for p in predictions if (p.lon_lat is None) == (crs is None)]:
            _write_layer(path, layer, crs, selected)


def _write_layer(path: Path, layer: str, crs: str | None, predictions: list[Detections]) -> None:
    features = [feature for prediction in predictions for feature in _iter_features(prediction)]
    rows = [feature["properties"] for feature in features]
    names = list(rows[0]) if rows else ["class", "score", "image"]
    columns = [np.array([r[n] for r in rows], object if n in TEXT_FIELDS else float) for n in names]
    shapes = shapely.to_wkb(np.array([shape(feature["geometry"]) for feature in features], object))
    is_multipart = any(feature["geometry"]["type"] != "Polygon" for feature in features)
    geometry_type = "MultiPolygon" if is_multipart else "Polygon"
    options = {"geometry_type": geometry_type, "promote_to_multi": is_multipart, "driver": "GPKG"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        import_pyogrio().raw.write(path, shapes, columns, names, layer=layer, crs=crs, **options)
