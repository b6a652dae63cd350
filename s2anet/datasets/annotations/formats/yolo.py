"""YOLO-OBB text: a class number, then an outline as fractions of the image's width and height."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from s2anet.datasets.annotations.records import Annotations, is_number, split_fields, to_number
from s2anet.datasets.annotations.writing import Splits, copy_images, prepare_path
from s2anet.datasets.directory_names import SPLIT_NAMES_BY_ROLE, normalize_split_name
from s2anet.datasets.documents import ERROR_CELL, Rows, read_json
from s2anet.errors import UserError
from s2anet.structures.issues import InvalidFileError

SUFFIXES = (".txt",)
FLAGS_SUFFIX = ".difficult"  # a JSON sidecar of difficult flags by line, which YOLO does not store
UNLABELED_DIRECTORY = "unlabelled"  # where `convert` puts images without labels
LINE_FORMAT = "class x1 y1 x2 y2 x3 y3 x4 y4"
MAX_NORMALIZED_COORDINATE = 4  # larger coordinates are taken to be pixels


def matches_format(rows: Rows) -> bool:
    """Return whether `rows` start with only numbers, other than DOTA's with a numeric class."""
    valid_lines = (line for _, line in rows if not ERROR_CELL.search(line))
    fields = split_fields(next(valid_lines, ""))
    if len(fields) < 5 or not all(is_number(text.replace(",", ".")) for text in fields):
        return False
    return not (len(fields) == 10 and fields[8].isdigit())


def parse_annotations(rows: Rows, path: Path) -> Iterator[Annotations]:
    """Yield the annotations in `rows`, for the image that has the name of the file `path`."""
    labels = Annotations(path, path.stem, "yolo", normalized=True, has_class_indices=True)
    flags = _read_flags(path.with_suffix(FLAGS_SUFFIX))
    for number, line in rows:
        with labels.capture_errors(number):
            labels.add_polygon(*_parse_line(line), flags.get(line, 0))
    yield labels


def _parse_line(line: str) -> tuple[str, list[float]]:
    index, *corners = [to_number(text) for text in split_fields(line)] or [0.0]
    if len(corners) == 4:
        cause = "the line is a horizontal box, with no angle"
    elif len(corners) == 5:
        cause = "the line seems to end in an angle, whose unit and direction are not standardized"
    elif len(corners) < 6 or len(corners) % 2:
        cause = f"the line has {len(corners) + 1} fields, not 9 or another odd number for a polygon"
    elif max(map(abs, corners)) > MAX_NORMALIZED_COORDINATE:
        count = "nine" if len(corners) == 8 else len(corners) + 1
        cause = (
            f"the line has {count} numbers in pixels: DOTA needs a class name, and YOLO needs "
            "normalized coordinates"
        )
    elif index < 0 or not index.is_integer():
        cause = f"the class index must be a non-negative integer, got {index:g}"
    else:
        return str(int(index)), corners
    raise ValueError(f"{cause}. Expected '{LINE_FORMAT}', got {line[:120]!r}")


def _read_flags(path: Path) -> Mapping[str, object]:
    flags = read_json(path) if path.is_file() else {}
    if not isinstance(flags, dict):
        raise InvalidFileError(path, "expected a JSON object of label lines and their flags")
    return flags


def write_dataset(output_directory: Path, splits: Splits, classes: Sequence[str]) -> None:
    """Write images/ and labels/ for each of `splits`, and a data.yaml that lists `classes`."""
    indices = {name: index for index, name in enumerate(classes)}
    for split, images in splits.items():
        if labeled := [image for image in images if image.objects is not None]:
            # YOLO would train on an unlabeled image in images/ as background.
            unlabeled = [image for image in images if image.objects is None]
            copy_images(unlabeled, output_directory / UNLABELED_DIRECTORY / split)
        for image, objects in copy_images(labeled or images, output_directory / "images" / split):
            fractions = objects.polygons / image.size
            if np.abs(fractions).max(initial=0) > MAX_NORMALIZED_COORDINATE:
                raise UserError(f"an object of {image.file} lies too far outside it for YOLO")
            lines = [
                " ".join([str(indices[name]), *(f"{value:.12g}" for value in corners.ravel())])
                for name, corners in zip(objects.names, fractions, strict=True)
            ]
            path = prepare_path(output_directory / "labels" / split, f"{image.name}.txt")
            path.write_text("".join(f"{line}\n" for line in lines))
            if objects.difficulty.any():
                pairs = zip(lines, objects.difficulty.tolist(), strict=True)
                flags = {line: flag for line, flag in pairs if flag}
                path.with_suffix(FLAGS_SUFFIX).write_text(json.dumps(flags, indent=1))
    document = {**_assign_roles(list(splits)), "names": dict(enumerate(classes))}
    text = yaml.safe_dump(document, allow_unicode=True, sort_keys=False)
    (output_directory / "data.yaml").write_text(text, encoding="utf-8")


def _assign_roles(splits: Sequence[str]) -> dict[str, str]:
    """Map roles to image directories. Ultralytics requires train and val, even if equal."""
    splits_by_name = {normalize_split_name(name): name for name in splits}
    roles = {"train": splits[0]}
    for role, names in SPLIT_NAMES_BY_ROLE.items():
        if matches := [splits_by_name[name] for name in names if name in splits_by_name]:
            roles[role] = matches[0]
    roles.setdefault("val", roles.get("test", roles["train"]))
    return {role: Path("images", name).as_posix() for role, name in roles.items()}
