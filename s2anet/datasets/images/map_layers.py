"""Reading of GIS vector layers from GeoJSON, GeoPackage and Shapefile."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from s2anet.datasets.documents import read_json
from s2anet.datasets.images.georeference import WGS84, Georeference, reproject_points
from s2anet.errors import UserError
from s2anet.structures.issues import InvalidFileError
from s2anet.utils.console import format_name_list

# GDAL chooses its driver by a file's content, and some of its drivers open other files and hosts.
SIGNATURES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
LAYER_SUFFIXES = (".geojson", *SIGNATURES)
CRS_NAME = re.compile(r"[\w:./-]{1,100}")
EDGE_POINTS = 16  # an image's straight edge may be a curve on the map


@dataclass(eq=False)
class Layer:
    """The features of one vector layer, with one value per feature in each attribute list."""

    file: Path
    name: str
    shapes: np.ndarray  # shapely geometries, or None for a feature without geometry
    attributes: dict[str, list[Any]]
    crs: str | None  # None if the file declares none
    _trees: dict[str, shapely.STRtree] = field(default_factory=dict)

    def find_features(
        self, georeference: Georeference, size: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the features that intersect an image with `georeference` and (width, height) `size`.

        Returns:
            The indices of the features, and their shapes in the image's pixel coordinates.
        """
        if (crs := str(georeference.crs)) not in self._trees:
            self._trees[crs] = shapely.STRtree(self._reproject_shapes(crs))
        frame = shapely.segmentize(shapely.box(0, 0, *size), max(size) / EDGE_POINTS)
        tree = self._trees[crs]
        indices = np.sort(tree.query(shapely.transform(frame, georeference.to_map), "intersects"))
        return indices, shapely.transform(tree.geometries[indices], georeference.to_pixels)

    def _reproject_shapes(self, crs: str) -> np.ndarray:
        """Return `shapes` in `crs`, with None for those that lie outside its domain."""
        source = self.crs or crs
        try:
            shapes = shapely.transform(self.shapes, lambda xy: reproject_points(xy, source, crs))
        except UserError as error:
            raise InvalidFileError(self.file, str(error)) from None
        shapes[~np.isfinite(shapely.bounds(shapes)).all(axis=1)] = None
        return shapes


def read_layers(source: str | Path, encoding: str | None = None) -> list[Layer]:
    """Read all layers of the file `source`, or one layer if `source` is FILE.gpkg:LAYER."""
    path, name = split_source(source)
    if path.suffix.lower() in (".geojson", ".json"):
        return [_parse_geojson(read_json(path, encoding), path)]
    if path.suffix.lower() not in SIGNATURES:
        raise UserError(f"{path} is not a map layer: expected a {', '.join(LAYER_SUFFIXES)} file")
    layers = list(_read_with_gdal(path, encoding))
    if name and name not in (names := [layer.name for layer in layers]):
        raise InvalidFileError(path, f"there is no layer {name!r}, only {format_name_list(names)}")
    return [layer for layer in layers if name in (None, layer.name)]


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """Split `source` into a path and the layer name of FILE.gpkg:LAYER, or None without one."""
    match = re.fullmatch(r"(.+\.gpkg):(.+)", str(source), re.IGNORECASE)
    return Path(match[1] if match else source).expanduser(), match[2] if match else None


def import_pyogrio() -> Any:
    """Import the optional package pyogrio, or raise a `UserError` with the install command."""
    if not find_spec("pyogrio"):
        raise UserError("GeoPackages and Shapefiles need pyogrio: pip install 's2anet[geo]'")
    return import_module("pyogrio")


def _parse_geojson(content: Any, path: Path) -> Layer:
    root_type = content.get("type") if isinstance(content, dict) else None
    features = content.get("features") if root_type == "FeatureCollection" else [content]
    if root_type is None or not isinstance(features, list):
        raise InvalidFileError(path, "the file is not GeoJSON")
    shapes, rows = np.full(len(features), None), []
    for index, feature in enumerate(features):
        try:
            geometry = feature.get("geometry") if feature["type"] == "Feature" else feature
            shapes[index] = geometry and shapely.from_geojson(json.dumps(geometry))
            rows.append(dict(feature.get("properties") or {}))
        except (AttributeError, KeyError, TypeError, ValueError, shapely.GEOSException) as error:
            raise InvalidFileError(path, f"feature {index + 1} is not GeoJSON: {error}") from None
    keys = dict.fromkeys(key for row in rows for key in row)
    attributes = {key: [row.get(key) for row in rows] for key in keys}
    return Layer(path, path.stem, shapes, attributes, _get_declared_crs(content, shapes, path))


def _get_declared_crs(content: dict[str, Any], shapes: np.ndarray, path: Path) -> str:
    if declared := content.get("crs"):
        properties = declared.get("properties") if isinstance(declared, dict) else None
        name = properties.get("name") if isinstance(properties, dict) else None
        if not (isinstance(name, str) and CRS_NAME.fullmatch(name)):
            raise InvalidFileError(path, 'crs must be named, as in "urn:ogc:def:crs:EPSG::32633"')
        return name
    if (np.abs(shapely.get_coordinates(shapes)) > (360, 90)).any():
        detail = "the file names no crs, and its coordinates are not longitudes and latitudes"
        raise InvalidFileError(path, detail)
    return WGS84


def _read_with_gdal(path: Path, encoding: str | None) -> Iterator[Layer]:
    pyogrio, expected = import_pyogrio(), SIGNATURES[path.suffix.lower()]
    options = {"encoding": encoding} if encoding and path.suffix.lower() == ".shp" else {}
    try:
        with path.open("rb") as file:
            if file.read(len(expected)) != expected:
                raise InvalidFileError(path, f"the content is not a {path.suffix} file")
        for name, geometry_type in pyogrio.list_layers(path.absolute()):
            if geometry_type:  # skip tables without geometry, such as QGIS's styles
                meta, _, shapes, columns = pyogrio.raw.read(
                    path.absolute(), layer=name, force_2d=True, **options
                )
                attributes = dict(zip(meta["fields"], (x.tolist() for x in columns), strict=True))
                yield Layer(path, name, shapely.from_wkb(shapes), attributes, meta["crs"])
    except (OSError, RuntimeError, UnicodeError, shapely.GEOSException) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidFileError(path, f"cannot read the file: {cause}") from None
