"""The interface for reading images of any size, bit depth and band count by window."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from s2anet.datasets.images.georeference import Georeference
from s2anet.errors import UserError
from s2anet.structures.windows import Window

CHUNK_SIDE = 1024
SAMPLE_PIXELS = 1 << 19


class Raster(AbstractContextManager["Raster"], ABC):
    """An open image. Bands start at 1, as in GDAL, and a color image's are red, green and blue."""

    name: str  # for error messages
    width: int
    height: int
    count: int  # of bands
    dtype: np.dtype
    nodata: float | None = None
    mask_is_alpha = False  # GDAL treats a fourth 8-bit band as alpha, even if it is infrared

    @abstractmethod
    def read(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Read the (H, W, len(bands)) values of `window`, which has scale 1 and is in bounds."""

    def read_mask(self, window: Window) -> np.ndarray | None:
        """Read the (H, W) valid-data mask of `window`, or None without a mask or an alpha band."""
        return None

    def read_georeference(self) -> Georeference | None:
        """Read the image's georeference, or return None if it has none."""
        return None

    def __exit__(self, *exception: object) -> None:
        return None

    @property
    def full_window(self) -> Window:
        """The window that covers the image."""
        return Window(0, 0, self.width, self.height)

    @property
    def color_bands(self) -> tuple[int, ...]:
        """The default selection of bands: three for color, or one for gray."""
        return (1, 2, 3) if self.count >= 3 else (1,)

    @property
    def is_plain(self) -> bool:
        """Whether the image is 8-bit gray or color, and so needs no band selection or range."""
        return self.dtype == np.uint8 and self.count in (1, 3)

    @property
    def chunk_size(self) -> tuple[int, int]:
        """The width and height of the windows of `iter_chunks`."""
        return CHUNK_SIDE, CHUNK_SIDE

    def iter_chunks(self) -> Iterator[Window]:
        """Yield disjoint windows of bounded area that cover the image, in storage order."""
        width, height = self.chunk_size
        for y in range(0, self.height, height):
            for x in range(0, self.width, width):
                yield Window(x, y, min(width, self.width - x), min(height, self.height - y))

    def sample_pixels(self, bands: Sequence[int], limit: int = SAMPLE_PIXELS) -> np.ndarray:
        """Return the (n, len(bands)) unmasked values on a regular grid of about `limit` pixels."""
        step = math.ceil(math.sqrt(self.width * self.height / limit))
        samples = []
        for chunk in self.iter_chunks():
            grid = np.s_[-chunk.y % step :: step, -chunk.x % step :: step]
            values, mask = self.read(chunk, bands)[grid], self.read_mask(chunk)
            is_valid = np.ones(values.shape[:2], dtype=bool) if mask is None else mask[grid]
            samples.append(values[is_valid])  # a copy, so that the chunk can be freed
        return np.concatenate(samples)


class ArrayRaster(Raster):
    """A raster over an (H, W) or (H, W, bands) array. A memory-mapped one is read by window."""

    def __init__(self, pixels: np.ndarray, name: str = "the array") -> None:
        if pixels.ndim not in (2, 3) or pixels.size == 0 or pixels.dtype.kind not in "uif":
            raise UserError(
                f"{name} must be numeric with shape (height, width) or (height, width, bands), "
                f"got {pixels.dtype} with shape {pixels.shape}"
            )
        self.name, self.dtype, self._pixels = name, pixels.dtype, np.atleast_3d(pixels)
        self.height, self.width, self.count = self._pixels.shape

    def read(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        return select_bands(np.asarray(window.slice_image(self._pixels)), bands)

    def read_mask(self, window: Window) -> np.ndarray | None:
        if not np.ma.isMaskedArray(self._pixels):
            return None
        is_masked = np.ma.getmaskarray(window.slice_image(self._pixels))
        return ~np.asarray(is_masked.all(axis=2))


def select_bands(pixels: np.ndarray, bands: Sequence[int]) -> np.ndarray:
    """Select `bands`, which start at 1, from the last axis of `pixels`."""
    if list(bands) == list(range(1, len(bands) + 1)):
        return pixels[..., : len(bands)]  # no copy
    return pixels[..., [band - 1 for band in bands]]
