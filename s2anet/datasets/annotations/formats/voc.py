"""Pascal VOC's XML, with the rotated boxes that roLabelImg, DIOR-R, SSDD and others add to it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from s2anet.datasets.annotations import records
from s2anet.datasets.annotations.records import Annotations, get_child_texts, to_number
from s2anet.datasets.documents import XmlNode
from s2anet.structures.issues import InvalidFileError

SUFFIXES = (".xml",)
IS_FALLBACK = True
DIOR_CORNER_NAMES = ("left_top", "right_top", "right_bottom", "left_bottom")
DIOR_CORNERS = [f"{axis}_{corner}" for corner in DIOR_CORNER_NAMES for axis in "xy"]
CORNERS_FROM_0 = ("x0", "y0", "x1", "y1", "x2", "y2", "x3", "y3")
CORNERS_FROM_1 = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
AMBIGUOUS_ROBNDBOX_MESSAGE = (
    "the <robndbox> may be roLabelImg's, where w lies along the angle, or RSDD-SAR's, where h "
    "does; pass --label-format voc or --label-format rsdd"
)


def matches_format(root: XmlNode) -> bool:
    """Return whether `root` is an <annotation>."""
    return root.tag == "annotation"


def parse_annotations(
    root: XmlNode, path: Path, is_explicit: bool = False
) -> Iterator[Annotations]:
    """Yield the annotations in `root`, for the image that has the name of the file `path`.

    A file that could be RSDD-SAR's is rejected, unless the user chose this format (`is_explicit`).
    """
    if not is_explicit and _may_be_rsdd(root):
        raise InvalidFileError(path, AMBIGUOUS_ROBNDBOX_MESSAGE)
    yield parse_objects(root, path, add_object)


def parse_objects(
    root: XmlNode, path: Path, add_node: Callable[[Annotations, Element], str]
) -> Annotations:
    """Parse each <object> in `root` of the file `path` with `add_node`, such as `add_object`."""
    size = records.parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    labels = Annotations(path, path.stem, size=size)
    for node in root.iter("object"):
        with labels.capture_errors(getattr(node, "line", 0)):
            labels.format = add_node(labels, node)
    return labels


def add_object(labels: Annotations, node: Element) -> str:
    """Add the <object> `node` to `labels`, and return the name of its VOC variant."""
    name, difficult = node.findtext("name"), node.findtext("difficult")
    if (box := node.find("robndbox[x_left_top]")) is not None:
        labels.add_polygon(name, get_child_texts(box, *DIOR_CORNERS), difficult)
        return "dior"
    if (box := node.find("rotated_bndbox")) is not None:  # its w and h are swapped, so use corners
        labels.add_polygon(name, get_child_texts(box, *CORNERS_FROM_1), difficult)
        return "ssdd"
    if (box := node.find("robndbox")) is not None:
        labels.add_box(name, get_child_texts(box, "cx", "cy", "w", "h", "angle"), difficult)
    elif (box := node.find("bndbox[x3]")) is not None:
        tags = CORNERS_FROM_1 if box.find("x0") is None else CORNERS_FROM_0
        labels.add_polygon(name, get_child_texts(box, *tags), difficult)
        return "voc-corners"
    elif (box := node.find("bndbox")) is not None:
        bounds = get_child_texts(box, "xmin", "ymin", "xmax", "ymax")
        if degrees := node.findtext("attributes/attribute[name='rotation']/value"):
            labels.add_rotated_bounds(name, bounds, degrees, difficult)
        else:
            labels.add_bounds(name, bounds, difficult)
            labels.add_warning("upright box", "the object has a <bndbox> and no rotated box")
    else:
        raise ValueError("the object has no <robndbox>, <rotated_bndbox> or <bndbox>")
    return "rolabelimg"


def _may_be_rsdd(root: XmlNode) -> bool:
    """Return whether `root` has RSDD-SAR's tags or tag order, and h >= w in every box."""
    boxes = root.findall(".//robndbox[w][h]")
    tags = [[child.tag for child in box] for box in boxes]
    has_marker = any(order.index("h") < order.index("w") for order in tags)
    has_marker |= root.find("resolution") is not None or root.find("polarization") is not None
    try:
        sides = [[to_number(box.findtext(tag)) for tag in "wh"] for box in boxes if has_marker]
    except ValueError:  # parsing reports it later, with the line number
        return False
    return bool(sides) and all(h >= w for w, h in sides)
