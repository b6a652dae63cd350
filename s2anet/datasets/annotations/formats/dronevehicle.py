"""DroneVehicle's XML: Pascal VOC with a <polygon>, which Roboflow writes too."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from s2anet.datasets.annotations.formats import voc
from s2anet.datasets.annotations.records import Annotations, get_child_texts
from s2anet.datasets.documents import XmlNode

SUFFIXES = (".xml",)
# The dataset has five classes, and these misspellings of their names.
NAME_CORRECTIONS = {
    "feright car": "freight car",
    "feright_car": "freight car",
    "feright": "freight car",
    "truvk": "truck",
}


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is VOC with a <polygon>, a <point> or one of the misspelled names."""
    if not voc.matches_format(root) or root.find("object/robndbox") is not None:
        return False
    has_shapes = root.find("object/polygon/x1") is not None or root.find("object/point") is not None
    return has_shapes or any(name.text in NAME_CORRECTIONS for name in root.iterfind("object/name"))


def parse_annotations(root: XmlNode, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `root`, for the image that has the name of the file `path`."""
    yield voc.parse_objects(root, path, _add_object)


def _add_object(labels: Annotations, node: Element) -> str:
    if (name := node.find("name")) is not None and name.text in NAME_CORRECTIONS:
        corrected = NAME_CORRECTIONS[name.text]
        labels.add_warning("misspelt class", f"{name.text!r} is read as {corrected!r}")
        name.text = corrected
    if (polygon := node.find("polygon")) is not None:
        corners = range(1, (len(polygon) + 1) // 2 + 1)
        values = get_child_texts(polygon, *(f"{axis}{n}" for n in corners for axis in "xy"))
        labels.add_polygon(node.findtext("name"), values, node.findtext("difficult"))
    elif node.find("point") is not None:
        labels.drop_object("the shape is a point")
    else:
        voc.add_object(labels, node)
    return "dronevehicle"
