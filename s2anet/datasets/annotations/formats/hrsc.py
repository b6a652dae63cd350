"""HRSC2016's XML. As in its benchmark, every object is a "ship", whatever its Class_ID."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from s2anet.datasets.annotations import records
from s2anet.datasets.annotations.records import Annotations, parse_image_size, to_number
from s2anet.datasets.documents import XmlNode

SUFFIXES = (".xml",)
BOX_TAGS = ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is an <HRSC_Image>."""
    return root.tag == "HRSC_Image"


def parse_annotations(root: XmlNode, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `root`, for the image that has the name of the file `path`."""
    size = parse_image_size(root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))
    labels = Annotations(path, path.stem, "hrsc", size)
    for node in root.iter("HRSC_Object"):
        with labels.capture_errors(getattr(node, "line", 0)):
            box = [to_number(text) for text in records.get_child_texts(node, *BOX_TAGS)]
            labels.add_box("ship", box, node.findtext("difficult"), _parse_heading(node, *box[:2]))
    yield labels


def _parse_heading(ship: Element, cx: float, cy: float) -> float:
    """Return the direction from (cx, cy) to the bow point, or NaN if that is empty or (0, 0)."""
    texts = [ship.findtext(f"header_{axis}", "") for axis in "xy"]
    x, y = map(to_number, texts) if all(map(records.is_number, texts)) else (0, 0)
    return math.atan2(y - cy, x - cx) if x or y else math.nan
