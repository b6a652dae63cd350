"""SODA-A's JSON: one file for each image, with each object's corners in `poly`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from s2anet.datasets.annotations.records import Annotations, get_field, parse_image_size

SUFFIXES = (".json",)
CLASSES = (
    *("airplane", "helicopter", "small-vehicle", "large-vehicle", "ship", "container"),
    *("storage-tank", "swimming-pool", "windmill", "ignore"),
)


def matches_format(document: Any) -> bool:
    """Return whether `document` has one `images` object and a list of `annotations`."""
    has_image = isinstance(document, dict) and isinstance(document.get("images"), dict)
    return has_image and isinstance(document.get("annotations"), list)


def parse_annotations(document: dict[str, Any], path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `document`, for the image that has the name of the file `path`."""
    size = parse_image_size(document["images"].get("width"), document["images"].get("height"))
    labels, names = Annotations(path, path.stem, "soda-a", size), dict(enumerate(CLASSES))
    with labels.capture_errors(1, "category"):
        if document.get("categories"):
            categories = get_field(document, "categories", list)
            names = {get_field(c, "id", int): get_field(c, "name", str) for c in categories}
    for number, item in enumerate(document["annotations"], start=1):
        with labels.capture_errors(number, "annotation"):
            if (name := names.get(get_field(item, "category_id", int))) is None:
                raise ValueError("category_id is not among the file's categories")
            if name == "ignore":
                labels.drop_object("the annotation marks a region to ignore", "ignore region")
            else:
                labels.add_polygon(name, get_field(item, "poly", list))
    yield labels
