"""Reading and writing of full images, as (H, W, 3) uint8 BGR like mmdet's pipelines."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from s2anet.datasets.images.decoding import ImageHeader, check_image_size, read_pillow_header
from s2anet.datasets.images.routing import OpenCVRaster, open_raster, select_driver
from s2anet.datasets.images.scaling import estimate_scaling, read_bgr
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.utils.parallel import map_in_workers

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".jp2", ".pgm", ".ppm"),
)
HEADER_CACHE_SIZE = 100_000

CacheKey = tuple[str, int, int, int]  # path, inode, size and ctime
_header_cache: dict[CacheKey, ImageHeader] = {}  # a command reads each header several times


def read_header(path: Path) -> ImageHeader:
    """Return the cached header of the image `path`, without decoding its pixels where possible."""
    if (header := _header_cache.get(key := _get_cache_key(path))) is None:
        if len(_header_cache) >= HEADER_CACHE_SIZE:
            _header_cache.clear()
        header = _header_cache[key] = _read_uncached_header(path)
    check_image_size(path, header.width, header.height)
    return header


def prefetch_headers(paths: Sequence[Path], workers: int) -> None:
    """Cache the headers of `paths` using `workers` processes. `read_header` reports any errors."""
    entries = map_in_workers(_try_read_header, paths[:HEADER_CACHE_SIZE], workers)
    _header_cache.update(filter(None, entries))


def _try_read_header(path: Path) -> tuple[CacheKey, ImageHeader] | None:
    try:
        return _get_cache_key(path), _read_uncached_header(path)
    except UserError:
        return None


def _get_cache_key(path: Path) -> CacheKey:
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    return str(path), status.st_ino, status.st_size, status.st_ctime_ns


def _read_uncached_header(path: Path) -> ImageHeader:
    driver, tiff = select_driver(path)
    if driver is None and tiff and tiff.plain_size:
        return ImageHeader(*tiff.plain_size, is_high_depth=False, is_plain=True)
    if driver is None and (tiff is None or tiff.bits <= 8):  # Pillow fails on many deeper TIFFs
        return read_pillow_header(path)
    with open_raster(path) as raster:
        return ImageHeader(raster.width, raster.height, raster.dtype != np.uint8, raster.is_plain)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the image `path`, in pixels."""
    return read_header(path)[:2]


def read_image(path: Path, scaling: PixelScaling | None = None) -> np.ndarray:
    """Read the image `path` as (H, W, 3) uint8 BGR.

    An image that is not 8-bit needs a `scaling`. If that has no range, the range is estimated.
    """
    with open_raster(path) as raster:
        check_image_size(path, raster.width, raster.height)
        if scaling is None and raster.dtype != np.uint8:
            raise build_high_depth_error(path)
        if scaling is None and isinstance(raster, OpenCVRaster) and raster.nodata is None:
            return raster.bgr if raster.count == 3 else cv2.cvtColor(raster.bgr, cv2.COLOR_GRAY2BGR)
        scaling = estimate_scaling([raster], scaling)
        pixels = np.empty((raster.height, raster.width, 3), dtype=np.uint8)
        for chunk in raster.iter_chunks():  # the raw values may be many times larger than the BGR
            chunk.slice_image(pixels)[:] = read_bgr(raster, scaling, chunk)
        return pixels


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write gray or BGR `pixels` to `path`, in the format that its suffix names."""
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())


def build_high_depth_error(path: Path) -> UserError:
    """Build the error for an image `path` that is not 8-bit, when no range is configured."""
    return UserError(
        f"{path} has more than 8 bits per channel, unlike the training images; set pixels.range to "
        "the values that map to 0 and 255"
    )
