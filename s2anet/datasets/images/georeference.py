"""Conversions between pixel, map and WGS 84 coordinates, and geodesic offsets.

rasterio and pyproj are optional, and are imported on first use.
"""

from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from textwrap import shorten
from typing import Any

import numpy as np

from s2anet.errors import UserError

WGS84 = "EPSG:4326"  # always as longitude, then latitude
HALF_EQUATOR_METERS = np.pi * 6_378_137


def _import_pyproj() -> Any:
    if not find_spec("pyproj"):
        raise UserError("map coordinates need pyproj: pip install 's2anet[geo]'")
    return import_module("pyproj")


def to_wgs84(points: np.ndarray, crs: Any) -> np.ndarray:
    """Convert (..., 2) `points` from `crs` to longitude and latitude in degrees."""
    return reproject_points(points, crs, WGS84)


def reproject_points(points: np.ndarray, crs: Any, target: Any) -> np.ndarray:
    """Convert (..., 2) `points` from `crs` to `target`. Points outside its domain become inf."""
    pyproj = _import_pyproj()
    was_online = pyproj.network.is_network_enabled()
    pyproj.network.set_network_enabled(False)  # results must not depend on downloaded grids
    try:
        xs, ys = _get_transformer(str(crs), str(target)).transform(*points.reshape(-1, 2).T)
        return np.column_stack([xs, ys]).reshape(points.shape)
    except pyproj.exceptions.ProjError as error:
        reason = shorten(str(error), 100)  # PROJ's message can contain a very long CRS
        raise UserError(f"the coordinates cannot be converted: {reason}") from None
    finally:
        pyproj.network.set_network_enabled(was_online)


@lru_cache(maxsize=64)
def _get_transformer(crs: str, target: str) -> Any:
    return _import_pyproj().Transformer.from_crs(crs, target, always_xy=True)


def compute_offsets_in_meters(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the (..., 2) meters east and north along the geodesic from `start` to `end`.

    Both are (..., 2) longitudes and latitudes in WGS 84 degrees.
    """
    ellipsoid = _import_pyproj().Geod(ellps="WGS84")
    start, end = np.broadcast_arrays(start, end)
    azimuth, _, distance = ellipsoid.inv(start[..., 0], start[..., 1], end[..., 0], end[..., 1])
    azimuth = np.radians(azimuth)
    return np.stack([distance * np.sin(azimuth), distance * np.cos(azimuth)], axis=-1)


@dataclass(frozen=True)
class Georeference:
    """The position of an image on the Earth.

    Attributes:
        transform: the mapping from pixels to `crs`, as an affine geotransform or a list of ground
            control points.
        crs: the coordinate reference system.
    """

    transform: Any
    crs: Any

    @classmethod
    def from_dataset(cls, dataset: Any) -> "Georeference | None":
        """Return the georeference of the open rasterio `dataset`, or None if it has none."""
        points, points_crs = dataset.gcps
        if dataset.crs and not dataset.transform.is_identity:
            result = cls(dataset.transform, dataset.crs)
        elif points_crs and len(points) >= 3:
            result = cls(points, points_crs)
        else:
            return None
        return result if result.crs.is_geographic or result.crs.is_projected else None

    def to_map(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) `points` from pixels to coordinates in `crs`."""
        if isinstance(self.transform, list):
            return _interpolate_gcps(self.transform, points)
        matrix = np.reshape(self.transform[:6], (2, 3))
        return points @ matrix[:, :2].T + matrix[:, 2]

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) `points` from coordinates in `crs` to pixels."""
        if isinstance(self.transform, list):
            swapped = [type(p)(p.y, p.x, p.col, p.row) for p in self.transform]
            return _interpolate_gcps(swapped, points) if len(points) else points
        matrix = np.reshape(self.transform[:6], (2, 3))
        return (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T

    def to_lon_lat(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `points` from pixels to longitude and latitude in WGS 84 degrees."""
        if isinstance(self.transform, list):
            gcps, crs = _unwrap_antimeridian(self.transform, self.crs)
            degrees = to_wgs84(_interpolate_gcps(gcps, points), crs)
        else:
            degrees = to_wgs84(self.to_map(points), self.crs)
        if not (np.isfinite(degrees).all() and (abs(degrees[..., 1]) <= 90).all()):
            raise UserError("the coordinates lie outside the area of their CRS")
        return degrees


def _interpolate_gcps(gcps: list[Any], points: np.ndarray) -> np.ndarray:
    from rasterio import Env
    from rasterio._err import CPLE_BaseError
    from rasterio.transform import GCPTransformer

    columns, rows = points.reshape(-1, 2).T
    try:
        with Env(), GCPTransformer(gcps, tps=True) as spline:  # exact at the GCPs
            return np.column_stack(spline.xy(rows, columns, offset="ul")).reshape(points.shape)
    except CPLE_BaseError as error:
        raise UserError(f"the coordinates do not fit the ground control points: {error}") from None


def _unwrap_antimeridian(points: list[Any], crs: Any) -> tuple[list[Any], Any]:
    """Make control `points` continuous across the antimeridian: 179 and -179 become 179 and 181."""
    coordinates = np.array([(point.x, point.y) for point in points])
    half_world = (HALF_EQUATOR_METERS if crs.is_projected else np.pi) / crs.units_factor[1]
    if np.ptp(coordinates[:, 0]) <= half_world:
        return points, crs
    lon, lat = to_wgs84(coordinates, crs).T
    lon = np.unwrap(lon, period=360)
    if not 0 < np.ptp(lon) < 180:  # the image really spans half of the globe or more
        return points, crs
    return [type(p)(p.row, p.col, x, y) for p, x, y in zip(points, lon, lat, strict=True)], WGS84
