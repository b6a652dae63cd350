"""Conversion of a GIS layer's features to the annotations of the images that they overlap."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import shapely

from s2anet.datasets.annotations.records import TRUNCATED_FLAG, Annotations
from s2anet.datasets.images.georeference import Georeference
from s2anet.datasets.images.map_layers import Layer
from s2anet.errors import format_suggestion
from s2anet.structures.issues import InvalidFileError
from s2anet.utils.console import format_name_list

DEFAULT_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category")
METADATA_FIELD = re.compile(r"(ogc_)?f?id|objectid|shape_(leng|length|area)|difficult", re.I)
AREA_LAYER_NAME = re.compile(r"(?<![a-z])(aoi|roi|area|boundary|extent|footprint)", re.I)
MIN_VISIBLE_FRACTION = 0.7  # an object with less of its area in the image is flagged as truncated
FORMAT_NAMES = {".gpkg": "geopackage", ".shp": "shapefile"}


class GeoreferencedImage(NamedTuple):
    """An image's georeference, and its (width, height) in pixels."""

    georeference: Georeference
    size: tuple[int, int]


def extract_annotations(
    layer: Layer, images: Mapping[str, GeoreferencedImage], class_field: str | None
) -> Iterator[tuple[Annotations, np.ndarray]]:
    """Yield the annotations of each of `images`, and the indices of their features in `layer`.

    `class_field` names the attribute that holds the class. By default it is one of
    DEFAULT_CLASS_FIELDS, and a layer with only metadata attributes uses its name as the class.
    """
    names = _get_class_names(layer, class_field)
    flags = next((v for key, v in layer.attributes.items() if key.lower() == "difficult"), None)
    format_name = FORMAT_NAMES.get(layer.file.suffix.lower(), "geojson")
    for key, image in images.items():
        labels, frame = Annotations(layer.file, key, format_name), shapely.box(0, 0, *image.size)
        indices, shapes = layer.find_features(*image)
        for index, shape in zip(indices.tolist(), shapes, strict=True):
            with labels.capture_errors(index + 1, "feature"):
                flag = flags[index] if flags and flags[index] == flags[index] else 0  # NaN is NULL
                _add_feature(labels, names[index], shape, flag, frame)
        yield labels, indices


def _add_feature(
    labels: Annotations, name: Any, shape: shapely.Geometry, flag: Any, frame: shapely.Polygon
) -> None:
    polygons = [part for part in shapely.get_parts(shape) if part.geom_type == "Polygon"]
    if not polygons:
        labels.drop_object(f"the feature is a {shape.geom_type}")
    elif len(polygons) > 1:
        detail = f"each of its {len(polygons)} polygons is read as an object"
        labels.add_warning("several parts", detail)
    for polygon in filter(frame.intersects, polygons):
        hull = polygon.convex_hull
        is_truncated = hull.intersection(frame).area < MIN_VISIBLE_FRACTION * hull.area
        outline = shapely.get_coordinates(polygon.exterior).ravel().tolist()
        has_front = labels.format != "shapefile"  # a Shapefile reorders every ring clockwise
        labels.add_polygon(name, outline, TRUNCATED_FLAG if is_truncated else flag, has_front)


def _get_class_names(layer: Layer, class_field: str | None) -> list[Any]:
    fields = {key.lower(): key for key in layer.attributes}
    candidates = [class_field.lower()] if class_field else DEFAULT_CLASS_FIELDS
    matches = [fields[key] for key in candidates if key in fields]
    if len(matches) == 1:
        return [_restore_integer(value) for value in layer.attributes[matches[0]]]
    data_fields = [key for key in layer.attributes if not METADATA_FIELD.fullmatch(key)]
    is_ambiguous = class_field or data_fields or AREA_LAYER_NAME.search(layer.name)
    if not len(layer.shapes) or not is_ambiguous:
        return [layer.name] * len(layer.shapes)
    field_list = format_name_list(layer.attributes, 12) or "none"
    attributes = f"the attributes of {layer.name} are {field_list}"
    if class_field:
        suggestion = format_suggestion(class_field, data_fields)
        cause = f"there is no attribute {class_field!r}; {attributes}.{suggestion}"
    else:
        cause = f"name the attribute that holds the class with --class-field; {attributes}."
    advice = "If the layer is the labeled area, pass it to --aoi"
    raise InvalidFileError(layer.file, f"{cause} {advice}")


def _restore_integer(value: Any) -> Any:
    """Undo the conversion to float that an integer column with a NULL undergoes on reading."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
