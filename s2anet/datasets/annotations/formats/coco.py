"""COCO's JSON: one file for many images, with polygons as the objects' segmentation."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from s2anet.datasets.annotations.records import Annotations, get_field, parse_image_size, to_number
from s2anet.datasets.annotations.writing import DECIMALS, Splits, copy_images, iter_objects
from s2anet.structures.issues import InvalidFileError

SUFFIXES = (".json",)


def matches_format(document: Any) -> bool:
    """Return whether `document` has COCO's lists of images, annotations and categories."""
    keys = "images", "annotations", "categories"
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in keys)


def parse_annotations(document: dict[str, Any], path: Path) -> Iterator[Annotations]:
    """Yield the annotations of each image in `document`, the content of the file `path`."""
    categories = _index_by_id(document, "categories", "name", path)
    classes = [category["name"] for category in categories.values()]
    by_image = {}
    for key, image in _index_by_id(document, "images", "file_name", path).items():
        size = parse_image_size(image.get("width"), image.get("height"))
        by_image[key] = Annotations(path, image["file_name"], "coco", size, classes=classes)
    for number, item in enumerate(document["annotations"], start=1):
        if (labels := by_image.get(_get_id(item, "image_id"))) is None:
            raise InvalidFileError(path, f"the image_id of annotation {number} is not in images")
        with labels.capture_errors(number, "annotation"):
            if (category := categories.get(_get_id(item, "category_id"))) is None:
                raise ValueError("category_id is not among the file's categories")
            _add_object(labels, category["name"], item)
    yield from by_image.values()


def _add_object(labels: Annotations, name: str, item: dict[str, Any]) -> None:
    difficult = item.get("difficult") or item.get("iscrowd")
    rings = item.get("segmentation")
    if rings and isinstance(rings, list) and any(rings):
        values = [value for ring in rings for value in (ring if isinstance(ring, list) else [ring])]
        labels.add_polygon(name, values, difficult)
        return
    box = [to_number(value) for value in get_field(item, "bbox", list)]
    if len(box) != 4:
        raise ValueError(
            f"the annotation has no polygon, and its bbox has {len(box)} numbers instead of 4: no "
            "standard specifies whether an angle there is in degrees or radians"
        )
    x, y, width, height = box
    bounds = [x, y, x + width, y + height]
    attributes = item.get("attributes")
    if isinstance(attributes, dict) and "rotation" in attributes:
        labels.add_rotated_bounds(name, bounds, attributes["rotation"], difficult)
    else:
        labels.add_bounds(name, bounds, difficult)
        labels.add_warning("upright box", "the annotation has no polygon, so its bbox is read")


def _index_by_id(document: dict[str, Any], section: str, key: str, path: Path) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for number, item in enumerate(document[section], start=1):
        if not _get_id(item, "id") or not isinstance(item.get(key), str):
            raise InvalidFileError(path, f"item {number} of {section} has no id or no {key}")
        if items.setdefault(_get_id(item, "id"), item) is not item:
            raise InvalidFileError(path, f"two {section} have the id {_get_id(item, 'id')}")
    return items


def _get_id(item: object, key: str) -> str:
    """Return `item[key]` as text, because tools write the same id as 1, 1.0 and "1"."""
    value = item.get(key) if isinstance(item, dict) else None
    return str(value).removesuffix(".0") if isinstance(value, int | float | str) else ""


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write images/ and annotations.json for each of `splits`, numbering `classes` from 1."""
    ids = {name: number for number, name in enumerate(classes, start=1)}
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    for split, split_images in splits.items():
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image, objects in copy_images(split_images, output_directory / split / "images"):
            name, image_id = f"images/{image.file_name}", len(images) + 1
            width, height = image.size
            images.append({"id": image_id, "file_name": name, "width": width, "height": height})
            for corners, label, flag in iter_objects(objects):
                item = {"id": len(annotations) + 1, "image_id": image_id, "category_id": ids[label]}
                geometry = _to_geometry_fields(corners.round(DECIMALS))
                annotations.append(item | geometry | {"difficult": flag})
        if images:
            document = {"info": {}, "images": images, "annotations": annotations}
            text = json.dumps(document | {"categories": categories})
            (output_directory / split / "annotations.json").write_text(text)


def _to_geometry_fields(corners: np.ndarray) -> dict[str, Any]:
    return {
        "segmentation": [corners.ravel().tolist()],
        "bbox": np.r_[corners.min(axis=0), np.ptp(corners, axis=0)].round(DECIMALS).tolist(),
        "area": round(shapely.Polygon(corners).area, DECIMALS),
        "iscrowd": 0,
    }
