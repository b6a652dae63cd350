"""Label Studio's JSON export: a list of tasks, with shapes in percent of the image's size."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from s2anet.datasets.annotations import records, writing
from s2anet.datasets.annotations.records import Annotations, get_field, parse_image_size, to_number
from s2anet.datasets.annotations.writing import LabeledImage, Splits
from s2anet.datasets.directory_names import ROOT_SPLIT
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.structures.issues import InvalidFileError
from s2anet.structures.records import GroundTruth

SUFFIXES = (".json",)
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to uploaded file names
SHAPE_TYPES = ("rectangle", "polygon", "ellipse", "keypoint", "brush")
CONTROL_NAMES = {"rectanglelabels": "label", "polygonlabels": "outline"}


def matches_format(document: Any) -> bool:
    """Return whether `document` is a Label Studio task or a list of tasks."""
    first = document[0] if isinstance(document, list) and document else document
    is_task = isinstance(first, dict) and isinstance(first.get("data"), dict)
    return is_task and bool(first.keys() & {"annotations", "completions", "predictions"})


def parse_annotations(document: Any, path: Path) -> Iterator[Annotations]:
    """Yield the annotations of each submitted task in `document`, the content of the file `path`.

    A task without a submitted annotation is unlabeled, even if it has predictions.
    """
    for number, task in enumerate(document if isinstance(document, list) else [document], start=1):
        try:
            image, submissions = _find_image_name(task), _get_submissions(task)
        except ValueError as error:
            raise InvalidFileError(path, f"task {number}: {error}") from None
        if not submissions:
            continue
        alias = UPLOAD_PREFIX.sub("", get_image_key(image))
        labels = Annotations(path, image, "label-studio", alias=alias)
        regions: list[list[dict[str, Any]]] = []
        with labels.capture_errors(number, "task"):
            if len(submissions) > 1:
                detail = "the ground truth annotation is read, or else the latest one"
                labels.add_warning("several annotations", detail)
            regions = _group_regions(get_field(submissions[-1], "result", list))
        for region in regions:
            with labels.capture_errors(number, "task"):
                _add_object(labels, region)
        yield labels


def _find_image_name(task: Any) -> str:
    """Find the image under any key of the `task` data: a path, a URL or a storage link."""
    for value in get_field(task, "data", dict).values():
        link = urlsplit(value if isinstance(value, str) else "")
        for name in (*parse_qs(link.query).get("d", ()), unquote(link.path), value):
            if isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES):
                return name
    raise ValueError("'data' names no image file")


def _get_submissions(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the annotations of `task` that were not canceled, with the preferred one last."""
    items = task.get("annotations") or task.get("completions") or []
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError("'annotations' must be a list of objects")
    submitted = [item for item in items if not item.get("was_cancelled")]
    return sorted(submitted, key=lambda x: (bool(x.get("ground_truth")), str(x.get("updated_at"))))


def _group_regions(results: list[Any]) -> list[list[dict[str, Any]]]:
    """Group `results` as [shape, *labels]. A separate label control gives results of equal id."""
    by_id: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        get_field(result, "type", str)
        by_id.setdefault(str(result.get("id")), []).append(result)
    shapes = [result for result in results if result["type"].startswith(SHAPE_TYPES)]
    labels = {key: [x for x in group if x["type"] == "labels"] for key, group in by_id.items()}
    return [[shape, *labels[str(shape.get("id"))]] for shape in shapes]


def _add_object(labels: Annotations, region: list[dict[str, Any]]) -> None:
    shape, value = region[0], get_field(region[0], "value", dict)
    if shape["type"].startswith(("keypoint", "brush")):
        labels.drop_object(f"the shape is a {shape['type'].removesuffix('labels')}")
        return
    names = [entry for x in region if (entry := get_field(x, "value", dict).get(x["type"]))]
    if not names or not isinstance(names[0], list) or len(names[0]) != 1:
        raise ValueError("a shape must have exactly one class")
    if not (size := parse_image_size(shape.get("original_width"), shape.get("original_height"))):
        raise ValueError("the shape has no original_width or original_height")
    labels.size, percent, name = size, np.divide(size, 100), names[0][0]
    meta = shape.get("meta")
    difficult = meta.get("difficult") if isinstance(meta, dict) else 0
    if shape["type"].startswith("polygon"):
        values = records.flatten_points(get_field(value, "points", list))
        corners = np.reshape(values, (-1, 2)) * percent
        labels.add_polygon(name, corners.ravel().tolist(), difficult)
        return
    is_ellipse = shape["type"].startswith("ellipse")
    keys = "x", "y", *(("radiusX", "radiusY") if is_ellipse else ("width", "height"))
    start, sides = np.reshape([to_number(value.get(key)) for key in keys], (2, 2)) * percent
    degrees = to_number(value.get("rotation") or 0)
    half = sides if is_ellipse else sides / 2
    # A rectangle is rotated about its top left corner.
    center = start if is_ellipse else start + _rotate_vector(half, degrees)
    labels.add_rotated_bounds(name, [*(center - half), *(center + half)], degrees, difficult)


def _rotate_vector(vector: np.ndarray, degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]]) @ vector


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write images/ and tasks.json for each of `splits`, and a labeling config for `classes`.

    The image links are for local file storage, with `output_directory` as the document root.
    """
    for split, images in splits.items():
        image_directory = "images" if split == ROOT_SPLIT else f"{split}/images"
        labeled = writing.copy_images(images, output_directory / image_directory)
        if tasks := [_build_task(*pair, image_directory) for pair in labeled]:
            (output_directory / split / "tasks.json").write_text(json.dumps(tasks, indent=1))
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    for tag in ("RectangleLabels", "PolygonLabels"):
        control = SubElement(view, tag, name=CONTROL_NAMES[tag.lower()], toName="image")
        control.extend(Element("Label", value=name) for name in classes)
    ElementTree.indent(view)
    ElementTree.ElementTree(view).write(output_directory / "labeling_config.xml", "utf-8")


def _build_task(image: LabeledImage, objects: GroundTruth, image_directory: str) -> dict[str, Any]:
    results, percent = [], np.divide(image.size, 100)
    for number, (corners, name, flag) in enumerate(writing.iter_objects(objects)):
        shape_type = "polygonlabels"
        value: dict[str, Any] = {"points": (corners / percent).tolist()}
        if box := writing.to_rotated_box(corners):
            sides, degrees = np.array(box[2:4]), box[4]
            start = np.subtract(box[:2], _rotate_vector(sides / 2, degrees))
            numbers = [*(start / percent).tolist(), *(sides / percent).tolist(), degrees]
            keys = "x", "y", "width", "height", "rotation"
            shape_type, value = "rectanglelabels", dict(zip(keys, numbers, strict=True))
        result: dict[str, Any] = {"id": f"r{number}", "type": shape_type}
        result |= {"from_name": CONTROL_NAMES[shape_type], "to_name": "image"}
        result |= {"original_width": image.size[0], "original_height": image.size[1]}
        result |= {"meta": {"difficult": flag}} if flag else {}
        result |= {} if image.scores is None else {"score": round(float(image.scores[number]), 4)}
        results.append(result | {"image_rotation": 0, "value": value | {shape_type: [name]}})
    link = f"/data/local-files/?d={quote(f'{image_directory}/{image.file_name}')}"
    task: dict[str, Any] = {"data": {"image": link}}
    if image.scores is None:
        return task | {"annotations": [{"result": results}]}
    return task | {"predictions": [{"model_version": "s2anet", "result": results}]}
