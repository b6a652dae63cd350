"""Finds the splits that a YOLO data.yaml defines, following Ultralytics' conventions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from s2anet.datasets import directory_names
from s2anet.datasets.annotations.formats.yolo import UNLABELED_DIRECTORY
from s2anet.datasets.discovery.sources import Sources, SplitSource
from s2anet.datasets.documents import read_lines, read_yaml
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.structures.issues import InvalidFileError
from s2anet.utils.filesystem import find_files, list_directory

YAML_SUFFIXES = (".yaml", ".yml")
NULL_VALUES = ("", "null", "~", None)


def find_yaml_splits(root: Path, yaml_file: Path | None, encoding: str | None) -> Sources:
    """Return the splits that `yaml_file`, or else a YAML file in `root`, defines.

    The result is empty if no file has a training path that exists, as after moving the images.
    """
    for file in [yaml_file] if yaml_file else select_yaml_files(list_directory(root)[1]):
        try:
            content = read_yaml(file, encoding)
        except InvalidFileError:  # `ClassListFinder` reports it, if the labels need class names
            continue
        if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
            continue
        if "kpt_shape" in content:
            raise InvalidFileError(file, "it describes keypoints, and not rotated boxes")
        content.setdefault("val", content.get("validation"))
        for base in _iter_base_directories(file, content.get("path"), is_explicit=bool(yaml_file)):
            if any(map(Path.exists, _resolve_paths(file, content, "train", base))):
                return _build_splits(file, content, base, encoding)
    return {}


def select_yaml_files(files: Sequence[Path]) -> list[Path]:
    """Return the YAML files among `files`, with data.yaml first."""
    yaml_files = (path for path in files if path.suffix.lower() in YAML_SUFFIXES)
    return sorted(yaml_files, key=lambda path: path.stem != "data")


def _iter_base_directories(file: Path, path_entry: Any, is_explicit: bool) -> Iterator[Path]:
    """Yield the directories that the split paths in `file` may be relative to.

    A relative `path` entry starts from the working directory or from a directory of datasets.
    """
    if not is_explicit:  # the user named this directory, which may be a copy
        yield file.parent
    if isinstance(path_entry, str) and path_entry not in NULL_VALUES:
        path = Path(path_entry).expanduser()
        yield from (path, file.parent / path, file.absolute().parent.parent / path)
    yield file.parent


def _resolve_paths(file: Path, content: dict[str, Any], role: str, base: Path) -> list[Path]:
    value = content.get(role)
    entries = value if isinstance(value, list) else [] if value in NULL_VALUES else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise InvalidFileError(file, f"its {role} must be a path or a list of paths")
    paths = []
    for entry in entries:
        # Roboflow writes ../train/images for a directory beside the file.
        fallback = base / entry.replace("\\", "/").removeprefix("../")
        paths.append(base / entry if (base / entry).exists() else fallback)
    return paths


def _build_splits(file: Path, content: dict[str, Any], base: Path, encoding: str | None) -> Sources:
    by_role = {role: _resolve_paths(file, content, role, base) for role in ("train", "test", "val")}
    splits, used_paths = {}, []
    for role, paths in by_role.items():
        missing = [path for path in paths if not path.exists()]
        # Exporters list splits that do not exist, and repeat one directory for several roles.
        if missing == paths or paths in used_paths:
            continue
        if missing:
            raise InvalidFileError(file, f"its {role} names {missing[0]}, which does not exist")
        used_paths.append(paths)
        split_path = paths[0].parent if paths[0].name == "images" else paths[0]
        split_name = directory_names.normalize_split_name(split_path.stem)
        name = split_path.stem if split_name in directory_names.SPLIT_NAMES_BY_ROLE[role] else role
        subdirectory = directory_names.ROOT_SPLIT if split_path == base else name
        unlabeled = base / UNLABELED_DIRECTORY / subdirectory
        paths = [*paths, unlabeled] if unlabeled.is_dir() else paths
        subsources = [source for path in paths for source in _iter_subsources(path, base, encoding)]
        images = [image for source in subsources for image in source.images]
        splits[name] = SplitSource(
            split_path, base, images, [], recursive=False, subsources=subsources, yaml_file=file
        )
    if len(splits) == 1 and (source := next(iter(splits.values()))).path == base:
        return {directory_names.ROOT_SPLIT: source}
    return dict(sorted(splits.items()))


def _iter_subsources(path: Path, base: Path, encoding: str | None) -> Iterator[SplitSource]:
    """Yield one source per image directory in `path`, as each has a parallel label directory."""
    is_list = not path.is_dir()
    files = _read_list(path, base, encoding) if is_list else find_files([path], IMAGE_SUFFIXES)
    images_by_directory = defaultdict(list)
    for file in files:
        images_by_directory[file.parent].append(file)
    for directory, images in images_by_directory.items():
        base_directory = directory.parent if directory.name == "images" else base
        labels = _find_label_directories(directory)
        if is_list:
            keys = frozenset(get_image_key(image.name) for image in images)
            existing = list(filter(Path.exists, images))
            yield SplitSource(path, base_directory, existing, labels, keys, recursive=False)
        else:
            yield SplitSource(directory, base_directory, [directory], labels, recursive=False)


def _read_list(file: Path, base: Path, encoding: str | None) -> list[Path]:
    images = []
    for line in read_lines(file, encoding):
        entry = line.strip().replace("\\", "/")
        if entry.lower().endswith(IMAGE_SUFFIXES):
            parents = [file.parent] if entry.startswith("./") else [Path(), file.parent, base]
            candidates = (parent / entry for parent in parents)
            images.append(next(filter(Path.exists, candidates), file.parent / entry))
    if not any(map(Path.exists, images)):
        raise InvalidFileError(file, "none of the images that it lists exists")
    return images


def _find_label_directories(image_directory: Path) -> Sequence[Path]:
    """Replace the last "images" in the path with "labels". The fallback is `image_directory`."""
    components = list(image_directory.parts)
    if "images" not in components:
        return [image_directory]
    index = len(components) - 1 - components[::-1].index("images")
    parent, tail = Path(*components[:index]), components[index + 1 :]
    children = list_directory(parent)[0] if parent.is_dir() else []
    siblings = directory_names.select_label_directories(children)
    paths = [directory.joinpath(*tail) for directory in (parent / "labels", *siblings)]
    return [path for path in dict.fromkeys(paths) if path.is_dir()] or [image_directory]
