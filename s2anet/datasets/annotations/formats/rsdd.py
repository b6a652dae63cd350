"""RSDD-SAR's XML. It looks like roLabelImg's, but h is the side that lies along the angle."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from s2anet.datasets.annotations.formats import voc
from s2anet.datasets.annotations.records import Annotations, get_child_texts
from s2anet.datasets.documents import XmlNode

SUFFIXES = (".xml",)


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is VOC with a <robndbox> and RSDD-SAR's sensor metadata."""
    markers = root.find(".//polarization"), root.find(".//resolution"), root.find(".//robndbox/cx")
    return voc.matches_format(root) and all(marker is not None for marker in markers)


def parse_annotations(
    root: XmlNode, path: Path, is_explicit: bool = False
) -> Iterator[Annotations]:
    """Yield the annotations in `root` of the file `path`. Only VOC's reader uses `is_explicit`."""
    yield voc.parse_objects(root, path, _add_object)


def _add_object(labels: Annotations, node: Element) -> str:
    if (box := node.find("robndbox")) is None:
        voc.add_object(labels, node)
    else:
        values = get_child_texts(box, "cx", "cy", "h", "w", "angle")
        labels.add_box(node.findtext("name"), values, node.findtext("difficult"))
    return "rsdd"
