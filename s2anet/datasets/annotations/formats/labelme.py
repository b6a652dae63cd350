"""LabelMe's JSON, and X-AnyLabeling's, whose "rotation" shape lists its four corners."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from s2anet.datasets.annotations import records
from s2anet.datasets.annotations.records import Annotations, get_field, parse_image_size
from s2anet.datasets.annotations.writing import DECIMALS, Splits, copy_images, iter_objects

SUFFIXES = (".json",)
SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
POLYGON_SHAPES = ("polygon", "rotation", "rectangle", "oriented_rectangle", "quadrilateral", "mask")


def matches_format(document: Any) -> bool:
    """Return whether `document` has LabelMe's list of shapes."""
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def parse_annotations(document: dict[str, Any], path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `document`, for the image that has the name of the file `path`."""
    size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    labels = Annotations(path, path.stem, "labelme", size)
    for number, shape in enumerate(document["shapes"], start=1):
        with labels.capture_errors(number, "shape"):
            _add_object(labels, shape)
    yield labels


def _add_object(labels: Annotations, shape: Any) -> None:
    points = get_field(shape, "points", list)
    values = records.flatten_points(points)
    name, difficult = shape.get("label"), shape.get("difficult")
    shape_type = get_field(shape, "shape_type", str) if shape.get("shape_type") else "polygon"

    if shape_type in SHAPES_WITHOUT_AREA:
        labels.drop_object(f"the shape is a {shape_type}")
    elif shape_type == "circle" and len(points) == 2:
        (x, y), radius = values[:2], math.dist(values[:2], values[2:])
        labels.add_bounds(name, [x - radius, y - radius, x + radius, y + radius], difficult)
    elif shape_type in ("rectangle", "mask") and len(points) == 2:
        labels.add_bounds(name, values, difficult)
        if shape_type == "mask":
            labels.add_warning("upright box", "a mask is read as its bounding box")
    elif shape_type in POLYGON_SHAPES:
        labels.add_polygon(name, values, difficult)
    else:
        raise ValueError(f"unsupported shape_type {shape_type[:40]!r} with {len(points)} points")


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write each image of `splits` with a JSON file beside it. The format does not list `classes`.

    All objects are polygons, which every version of LabelMe and X-AnyLabeling opens.
    """
    for split, images in splits.items():
        for image, objects in copy_images(images, output_directory / split):
            shapes: list[dict[str, Any]] = [
                {"label": name, "points": corners.round(DECIMALS).tolist(), "shape_type": "polygon"}
                | {"group_id": None, "flags": {}, **({"difficult": flag} if flag else {})}
                for corners, name, flag in iter_objects(objects)
            ]
            document: dict[str, Any] = {
                "version": "5.0.0",
                "flags": {},
                "shapes": shapes,
                "imageData": None,
                "imagePath": image.file_name,
                "imageWidth": image.size[0],
                "imageHeight": image.size[1],
            }
            path = output_directory / split / f"{image.name}.json"
            path.write_text(json.dumps(document, indent=1))
