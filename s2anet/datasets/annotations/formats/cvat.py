"""CVAT for images 1.1: one XML file for a task, or for a project with its subsets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from s2anet.datasets.annotations import records, writing
from s2anet.datasets.annotations.records import Annotations
from s2anet.datasets.annotations.writing import DECIMALS, Splits
from s2anet.datasets.documents import XmlNode
from s2anet.structures.issues import InvalidFileError

SUFFIXES = (".xml",)
FILE_NAME = "annotations.xml"
SHAPES_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid")


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is the <annotations> element of a CVAT export."""
    return root.tag == "annotations" and any(x.tag in ("version", "image", "track") for x in root)


def parse_annotations(root: XmlNode, path: Path) -> Iterator[Annotations]:
    """Yield the annotations of each <image> in `root`, the content of the file `path`."""
    if (track := root.find("track")) is not None:
        detail = "video tracks are not supported; export the task as CVAT for images"
        raise InvalidFileError(path, detail, getattr(track, "line", None))
    classes = [name.text or "" for name in root.iterfind("meta/*/labels/label/name")]
    for image in root.iterfind("image"):
        if not (name := image.get("name")):
            raise InvalidFileError(path, "an <image> has no name", getattr(image, "line", None))
        size = records.parse_image_size(image.get("width"), image.get("height"))
        labels = Annotations(path, name, "cvat", size, classes=classes, subset=image.get("subset"))
        for shape in image:
            with labels.capture_errors(getattr(shape, "line", 0)):
                _add_object(labels, shape)
        yield labels


def _add_object(labels: Annotations, shape: Element) -> None:
    def get_numbers(*keys: str) -> list[float]:
        if missing := [key for key in keys if key not in shape.attrib]:
            raise ValueError(f"<{shape.tag}> has no {missing[0]}")
        return [records.to_number(shape.get(key)) for key in keys]

    name, degrees = shape.get("label"), shape.get("rotation", 0)
    difficult = shape.findtext("attribute[@name='difficult']")
    if shape.tag == "box":
        labels.add_rotated_bounds(name, get_numbers("xtl", "ytl", "xbr", "ybr"), degrees, difficult)
    elif shape.tag == "ellipse":
        x, y, rx, ry = get_numbers("cx", "cy", "rx", "ry")
        labels.add_rotated_bounds(name, [x - rx, y - ry, x + rx, y + ry], degrees, difficult)
    elif shape.tag == "polygon":
        points = filter(str.strip, shape.get("points", "").split(";"))
        labels.add_polygon(name, records.split_points(points), difficult)
    elif shape.tag == "mask":
        x, y, width, height = get_numbers("left", "top", "width", "height")
        labels.add_bounds(name, [x, y, x + width, y + height], difficult)
        labels.add_warning("upright box", "a mask is read as its bounding box")
    elif shape.tag in SHAPES_WITHOUT_AREA:
        labels.drop_object(f"the shape is a <{shape.tag}>")
    elif shape.tag != "tag":  # a <tag> is an image-level label
        raise ValueError(f"<{shape.tag[:40]}> is not a CVAT shape")


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write images/ and annotations.xml for each of `splits`, with `classes` as task labels."""
    for split, images in splits.items():
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        label_list = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
        for name in classes:
            SubElement(SubElement(label_list, "label"), "name").text = name
        directory = output_directory / split
        labeled = writing.copy_images(images, directory / "images")
        for number, (image, objects) in enumerate(labeled):
            width, height = map(str, image.size)
            node = SubElement(root, "image", id=str(number), name=image.file_name)
            node.attrib |= {"width": width, "height": height}
            for corners, name, flag in writing.iter_objects(objects):
                tag, geometry = _to_tag_and_attributes(corners)
                shape = SubElement(node, tag, geometry, label=name, occluded="0", z_order="0")
                shape.set("source", "manual" if image.scores is None else "auto")
                if flag:
                    SubElement(shape, "attribute", name="difficult").text = str(flag)
        if labeled:
            ElementTree.indent(root)
            ElementTree.ElementTree(root).write(directory / FILE_NAME, "utf-8", True)


def _to_tag_and_attributes(corners: np.ndarray) -> tuple[str, dict[str, str]]:
    if (box := writing.to_rotated_box(corners)) is None:
        points = ";".join(f"{x},{y}" for x, y in corners.round(DECIMALS).tolist())
        return "polygon", {"points": points}
    x, y, w, h, degrees = box
    values = {"xtl": x - w / 2, "ytl": y - h / 2, "xbr": x + w / 2, "ybr": y + h / 2}
    return "box", {k: f"{v:.{DECIMALS}f}" for k, v in (values | {"rotation": degrees}).items()}
