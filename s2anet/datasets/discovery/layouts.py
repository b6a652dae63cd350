"""Recognizes a dataset's directory layout, and locates the images and labels of each split."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from s2anet.datasets import directory_names as naming
from s2anet.datasets.annotations.formats import PARSERS, cvat
from s2anet.datasets.discovery.sources import Sources, SplitSource
from s2anet.datasets.discovery.yolo_yaml import find_yaml_splits
from s2anet.datasets.documents import read_lines, read_text
from s2anet.datasets.images.decoding import build_unreadable_error, is_video
from s2anet.datasets.images.file_names import format_video_hint, get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.datasets.images.map_layers import LAYER_SUFFIXES
from s2anet.errors import UserError
from s2anet.structures.issues import InvalidFileError
from s2anet.utils import limits
from s2anet.utils.filesystem import find_files, list_directory

# Label formats that have no reader.
OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".parquet", ".kml", ".mat", ".pkl")
LABEL_SUFFIXES = (*PARSERS, *LAYER_SUFFIXES, *OTHER_SUFFIXES)
COCO_NAME_PATTERN = re.compile(rf"(?i)(?:.*[_.-])?({naming.SPLIT_WORDS})(?:\d{{4}})?(?:[_.-]\w+)?")


def find_splits(
    root: Path, encoding: str | None = None, depth: int = 0, yaml_file: Path | None = None
) -> Sources:
    """Return the splits in `root` by name. A dataset without splits has only `ROOT_SPLIT`.

    Args:
        root: The dataset's directory.
        encoding: The encoding of list files and YAML files, or None to detect it.
        depth: The recursion depth, in wrapper directories.
        yaml_file: The YOLO dataset file that the user named, if any.
    """
    if not root.is_dir():
        if is_video(root) and root.exists():
            raise build_unreadable_error(root)
        reason = "is a file, not a directory" if root.exists() else "does not exist"
        raise UserError(f"the data directory {root} {reason}")
    if yaml_splits := find_yaml_splits(root, yaml_file, encoding):
        return yaml_splits | _find_undeclared_splits(root, yaml_splits)
    directories, files = list_directory(root)
    for match_layout in (
        _match_sensor_directories,
        _match_split_directories,
        _match_image_subdirectories,
        _match_affixed_directories,
    ):
        if splits := match_layout(root, directories):
            return {name: _add_shared_labels(split, name, root) for name, split in splits.items()}
    # An archive often unpacks into one wrapper directory.
    is_wrapped = len(directories) == 1 and not naming.is_content_directory(directories[0])
    if is_wrapped and not _has_images(files) and depth < limits.DIRECTORY_DEPTH:
        splits = find_splits(directories[0], encoding, depth + 1)
        if naming.ROOT_SPLIT not in splits or not find_files(files, LABEL_SUFFIXES):
            return splits
    source = _build_source(root)
    if not find_files([*source.images, *source.labels], (*IMAGE_SUFFIXES, *PARSERS)):
        raise UserError(
            f"found no data in {root}: expected images and label files in it, or in its train/, "
            f"val/ and test/ directories{format_unpack_hint(root)}{format_video_hint([root])}"
        )
    splits = _match_list_files(root, source, encoding) or _match_coco_files(source)
    return splits or {naming.ROOT_SPLIT: source}


def find_unassigned_files(
    root: Path, sources: Collection[SplitSource], coco_keys: set[str]
) -> list[Path]:
    """Return the images and label files in `root` that belong to none of `sources`.

    `coco_keys` are the keys of the images in the splits that COCO files define.
    """
    assigned_keys, shared_paths = set(coco_keys), set()
    for source in sources:
        if not source.labeled_only:
            assigned_keys |= source.listed_keys or source.get_image_keys()
        if source.listed_keys:
            shared_paths |= set(source.labels) - {source.base_directory}
    leaves = [leaf for source in sources for leaf in source.subsources or [source]]
    # Pairing reads every file in these paths, and reports those without an image.
    paired_paths = {path for source in leaves if not source.listed_keys for path in source.labels}
    try:
        shared_paths.update(naming.select_label_directories(list_directory(root)[0]))
        labels = find_files(sorted(shared_paths), (".xml", ".txt"))
        unpaired = (path for path in labels if paired_paths.isdisjoint(path.parents))
        files = [*find_files([root], IMAGE_SUFFIXES), *filterfalse(_is_multi_image_file, unpaired)]
    except UserError:  # a directory outside the splits cannot be listed
        return []
    return [path for path in files if get_image_key(path.stem) not in assigned_keys]


def is_coco_candidate(path: Path) -> bool:
    """Return whether `path` looks like a COCO file. It is not parsed, as it may be very large."""
    try:
        return path.suffix.lower() == ".json" and '"file_name"' in read_text(path)
    except InvalidFileError:
        return True  # so that the reader reports the error


def format_unpack_hint(directory: Path) -> str:
    """Return a message suffix that names up to three ZIP archives in `directory`, or ""."""
    archives = [*sorted(directory.glob("*.zip")), *sorted(directory.glob("*/*.zip"))]
    return f"; unpack {', '.join(map(str, archives[:3]))}" if archives else ""


def _is_multi_image_file(path: Path) -> bool:
    """Return whether `path` is a CVAT file, a Label Studio file or a map layer."""
    if path.suffix.lower() != ".json":
        return path.name == cvat.FILE_NAME or path.suffix.lower() in LAYER_SUFFIXES
    try:
        return '"original_width"' in read_text(path)  # a Label Studio key
    except InvalidFileError:
        return False


def _build_source(directory: Path) -> SplitSource:
    if (directory / "FullDataSet").is_dir():  # HRSC2016
        directory = directory / "FullDataSet"
    directories, files = list_directory(directory)
    images = naming.select_image_directories(directories)
    labels = naming.select_label_directories(directories)
    if labels and images:
        labels += (file for file in files if is_coco_candidate(file) or _is_multi_image_file(file))
    return SplitSource(directory, directory, images or [directory], labels or [directory])


def _find_undeclared_splits(root: Path, yaml_splits: Sources) -> Sources:
    """Return the splits in `root` that the YAML file omits, such as a test split."""
    directories = list_directory(root)[0]
    declared_paths = [path for split in yaml_splits.values() for path in split.images]
    splits = _match_split_directories(root, directories)
    splits = splits or _match_image_subdirectories(root, directories)
    return {
        name: _add_shared_labels(split, name, root)
        for name, split in splits.items()
        if not any(naming.is_same_split(name, other) for other in yaml_splits)
        and not any(path.is_relative_to(split.path) for path in declared_paths)
    }


def _match_sensor_directories(root: Path, directories: Sequence[Path]) -> Sources:
    """Match DroneVehicle's train/trainimg and train/trainlabel. The suffix r marks infrared."""
    splits = {}
    for directory in filter(naming.is_split_directory, directories):
        for suffix, sensor in ("", ""), ("r", "-infrared"):
            images = directory / f"{directory.name}img{suffix}"
            labels = directory / f"{directory.name}label{suffix}"
            if images.is_dir():
                path = images if suffix else directory
                labels = labels if labels.is_dir() else images
                splits[directory.name + sensor] = SplitSource(path, directory, [images], [labels])
    return splits


