"""The on-disk cache of tile images, which is filled on first use.

    <cache>/tiles-v2/<hash of a scene's path and settings>/<hash of its content>/<tile>.png

Only pixels are cached. Labels are tiled in every run, so they cannot go stale. The process that
holds a scene's lock writes to a temporary directory, and renames it when it is complete.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import shapely
from filelock import FileLock

from s2anet.datasets.images.area_of_interest import overlaps_area
from s2anet.datasets.images.io import read_image_size, write_image
from s2anet.datasets.images.routing import open_raster
from s2anet.datasets.images.scaling import resolve_raster_scaling
from s2anet.datasets.tiling.tile_reader import TileReader
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.structures.windows import Window
from s2anet.utils.cache import get_cache_root
from s2anet.utils.console import format_count, print_message, track_progress
from s2anet.utils.filesystem import hash_file

FORMAT_VERSION = 2  # increment it whenever the same file and settings give different pixels
SIDECAR_SUFFIXES = (".aux.xml", ".msk")  # GDAL's files for an image's nodata value and mask
MAX_THREADS = 8
MAX_PIXELS_IN_MEMORY = 1 << 31  # each thread holds a full scene


def get_tile_cache_directory() -> Path:
    """Return the cache's directory for the current `FORMAT_VERSION`."""
    return get_cache_root() / f"tiles-v{FORMAT_VERSION}"


class CachedScene:
    """The windows of one image, and the cache file of each.

    Args:
        image: The scene's image file.
        tiling: Determines the windows and their padding.
        scaling: The conversion to 8-bit BGR, or None to infer it from the image.
        area: The area of interest in pixels. Windows outside it are omitted.

    Attributes:
        windows_by_scale: The windows at each of `tiling.scales`.
        cached_windows: The ordered set of windows that need a file: all but the full image.
    """

    def __init__(
        self,
        image: Path,
        tiling: TilingPolicy,
        scaling: PixelScaling | None = None,
        area: shapely.Geometry | None = None,
    ) -> None:
        self.image, self.tiling, self.scaling = image, tiling, scaling
        width, height = read_image_size(image)
        self.pixel_count = width * height
        self.windows_by_scale = [
            [window for window in grid if overlaps_area(window, area)]
            for grid in tiling.plan_windows(width, height)
        ]
        windows, full_window = chain(*self.windows_by_scale), Window(0, 0, width, height)
        self.cached_windows = dict.fromkeys(window for window in windows if window != full_window)
        settings = image.resolve(), self.cached_windows, tiling.size, tuple(tiling.pad_value)
        key = _hash_repr((*settings, scaling) if scaling else settings)
        self._scene_directory = get_tile_cache_directory() / key
        self._content_hash = ""

    def get_tile_path(self, window: Window) -> Path:
        """Return the cache file of `window`, or the image itself if the window covers it."""
        if window not in self.cached_windows:
            return self.image
        return self._tile_directory / f"{window.scale}_{window.x}_{window.y}.png"

    def is_ready(self) -> bool:
        """Return whether every tile is cached."""
        # Testing the directory first leaves the hashing of a new scene to the writer threads.
        return all(
            self._scene_directory.exists() and self.get_tile_path(window).exists()
            for window in self.cached_windows
        )

    def read_tiles(self, windows: Iterable[Window]) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each of `windows` with its BGR tile, read from the source. Nodata is black."""
        with open_raster(self.image) as raster:
            scaling = resolve_raster_scaling(raster, self.scaling)
            reader = TileReader(raster, self.tiling, scaling)
            for window in windows:
                if (tile := reader.read_tile(window)) is None:
                    tile = reader.pad_tile(np.zeros((window.height, window.width, 3), "u1"), window)
                yield window, tile

    def write_tiles(self) -> None:
        """Write all tiles to the cache. Concurrent processes may call this for the same scene."""
        self._scene_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._scene_directory.with_suffix(".lock")):
            if self.is_ready():  # another process wrote them
                return
            for directory in filter(Path.is_dir, list(self._scene_directory.iterdir())):
                shutil.rmtree(directory, ignore_errors=True)  # stale or incomplete
            staging_directory = self._scene_directory / "partial"
            staging_directory.mkdir()
            for window, tile in self.read_tiles(self.cached_windows):
                write_image(staging_directory / self.get_tile_path(window).name, tile)
            staging_directory.rename(self._tile_directory)

    @property
    def _tile_directory(self) -> Path:
        # Before Python 3.12, cached_property would let only one thread hash at a time.
        self._content_hash = self._content_hash or self._hash_content()
        return self._scene_directory / self._content_hash

    def _hash_content(self) -> str:
        """Hash the image and its sidecars. The hash is stored, keyed by size, mtime and ctime.

        Copying can preserve a file's size and mtime, but not its ctime.
        """
        sidecars = (Path(f"{self.image}{suffix}") for suffix in SIDECAR_SUFFIXES)
        files = [self.image, *filter(Path.is_file, sidecars)]
        stats = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
        hash_path = self._scene_directory / f"{_hash_repr(stats)}.source"
        with suppress(OSError):
            if stored_hash := hash_path.read_text():  # empty while another process writes it
                return stored_hash
        content_hash = _hash_repr([hash_file(file) for file in files])
        with suppress(OSError):  # a read-only cache is still usable
            hash_path.write_text(content_hash)
        return content_hash


def fill_tile_cache(scenes: Sequence[CachedScene]) -> None:
    """Write the tiles of the `scenes` that are not cached yet, in parallel."""
    missing = [scene for scene in scenes if not scene.is_ready()]
    if not missing:
        return
    directory, count = get_tile_cache_directory(), format_count(len(missing), "scene")
    print_message(f"Cutting {count} into tiles, cached in {directory}")
    # OpenCV releases the GIL, so threads run in parallel.
    max_scenes = MAX_PIXELS_IN_MEMORY // max(scene.pixel_count for scene in missing)
    executor = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1, max_scenes))
    try:
        futures = [executor.submit(scene.write_tiles) for scene in missing]
        for future in track_progress(as_completed(futures), len(futures), "Tiling"):
            future.result()
    except OSError as error:
        hint = "Set S2ANET_CACHE to another directory."
        raise UserError(f"cannot write tiles to {directory}: {error.strerror}. {hint}") from error
    finally:
        executor.shutdown(cancel_futures=True)


def _hash_repr(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
