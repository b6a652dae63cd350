"""Expansion of file and directory arguments into image files. It does not import torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from s2anet.datasets.images.file_names import format_video_hint
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.datasets.images.routing import GDAL_DRIVERS
from s2anet.errors import UserError
from s2anet.utils.filesystem import find_files

INPUT_SUFFIXES = tuple(dict.fromkeys([*IMAGE_SUFFIXES, *GDAL_DRIVERS]))


def find_images(paths: Sequence[str], show_dir: Path | None = None) -> list[Path]:
    """Return the image files at or under `paths`, without duplicates or previews in `show_dir`."""
    images: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist")
        for image in _search_directory(path, show_dir) if path.is_dir() else [path]:
            images.setdefault(os.path.normpath(image.absolute()), image)
    return list(images.values())


def _search_directory(directory: Path, show_dir: Path | None) -> list[Path]:
    images = find_files([directory], INPUT_SUFFIXES)
    if show_dir and directory.resolve() in show_dir.resolve().parents:
        images = [image for image in images if image.parent.resolve() != show_dir.resolve()]
    if not images:
        suffixes, hint = ", ".join(INPUT_SUFFIXES), format_video_hint([directory])
        raise UserError(f"{directory} contains no images: no {suffixes} file{hint}")
    return images
