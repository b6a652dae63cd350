"""Selects the directory or file that a split's labels are read from."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from s2anet.datasets.annotations.formats import PARSERS
from s2anet.datasets.discovery import label_files
from s2anet.datasets.discovery.layouts import LABEL_SUFFIXES, format_unpack_hint, is_coco_candidate
from s2anet.datasets.discovery.sources import ReadingOptions, SplitSource
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.map_layers import LAYER_SUFFIXES
from s2anet.errors import UserError
from s2anet.structures.issues import UNRECOGNIZED_LABELS, DatasetIssue
from s2anet.utils.console import format_name_list
from s2anet.utils.filesystem import list_directory


def select_labels(
    source: SplitSource,
    images: Mapping[str, Path],
    options: ReadingOptions,
    issues: list[DatasetIssue],
    notes: list[str],
) -> tuple[Path | None, label_files.LabelsByImage]:
    """Read the first label path of `source` that has labels for `images`.

    Paths are tried in descending order of the number of images that their file names match. Map
    layers are tried last, because an unrelated layer may be stored beside other labels. Messages
    for the user are appended to `issues` and `notes`.

    Returns:
        The path that was read, or None, and its annotations by image key.
    """
    paths = _list_candidates(source, options.label_folder)
    candidates = {path: source.list_files([path], tuple(PARSERS)) for path in paths}
    match_counts = {
        path: len(images.keys() & {get_image_key(file.stem) for file in files})
        for path, files in candidates.items()
    }
    read_files = partial(label_files.read_label_files, source, images, options)
    unmatched_files: list[Path] = []
    for path in sorted(paths, key=lambda path: -match_counts[path]):
        new_issues: list[DatasetIssue] = []
        by_image = read_files(candidates[path], new_issues)
        issues += new_issues
        has_error = any(issue.fatal for issue in new_issues)
        if has_error or images.keys() & by_image.keys() or (by_image and not images):
            alternatives = [
                other
                for other, files in candidates.items()
                if not (path.is_relative_to(other) or other.is_relative_to(path))
                and (match_counts[other] or any(map(is_coco_candidate, files)))
            ]
            for other in [other for other in alternatives if path.is_file() and other.is_file()]:
                if _merge_labels(by_image, read_files([other], issues)):
                    notes.append(f"Merging {other} into {path.name}.")
                    alternatives.remove(other)
            if alternatives:
                names = format_name_list(other.name for other in alternatives)
                notes.append(f"Reading {path}, not {names}; set label_folder to choose.")
            return path, by_image
        unmatched_files += [labels.file for labels in by_image.values()]

    base_directory = source.base_directory
    if not options.label_folder and base_directory.is_dir():
        paths += list_directory(base_directory)[1]
    if layers := list(dict.fromkeys(source.list_files(paths, LAYER_SUFFIXES))):
        is_shared = source.listed_keys is not None
        if by_image := label_files.read_map_labels(layers, images, options, issues, is_shared):
            return layers[0], by_image
    if unmatched_files:
        raise UserError(
            f"no label file in {unmatched_files[0].parent} has the name of an image in "
            f"{format_name_list(source.images)}: "
            f"compare {unmatched_files[0].name} and {min(images.values()).name}"
        )
    if source.labels != [base_directory] and (hint := format_unpack_hint(base_directory)):
        notes.append(f"No label files in {format_name_list(source.labels)}{hint}")
    issues += _check_unrecognized_files(source, paths, options)
    return None, {}


def _merge_labels(target: label_files.LabelsByImage, other: label_files.LabelsByImage) -> bool:
    """Merge `other` into `target` and return True, unless both label one class in one image."""
    shared_keys = target.keys() & other.keys()
    if not all(label_files.is_mergeable(target[key], other[key]) for key in shared_keys):
        return False
    for key, labels in other.items():
        if (first := target.setdefault(key, labels)) is not labels:
            first.merge_annotations(labels)
            first.classes = [*first.classes, *labels.classes]
    return True


def _check_unrecognized_files(
    source: SplitSource, paths: Sequence[Path], options: ReadingOptions
) -> list[DatasetIssue]:
    """Warn about the first file that may have labels. Not fatal: it may be image metadata."""
    for path in source.list_files(paths, LABEL_SUFFIXES):
        is_other_split = not source.includes_key(get_image_key(path.stem))
        is_aoi = options.aoi and path.samefile(options.aoi.layer.file)
        is_skipped = is_other_split or is_aoi or path.name.endswith(".aux.xml")
        if not (is_skipped or label_files.is_prose(path, options.encoding)):
            detail = "it may contain labels, but none could be read from it or from any other file"
            return [DatasetIssue(UNRECOGNIZED_LABELS, detail, path)]
    return []


def _list_candidates(source: SplitSource, label_folder: str | None) -> list[Path]:
    image_directories = (path for path in source.images if not path.is_file())
    defaults = list(dict.fromkeys([*source.labels, *image_directories]))
    if label_folder is None:
        return defaults
    configured = source.base_directory / label_folder
    for path in (configured / source.path.name, configured):
        if path.exists():
            return [path]
    if source.list_files(defaults, (*PARSERS, *LAYER_SUFFIXES)):
        available = format_name_list(source.labels)
        raise UserError(f"label_folder: {configured} does not exist; found {available}")
    return defaults
