"""Reads one split: pairs each image with its labels to form a scene, and reports unpaired files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats import PARSERS
from s2anet.datasets.annotations.formats.voc import AMBIGUOUS_ROBNDBOX_MESSAGE
from s2anet.datasets.annotations.formats.yolo import UNLABELED_DIRECTORY
from s2anet.datasets.annotations.records import Annotations, parse_class_name
from s2anet.datasets.discovery.areas import restrict_to_area
from s2anet.datasets.discovery.class_lists import ClassList, ClassListFinder
from s2anet.datasets.discovery.label_files import build_name_conflict_issue
from s2anet.datasets.discovery.label_selection import select_labels
from s2anet.datasets.discovery.layouts import format_unpack_hint
from s2anet.datasets.discovery.pretiled import is_pretiled, join_tiles
from s2anet.datasets.discovery.sources import ReadingOptions, SplitSource
from s2anet.datasets.images.area_of_interest import AreaOfInterest
from s2anet.datasets.images.decoding import TRANSPOSED_ORIENTATIONS
from s2anet.datasets.images.file_names import format_video_hint, get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES, ImageHeader, prefetch_headers, read_header
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.structures.issues import (
    NO_IMAGE,
    NO_LABEL,
    UNREADABLE_IMAGE,
    UNRECOGNIZED_LABELS,
    DatasetIssue,
    InvalidFileError,
)
from s2anet.structures.records import GroundTruth, Scene
from s2anet.utils.console import format_count, format_name_list
from s2anet.utils.filesystem import list_directory

NO_LABEL_DETAIL = "it is not trained on or scored; labels with no objects make it background"
MAX_NORMALIZED_COORDINATE = 1.5  # labels with no larger coordinate cannot be in pixels


@dataclass(eq=False)
class Split:
    """The content of one split."""

    files: list[Scene] = field(default_factory=list)  # one per image file, even if it is a tile
    label_path: Path | None = None  # the directory or file that the labels were read from
    formats: Counter[str] = field(default_factory=Counter)  # the image count of each label format
    declared_classes: Sequence[str] = ()  # those that a COCO or CVAT file lists
    issues: list[DatasetIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # messages for the user

    @cached_property
    def scenes(self) -> list[Scene]:
        """The `files`, with the tiles of a pre-tiled split grouped into their scenes."""
        usable = [scene for scene in self.files if scene.objects is not None or not self.label_path]
        has_images = all(scene.image for scene in self.files)
        return join_tiles(usable) if has_images and is_pretiled(usable) else self.files


def read_split(source: SplitSource, finder: ClassListFinder, options: ReadingOptions) -> Split:
    """Read the split at `source`. An invalid file is recorded as an issue instead of raising."""
    subsources = source.subsources or _partition_on_name_conflict(source) or [source]
    splits = [_read_source(subsource, finder, options) for subsource in subsources]
    split = splits[0] if len(splits) == 1 else _concatenate_splits(splits, subsources)
    if not split.files and options.require_images:
        raise UserError(
            f"found no images ({', '.join(IMAGE_SUFFIXES)}) in "
            f"{format_name_list(source.images or [source.path])}"
            f"{format_unpack_hint(source.base_directory)}{format_video_hint(source.images)}"
        )
    if split.label_path:
        split.issues = [issue for issue in split.issues if issue.kind != UNRECOGNIZED_LABELS]
        _handle_unlabeled_images(split)
    if options.aoi:
        _apply_aoi(split, options.aoi)
    return split


def _build_scene(labels: Annotations, image: Path | None, finder: ClassListFinder) -> Scene:
    """Build the scene of `image`, resolving class ids with `finder`.

    Errors are recorded as issues of `labels` instead of being raised.
    """
    objects = labels.to_ground_truth()
    try:
        has_class_ids = objects and labels.has_class_indices
        if has_class_ids and (class_list := finder.find_nearest(labels.file.parent)):
            objects = _resolve_class_ids(objects, labels, class_list)
        if objects and (image or labels.normalized):
            objects = replace(objects, polygons=_to_pixels(objects.polygons, labels, image))
    except InvalidFileError as error:
        labels.issues.append(error.issue)
    except UserError as error:
        labels.issues.append(DatasetIssue(UNREADABLE_IMAGE, str(error), image, fatal=True))
    name = image.stem if image else get_image_key(labels.image)
    dropped = dict(labels.drop_counts)
    return Scene(name, objects, labels.file, image, locations=labels.locations, dropped=dropped)


def _read_source(source: SplitSource, finder: ClassListFinder, options: ReadingOptions) -> Split:
    split = Split()
    images = _find_images(source, split.issues)
    if not images and options.require_images and source.listed_keys is None:
        return split
    if options.workers > 1:
        prefetch_headers(list(images.values()), options.workers)
    split.label_path, by_image = select_labels(source, images, options, split.issues, split.notes)
    split.formats.update(labels.format for labels in by_image.values() if labels.format)
    declared = {labels.file: labels.classes for labels in by_image.values() if labels.classes}
    split.declared_classes = list(dict.fromkeys(chain.from_iterable(declared.values())))
    if {"rsdd", "rolabelimg"} <= split.formats.keys() and not options.label_format:
        file = next(labels.file for labels in by_image.values() if labels.format == "rolabelimg")
        issue = DatasetIssue("two conventions", AMBIGUOUS_ROBNDBOX_MESSAGE, file, fatal=True)
        split.issues.append(issue)
    labels_only = not (images or options.require_images)
    for key in sorted(images.keys() | by_image.keys()):
        image, labels = images.get(key), by_image.get(key)
        if labels and (image or labels_only):
            split.files.append(_build_scene(labels, image, finder))
            split.issues += labels.issues
        elif labels:
            split.issues.append(_build_missing_image_issue(labels))
        elif image and not source.labeled_only:
            split.files.append(Scene(image.stem, None, None, image))
    missing = sorted((source.listed_keys or frozenset()) - images.keys() - by_image.keys())
    if missing and not labels_only:
        count = format_count(len(missing), "image")
        detail = f"it lists {count} not found: {format_name_list(missing, 3)}"
        split.issues.append(DatasetIssue("listed image missing", detail, source.path))
    return split


def _find_images(source: SplitSource, issues: list[DatasetIssue]) -> dict[str, Path]:
    images: dict[str, Path] = {}
    for path in source.list_images():
        key = get_image_key(path.name)
        if source.includes_key(key) and images.setdefault(key, path) != path:
            issues.append(build_name_conflict_issue(images[key], path))
    return images


def _partition_on_name_conflict(source: SplitSource) -> list[SplitSource]:
    """Return one source per subdirectory, if several labeled ones share an image name."""
    if not list(source.images) == list(source.labels) == [source.path] or source.listed_keys:
        return []
    children = [SplitSource(path, path, [path], [path]) for path in list_directory(source.path)[0]]
    pairs = [(child, child.get_image_keys()) for child in children]
    key_counts = Counter(key for _, keys in pairs for key in keys)
    shared_keys = {key for key, count in key_counts.items() if count > 1}
    if not shared_keys or key_counts.keys() != source.get_image_keys():
        return []
    conflicting = [child for child, keys in pairs if keys & shared_keys]
    if sum(bool(child.list_files(child.labels, tuple(PARSERS))) for child in conflicting) < 2:
        return []
    return [child for child, keys in pairs if keys]


def _concatenate_splits(splits: Sequence[Split], sources: Sequence[SplitSource]) -> Split:
    """Concatenate `splits`. A scene name that occurs twice is prefixed with its directory name."""
    name_counts, merged = Counter(scene.name for split in splits for scene in split.files), Split()
    for split, source in zip(splits, sources, strict=True):
        directory = source.images[0] if source.images and source.images[0].is_dir() else None
        for scene in split.files:
            is_ambiguous = name_counts[scene.name] > 1
            components = (directory or scene.files[0].parent).parts if is_ambiguous else ()
            prefix = [component for component in components if component != "images"][-1:]
            merged.files.append(replace(scene, name="_".join([*prefix, scene.name])))
        merged.label_path = merged.label_path or split.label_path
        merged.declared_classes = merged.declared_classes or split.declared_classes
        merged.formats += split.formats
        merged.issues += split.issues
        merged.notes += split.notes
    merged.files.sort(key=lambda scene: scene.name)
    by_name: dict[str, Scene] = {}
    for scene in merged.files:
        if (other := by_name.setdefault(scene.name, scene)) is not scene:
            merged.issues.append(build_name_conflict_issue(other.files[0], scene.files[0]))
    return merged


def _handle_unlabeled_images(split: Split) -> None:
    """Treat images without labels as background in a YOLO split, and warn about any others."""

    def is_background(scene: Scene) -> bool:
        return scene.objects is None and UNLABELED_DIRECTORY not in scene.files[0].parent.parts[-2:]

    if split.formats.keys() == {"yolo"} and (count := sum(map(is_background, split.files))):
        images = format_count(count, "image")
        split.notes.append(f"Background, as in Ultralytics: {images} with no label file.")
        for index, scene in enumerate(split.files):
            if is_background(scene):
                split.files[index] = replace(scene, objects=GroundTruth())
    unlabeled = [scene for scene in split.files if scene.objects is None]
    if len(unlabeled) < len(split.files):
        split.issues += [DatasetIssue(NO_LABEL, NO_LABEL_DETAIL, s.image) for s in unlabeled]


def _apply_aoi(split: Split, aoi: AreaOfInterest) -> None:
    scenes = []
    for scene in split.files:
        if scene.image is None:
            raise UserError(f"--aoi needs the images, and {scene.label_file} has none beside it")
        with open_raster(scene.image) as raster:
            if (area := aoi.to_pixel_area(raster)).area > 0:
                scenes.append(restrict_to_area(scene, area))
    if count := len(split.files) - len(scenes):
        if not scenes:
            images = format_name_list((scene.image for scene in split.files), 3)
            raise UserError(f"--aoi: {aoi.layer.file} covers none of {images}")
        split.notes.append(f"Skipping {format_count(count, 'image')} outside {aoi.layer.file}.")
    split.files = scenes


def _build_missing_image_issue(labels: Annotations) -> DatasetIssue:
    count = len(labels.locations) + labels.drop_counts.total()
    name = get_image_key(labels.image)
    detail = f"no image is named {name}, which drops {format_count(count, 'object')}"
    return DatasetIssue(NO_IMAGE, detail, labels.file, dropped_object_count=count)


def _resolve_class_ids(objects: GroundTruth, labels: Annotations, table: ClassList) -> GroundTruth:
    names = objects.names.tolist()
    for index, (class_id, location) in enumerate(zip(names, labels.locations, strict=True)):
        with labels.capture_errors(*location):
            if class_id not in table.names:
                raise ValueError(f"{table.file} has no name for the class {class_id}")
            names[index] = parse_class_name(table.names[class_id])
    return replace(objects, names=np.array(names))


def _to_pixels(polygons: np.ndarray, labels: Annotations, image: Path | None) -> np.ndarray:
    if image is None:
        raise InvalidFileError(labels.file, "YOLO labels are normalized, and need the image")
    if labels.normalized:
        return polygons * read_header(image)[:2]
    if 0 < np.abs(polygons).max() <= MAX_NORMALIZED_COORDINATE:
        raise InvalidFileError(labels.file, "its coordinates look normalized; expected pixels")
    if labels.size is None or labels.size == (header := read_header(image))[:2]:
        return polygons
    is_transposed = labels.size == (header.height, header.width)
    if is_transposed and header.orientation in TRANSPOSED_ORIENTATIONS:
        return _apply_exif_orientation(polygons, header)  # the labeling tool ignored it
    detail = (
        f"it declares an image of {labels.size[0]:g} x {labels.size[1]:g} pixels, but {image} has "
        f"{header.width} x {header.height}; its coordinates are used unchanged"
    )
    labels.issues.append(DatasetIssue("size differs", detail, labels.file))
    return polygons


def _apply_exif_orientation(polygons: np.ndarray, header: ImageHeader) -> np.ndarray:
    y, x = np.moveaxis(polygons, -1, 0)
    if header.orientation in (6, 7):
        x = header.width - x
    if header.orientation in (7, 8):
        y = header.height - y
    return np.stack([x, y], axis=-1)
