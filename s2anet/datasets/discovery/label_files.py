"""Reads label files and map layers, and groups their annotations by image."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats import cvat, read_annotations
from s2anet.datasets.annotations.map_labels import GeoreferencedImage, extract_annotations
from s2anet.datasets.annotations.records import Annotations, is_number, split_fields
from s2anet.datasets.discovery.sources import ReadingOptions, SplitSource
from s2anet.datasets.documents import read_rows
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.map_layers import Layer, read_layers
from s2anet.datasets.images.routing import open_raster, select_driver
from s2anet.structures.issues import NO_IMAGE, DatasetIssue, InvalidFileError
from s2anet.utils.console import format_count
from s2anet.utils.parallel import map_in_workers

MULTI_IMAGE_FORMATS = ("coco", "cvat", "label-studio")

LabelsByImage = dict[str, Annotations]


def read_label_files(
    source: SplitSource,
    images: Mapping[str, Path],
    options: ReadingOptions,
    files: Sequence[Path],
    issues: list[DatasetIssue],
) -> LabelsByImage:
    """Read the label `files` of `source`, and return their annotations by image key.

    `images` are the split's images by key. If an image has label files of several types, the type
    that is most frequent in `files` is read. Errors and warnings are appended to `issues`.
    """
    by_image: LabelsByImage = {}
    suffix_counts = Counter(path.suffix for path in files)
    jobs = [
        (path, get_image_key(path.stem) in images)
        for path in sorted(files, key=lambda path: (-suffix_counts[path.suffix], path.suffix))
        if source.includes_key(get_image_key(path.stem)) or _is_multi_image_candidate(path)
    ]
    results = map_in_workers(partial(_read_file, not images, options), jobs, options.workers)
    for (path, _), (annotations, file_issues) in zip(jobs, results, strict=True):
        key = get_image_key(path.stem)
        if key in by_image and by_image[key].file.suffix.lower() != path.suffix.lower():
            issues.append(DatasetIssue("second label file", f"{by_image[key].file} is read", path))
            continue
        issues += file_issues
        subset = [labels for labels in annotations if labels.subset == source.path.name]
        for labels in subset or annotations:
            key = get_image_key(labels.image)
            if key not in images and labels.alias and labels.alias in images:
                key = labels.alias
            if not source.includes_key(key):
                continue
            if (first := by_image.setdefault(key, labels)) is labels:
                continue
            if is_mergeable(first, labels):
                first.merge_annotations(labels)
            else:
                issues.append(_build_label_conflict_issue(first, labels))
    return by_image


def is_mergeable(first: Annotations, second: Annotations) -> bool:
    """Return whether two multi-image files label one image with disjoint classes.

    If `first` and `second` share a class, they may be two versions of the same labels.
    """
    if first.file == second.file or not {first.format, second.format} <= set(MULTI_IMAGE_FORMATS):
        return False
    if first.image != second.image:
        return False
    return set(first.to_ground_truth().names).isdisjoint(second.to_ground_truth().names)


def is_prose(path: Path, encoding: str | None) -> bool:
    """Return whether `path` is a text file without coordinates, such as a README or class list."""
    try:
        rows = read_rows(path, encoding) if path.suffix.lower() == ".txt" else []
    except InvalidFileError:
        return False
    return bool(rows) and all(sum(map(is_number, split_fields(line))) < 4 for _, line in rows)


def build_name_conflict_issue(first: Path, second: Path) -> DatasetIssue:
    """Return the fatal issue that the file `second` has the same name as `first`."""
    detail = f"it has the same name as {first}, and files are paired by name; rename or remove one"
    return DatasetIssue("same name", detail, second, fatal=True)


def read_map_labels(
    files: Sequence[Path],
    images: Mapping[str, Path],
    options: ReadingOptions,
    issues: list[DatasetIssue],
    is_shared: bool,
) -> LabelsByImage:
    """Read the map layers in `files`, and return their annotations by image key.

    A file that has the name of one of `images` applies to that image, and any other file to all.
    Errors and warnings are appended to `issues`. With `is_shared`, the layers also label other
    splits, so a feature outside `images` is not an issue.
    """
    georeferenced = dict(_read_georeferences(images))
    by_image: LabelsByImage = {}
    for path in files:
        key = get_image_key(path.stem)
        try:
            if key in images and key not in georeferenced:
                raise InvalidFileError(path, f"{images[key]} has no georeference")
            targets = {key: georeferenced[key]} if key in georeferenced else georeferenced
            for layer in read_layers(path, options.encoding) if targets else ():
                if options.aoi and options.aoi.is_same_as(layer):
                    continue
                # Without an area of interest, an image with no feature may just be unlabeled.
                is_complete, matched = key in georeferenced or bool(options.aoi), np.zeros(0, int)
                for labels, indices in extract_annotations(layer, targets, options.class_field):
                    matched = np.union1d(matched, indices)
                    if len(indices) or is_complete:
                        first = by_image.setdefault(labels.image, labels)
                        if first is not labels:
                            first.merge_annotations(labels)
                if key in georeferenced or not is_shared:
                    issues += _check_unmatched_features(layer, len(layer.shapes) - len(matched))
        except InvalidFileError as error:
            issues.append(error.issue)
    return by_image


def _build_label_conflict_issue(first: Annotations, second: Annotations) -> DatasetIssue:
    if first.format not in MULTI_IMAGE_FORMATS:
        return build_name_conflict_issue(first.file, second.file)
    detail = (
        f"it labels {second.image}, and {first.file} labels {first.image}; images are paired by "
        "name, so keep one, or set label_folder to the file to read"
    )
    return DatasetIssue("same name", detail, second.file, fatal=True)


def _is_multi_image_candidate(path: Path) -> bool:
    return path.suffix.lower() == ".json" or path.name == cvat.FILE_NAME


def _read_file(
    labels_only: bool, options: ReadingOptions, job: tuple[Path, bool]
) -> tuple[list[Annotations], list[DatasetIssue]]:
    """Read one file. One that matches no image is skipped if it is a README, list or config."""
    path, has_image = job
    if not has_image and is_prose(path, options.encoding):
        return [], []
    try:
        annotations = read_annotations(path, options.encoding, options.label_format)
    except InvalidFileError as error:
        is_fatal = has_image or labels_only or _is_multi_image_candidate(path)
        return [], [replace(error.issue, fatal=is_fatal)]
    if annotations is None and has_image:
        return [], [DatasetIssue("unknown format", "it is in no known label format", path)]
    return annotations or [], []


def _read_georeferences(images: Mapping[str, Path]) -> Iterator[tuple[str, GeoreferencedImage]]:
    for key, path in images.items():
        driver, tiff = select_driver(path)
        if driver or (tiff and tiff.is_georeferenced) or Path(f"{path}.aux.xml").exists():
            with open_raster(path) as raster:
                if georeference := raster.read_georeference():
                    yield key, GeoreferencedImage(georeference, (raster.width, raster.height))


def _check_unmatched_features(layer: Layer, count: int) -> list[DatasetIssue]:
    crs = "its CRS" if layer.crs else "its CRS, which it does not state,"
    detail = f"{format_count(count, 'feature')} of {layer.name} over no image; is {crs} right?"
    is_fatal = count == len(layer.shapes)
    return [DatasetIssue(NO_IMAGE, detail, layer.file, None, is_fatal, count)] if count else []
