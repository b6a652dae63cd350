"""Resolves class ids to names, from a data.yaml or a classes.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from s2anet.datasets.directory_names import is_split_directory
from s2anet.datasets.discovery.yolo_yaml import select_yaml_files
from s2anet.datasets.documents import read_lines, read_yaml
from s2anet.structures.issues import InvalidFileError
from s2anet.utils.filesystem import list_directory

TEXT_LIST_NAMES = ("classes.txt", "classes.names", "obj.names")
MAX_ID_DIGITS = 4  # a longer number is a code, not a list index


class ClassList(NamedTuple):
    """The class names in `file`, by class id."""

    file: Path
    names: Mapping[str, object]


class ClassListFinder:
    """A cached lookup of the class list at or above a label directory.

    Args:
        root: The dataset's directory, where the upward search stops.
        yaml_file: If it has `names`, they apply to all labels.
        encoding: The encoding of the lists, or None to detect it.
    """

    def __init__(self, root: Path, yaml_file: Path | None, encoding: str | None) -> None:
        self._root, self._encoding = root, encoding
        self._override = _read_yaml_list(yaml_file, encoding) if yaml_file else None
        self._cache: dict[Path, ClassList | None] = {}

    def get_first_used(self) -> ClassList | None:
        """Return the list of `yaml_file`, or else the first one that `find_nearest` found."""
        return self._override or next(filter(None, self._cache.values()), None)

    def find_nearest(self, directory: Path) -> ClassList | None:
        """Return the list that applies to the label files in `directory`, or None."""
        if self._override:
            return self._override
        if directory not in self._cache:
            class_list = _read_class_list(directory, self._encoding)
            if class_list is None and self._root in directory.parents:
                class_list = self.find_nearest(directory.parent)
            elif class_list is None and is_split_directory(directory.absolute()):
                # The root is one split of a larger dataset.
                class_list = _read_class_list(directory.absolute().parent, self._encoding)
            self._cache[directory] = class_list
        return self._cache[directory]


def order_names_by_id(names: Mapping[str, object]) -> list[str]:
    """Return `names` as a list indexed by class id. An id without a name is its own name."""
    ids = [int(key) for key in names if key.isdecimal() and len(key) <= MAX_ID_DIGITS]
    ordered = (names.get(str(class_id)) for class_id in range(max(ids, default=-1) + 1))
    return [name if isinstance(name, str) and name else str(i) for i, name in enumerate(ordered)]


def _read_class_list(directory: Path, encoding: str | None) -> ClassList | None:
    files = list_directory(directory)[1]
    for path in select_yaml_files(files):
        if class_list := _read_yaml_list(path, encoding):
            return class_list
    for path in files:
        if path.name.lower() in TEXT_LIST_NAMES:
            lines = read_lines(path, encoding)
            return ClassList(path, _assign_ids([line for line in lines if line.strip()]))
    return None


def _read_yaml_list(path: Path, encoding: str | None) -> ClassList | None:
    content = read_yaml(path, encoding)
    if not isinstance(content, dict) or not (names := content.get("names")):
        return None
    if not isinstance(names, list | dict):
        expected = "a list or a mapping of id to name"
        raise InvalidFileError(path, f"its names must be {expected}, got {type(names).__name__}")
    return ClassList(path, names if isinstance(names, dict) else _assign_ids(names))


def _assign_ids(names: list[str]) -> dict[str, str]:
    return {str(class_id): name for class_id, name in enumerate(names)}
