"""Image file names: the key that pairs an image with its labels, and a hint about videos."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from s2anet.datasets.images.decoding import VIDEO_SUFFIXES, build_unreadable_error
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.utils.filesystem import find_files

TRAILING_SUFFIXES = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))}){{1,2}}$", re.I)


def format_video_hint(search_paths: Iterable[Path]) -> str:
    """Return advice to append to a "no images" message if `search_paths` hold a video, else ""."""
    videos = find_files(search_paths, VIDEO_SUFFIXES)
    return f". {build_unreadable_error(videos[0])}" if videos else ""


def get_image_key(name: str) -> str:
    """Strip directories and image suffixes from `name`, for pairing an image with its labels."""
    return TRAILING_SUFFIXES.sub("", unicodedata.normalize("NFC", re.split(r"[/\\]", name)[-1]))
