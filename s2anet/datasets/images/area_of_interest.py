"""The area of interest, to which training, evaluation and prediction can be limited."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely

from s2anet.datasets.images.map_layers import Layer, read_layers, split_source
from s2anet.datasets.images.rasters import Raster
from s2anet.errors import UserError
from s2anet.structures.windows import Window

POLYGON_TYPES = shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON
SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class AreaOfInterest:
    """The polygons of a GIS `layer`, in map coordinates."""

    layer: Layer

    @classmethod
    def from_file(cls, source: str | Path) -> "AreaOfInterest":
        """Read `source`: a GIS file with one layer, or FILE.gpkg:LAYER."""
        if not (path := split_source(source)[0]).is_file():
            raise UserError(f"--aoi: {path} does not exist")
        layers = read_layers(source)
        if len(layers) > 1:
            raise UserError(f"--aoi: {path} has several layers; name one: {path}:{layers[0].name}")
        if not (layers and np.isin(shapely.get_type_id(layers[0].shapes), POLYGON_TYPES).any()):
            raise UserError(f"--aoi: {source} contains no polygon")
        return cls(layers[0])

    def is_same_as(self, layer: Layer) -> bool:
        """Return whether `layer` is the one that this area was read from."""
        return layer.name == self.layer.name and layer.file.samefile(self.layer.file)

    def to_pixel_area(self, raster: Raster) -> shapely.Geometry:
        """Return the area clipped to `raster`, in its pixels. It is empty if they are disjoint."""
        if (georeference := raster.read_georeference()) is None:
            raise UserError(f"--aoi needs images with a georeference, and {raster.name} has none")
        shapes = self.layer.find_features(georeference, (raster.width, raster.height))[1]
        shapes = shapes[np.isin(shapely.get_type_id(shapes), POLYGON_TYPES)]
        union = shapely.union_all(shapely.make_valid(shapes, method="structure"))
        return union.intersection(shapely.box(0, 0, raster.width, raster.height))


def overlaps_area(window: Window, area: shapely.Geometry | None) -> bool:
    """Return whether `window` overlaps `area`, in scene pixels. None stands for the full scene."""
    return area is None or shapely.clip_by_rect(area, *window.scene_corners.ravel()).area > 0


def mask_outside_area(image: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    """Return a copy of the (H, W, C) `image` that is 0 outside `area`, which is in pixels."""
    mask = np.zeros(image.shape[:2], np.uint8)
    parts = shapely.get_parts(area)
    for polygon in parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]:
        # OpenCV's integer coordinates are pixel centers, not pixel corners.
        rings = [shapely.get_coordinates(ring) - 0.5 for ring in shapely.get_rings(polygon)]
        fixed_point = [(ring * 2**SUBPIXEL_BITS).round().astype(np.int32) for ring in rings]
        cv2.fillPoly(mask, fixed_point, (1,), shift=SUBPIXEL_BITS)
    return image * mask[..., None]