def _match_split_directories(root: Path, directories: Sequence[Path]) -> Sources:
    """Match sibling train/ and val/ directories, with labels in them or in a shared directory."""
    if naming.select_image_directories(directories):
        return {}
    if (root / "FullDataSet").is_dir() and _find_list_files(root):
        return {}
    if len(directories) == 1 and not naming.is_split_directory(directories[0]):
        return {}
    return {path.name: _build_source(path) for path in directories if _is_split_candidate(path)}


def _match_image_subdirectories(root: Path, directories: Sequence[Path]) -> Sources:
    """Match images/train and images/val, each with a directory in labels/ or a COCO file."""
    for images in naming.select_image_directories(directories):
        children, files = list_directory(images)
        has_train = any(naming.is_same_split(path.name, "train") for path in children)
        has_splits = any(map(naming.is_split_directory, children)) and not _has_images(files)
        if (has_train or has_splits) and (len(children) > 1 or not _find_list_files(root)):
            return {path.name: SplitSource(path, root, [path], [path]) for path in children}
    return {}


def _match_affixed_directories(root: Path, directories: Sequence[Path]) -> Sources:
    """Match train_images/ and train_labels/, or images-val/ and labels-val/."""
    affixes = {path: naming.parse_split_affix(path) for path in directories}
    splits = {}
    for images in naming.select_image_directories(directories):
        if name := affixes[images]:
            labels = [path for path in directories if affixes[path] == name]
            splits[name] = SplitSource(images, root, [images], labels)
    return {} if len(splits) < 2 or _find_list_files(root) else splits


