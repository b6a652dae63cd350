"""The inputs of reading a split: its location on disk and the user's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from s2anet.datasets.documents import check_encoding
from s2anet.datasets.images.area_of_interest import AreaOfInterest
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.errors import check_choice
from s2anet.utils.filesystem import find_files, list_directory

LABEL_FORMATS = ("voc", "rsdd")  # the two formats that one file can match


@dataclass(frozen=True)
class SplitSource:
    """The location of one split.

    Attributes:
        path: The path that messages show.
        base_directory: The directory that `label_folder` is relative to.
        images: Image directories or files.
        labels: Candidate label directories or files, for `select_labels`.
        listed_keys: The keys of the split's images, if its paths also hold those of other splits.
        labeled_only: Whether the split has only the images that its label file lists.
        recursive: Whether subdirectories are searched.
        subsources: If there are any, each is paired separately, and the results are concatenated.
        yaml_file: The YOLO dataset file that defines the split.
    """

    path: Path
    base_directory: Path
    images: Sequence[Path]
    labels: Sequence[Path]
    listed_keys: frozenset[str] | None = None
    labeled_only: bool = False
    recursive: bool = True
    subsources: Sequence["SplitSource"] = ()
    yaml_file: Path | None = None

    def list_files(self, paths: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        """List the files with one of `suffixes` in `paths`, which are directories or files."""
        if not self.recursive:
            groups = (list_directory(path)[1] if path.is_dir() else [path] for path in paths)
            paths = [file for group in groups for file in group]
        return find_files(paths, suffixes)

    def list_images(self) -> list[Path]:
        """List the image files in `images`, regardless of `listed_keys`."""
        return self.list_files(self.images, IMAGE_SUFFIXES)

    def includes_key(self, key: str) -> bool:
        """Return whether `listed_keys`, unless it is None, has the image `key`."""
        return self.listed_keys is None or key in self.listed_keys

    def get_image_keys(self) -> set[str]:
        """Return the keys of `list_images`."""
        return {get_image_key(path.name) for path in self.list_images()}


Sources = dict[str, SplitSource]  # by split name


@dataclass(frozen=True)
class ReadingOptions:
    """The arguments of `DatasetIndex` that control how a split is read."""

    label_folder: str | None = None
    encoding: str | None = None
    label_format: str | None = None
    class_field: str | None = None
    aoi: AreaOfInterest | None = None
    require_images: bool = True
    workers: int = 1

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        check_choice("label_format", self.label_format, (None, *LABEL_FORMATS))
