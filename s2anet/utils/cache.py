"""The cache directory, and the files in it that s2anet wrote."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

HASH = "[0-9a-f]{20}"
# $S2ANET_CACHE may hold unrelated files, so a cached file is identified by its full relative path.
CACHE_FILE_PATTERNS = {
    "tiles-v[0-9]": re.compile(rf"{HASH}(\.lock|/{HASH}\.source|/({HASH}|partial)/[-\d._e]+\.png)"),
    "weights": re.compile(r"s2anet-[\w-]+\.(pth|lock)"),
    "kernels": re.compile(rf"{HASH}/(libs2anet_cuda\.\w+|build\.log|tmp\w{{8}}/[^/]+)"),
}


def get_cache_root() -> Path:
    """Return $S2ANET_CACHE, or else the platform's cache directory for s2anet."""
    root = os.environ.get("S2ANET_CACHE") or platformdirs.user_cache_dir("s2anet")
    return Path(root).expanduser()


def list_cached_files() -> dict[str, list[Path]]:
    """Return the cached files by subdirectory, such as "kernels". Symlinks are not followed."""
    cached_files: dict[str, list[Path]] = defaultdict(list)
    for directory_glob, file_pattern in CACHE_FILE_PATTERNS.items():
        for subdirectory in sorted(get_cache_root().glob(directory_glob)):
            for directory, _, names in os.walk(subdirectory):
                cached_files[subdirectory.name] += [
                    path
                    for path in (Path(directory, name) for name in names)
                    if file_pattern.fullmatch(path.relative_to(subdirectory).as_posix())
                ]
    return {name: paths for name, paths in cached_files.items() if paths}


def remove_cached_files(paths: Iterable[Path]) -> None:
    """Delete the cached files at `paths`, and the directories that become empty."""
    root, directories = get_cache_root(), set[Path]()
    for path in paths:
        path.unlink(missing_ok=True)
        directories.update(path.relative_to(root).parents[:-1])
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # not empty
            (root / directory).rmdir()
