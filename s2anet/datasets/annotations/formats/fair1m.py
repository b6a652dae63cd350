"""FAIR1M's XML: five points for each object, of which the last repeats the first."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from s2anet.datasets.annotations.formats import voc
from s2anet.datasets.annotations.records import Annotations, split_points
from s2anet.datasets.documents import XmlNode

SUFFIXES = (".xml",)


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is VOC with FAIR1M's <possibleresult> elements."""
    return voc.matches_format(root) and root.find("objects/object/possibleresult") is not None


def parse_annotations(root: XmlNode, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `root`, for the image that has the name of the file `path`."""
    yield voc.parse_objects(root, path, _add_object)


def _add_object(labels: Annotations, node: Element) -> str:
    if (unit := node.findtext("coordinate", "pixel").strip().lower()) != "pixel":
        raise ValueError(f"<coordinate> must be 'pixel', got {unit[:40]!r}")
    # ElementTree looks up a single tag in C, but a path such as "points/point" in Python.
    result, points = node.find("possibleresult"), (p.text or "" for p in node.iter("point"))
    labels.add_polygon(None if result is None else result.findtext("name"), split_points(points))
    return "fair1m"
