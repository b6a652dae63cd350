"""Label formats, one per module. Modules are discovered automatically, and define:

- `SUFFIXES`: the suffixes of the format's files. PARSERS maps a suffix to the type of `document`.
- `matches_format(document)`: return whether the parsed file is in this format.
- `parse_annotations(document, path)`: yield `Annotations` for each image that the file labels.
- `write_dataset(output_directory, splits, classes)`, optional: write the images and labels in the
  layout that the format's tool imports.
- `IS_FALLBACK = True`, optional: try this format after the more specific ones.

GIS layers are matched to images by coordinates instead of by name: see `annotations.map_labels`.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from s2anet.datasets.annotations.records import Annotations
from s2anet.datasets.documents import read_json, read_rows, read_xml

PARSERS: dict[str, Callable[[Path, str | None], Any]] = {
    ".json": read_json,
    ".xml": read_xml,
    ".txt": read_rows,
}
FORMATS = {
    module.name.replace("_", "-"): import_module(f"{__name__}.{module.name}")
    for module in iter_modules(__path__)
}
READERS = sorted(FORMATS.values(), key=lambda module: getattr(module, "IS_FALLBACK", False))
WRITERS = {name: m.write_dataset for name, m in FORMATS.items() if hasattr(m, "write_dataset")}


def read_annotations(
    path: Path, encoding: str | None = None, label_format: str | None = None
) -> list[Annotations] | None:
    """Read a label file of any format.

    Args:
        path: a file whose suffix is in PARSERS.
        encoding: the file's text encoding, if it is not Unicode.
        label_format: "voc" or "rsdd", the convention of a <robndbox>. Other content is unambiguous.

    Returns:
        The annotations of each image that the file labels, or None if no format matches.
    """
    suffix = path.suffix.lower()
    document = PARSERS[suffix](path, encoding)
    if label_format and suffix == ".xml" and document.find(".//robndbox/cx") is not None:
        return list(FORMATS[label_format].parse_annotations(document, path, is_explicit=True))
    for reader in READERS:
        if suffix in reader.SUFFIXES and reader.matches_format(document):
            return list(reader.parse_annotations(document, path))
    return None