def _add_shared_labels(split: SplitSource, name: str, root: Path) -> SplitSource:
    """Add the label paths in `root` that are outside the directory of the split `name`."""
    directories, files = list_directory(root)
    shared = naming.select_label_directories(directories)
    named_files = _find_coco_files([root, *shared])
    coco_files = [path for other, path in named_files if naming.is_same_split(other, name)]
    children = [child for path in shared for child in list_directory(path)[0]]
    matches = [child for child in children if child.name == name]
    matches = matches or [child for child in children if naming.is_same_split(child.name, name)]
    normalized = naming.normalize_split_name(name)
    matches += [path for path in shared if naming.parse_split_affix(path) == normalized]
    if matches or coco_files:
        return replace(split, labels=[*matches, *coco_files, *split.labels])
    # Labels under another split's name belong to that split, even if the file names match.
    unaffixed = filterfalse(naming.parse_split_affix, shared)
    pooled = [p for p in unaffixed if not any(map(naming.is_split_directory, list_directory(p)[0]))]
    if normalized in ("train", "val"):
        pooled += [p for p in children if naming.normalize_split_name(p.name) == "trainval"]
    pooled += filter(_is_multi_image_file, files)
    if not pooled:
        return split
    keys = frozenset(split.get_image_keys())
    return replace(split, labels=[*split.labels, *pooled], listed_keys=keys)


def _match_list_files(root: Path, source: SplitSource, encoding: str | None) -> Sources:
    """Match files such as ImageSets/train.txt, which name one image of `source` per line."""
    splits, image_keys = {}, source.get_image_keys()
    for path in _find_list_files(root):
        lines = filter(None, map(str.strip, read_lines(path, encoding)))
        listed_keys = frozenset(_parse_list_line(line, image_keys) for line in lines)
        if listed_keys & image_keys and path.stem not in image_keys:
            splits[path.stem] = replace(source, path=path, listed_keys=listed_keys)
        elif listed_keys and path.parent != root:
            raise UserError(f"{path} names no image in {', '.join(map(str, source.images))}")
    return splits


def _parse_list_line(line: str, image_keys: set[str]) -> str:
    """Return the image key in `line`. A name may have spaces, or precede a label file's name."""
    line_key, field_key = get_image_key(line), get_image_key(line.split()[0])
    return field_key if line_key not in image_keys and field_key in image_keys else line_key


def _find_list_files(root: Path) -> list[Path]:
    directories, files = list_directory(root)
    for path in directories:
        if path.name.lower() == "imagesets":
            files = list_directory(path / "Main" if (path / "Main").is_dir() else path)[1] + files
    text_files = (path for path in files if path.suffix.lower() == ".txt")
    return [path for path in text_files if naming.SPLIT_PATTERN.fullmatch(path.stem)]


def _match_coco_files(source: SplitSource) -> Sources:
    """Match one image directory that annotations/train.json and val.json partition."""
    files_by_split = defaultdict(list)
    for name, path in _find_coco_files([source.base_directory, *source.labels]):
        files_by_split[name].append(path)
    if not files_by_split:
        return {}
    if source.get_image_keys() & {path.stem for path in find_files(source.labels, PARSERS)}:
        return {}  # the images have per-image label files
    return {
        name: replace(source, path=paths[0], labels=paths, labeled_only=len(files_by_split) > 1)
        for name, paths in files_by_split.items()
    }


def _find_coco_files(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return (split name, file) for each COCO file in the directories among `paths`."""
    directories = filter(Path.is_dir, dict.fromkeys(paths))
    files = [file for path in directories for file in list_directory(path)[1]]
    matches = ((COCO_NAME_PATTERN.fullmatch(file.stem), file) for file in files)
    return [(m[1].lower(), file) for m, file in matches if m and is_coco_candidate(file)]


def _is_split_candidate(directory: Path) -> bool:
    if naming.is_split_directory(directory):
        return True
    return bool(naming.select_image_directories(list_directory(directory)[0]))


def _has_images(files: Sequence[Path]) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in files)
