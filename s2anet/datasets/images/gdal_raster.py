"""GeoTIFF, COG and VRT files, through rasterio."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from s2anet.datasets.images.georeference import Georeference
from s2anet.datasets.images.rasters import CHUNK_SIDE, Raster, select_bands
from s2anet.errors import UserError
from s2anet.structures.windows import Window
from s2anet.utils import limits

CACHE_BYTES = 32 << 20  # by default, GDAL fills 5% of the machine's memory with decoded blocks
READ_AHEAD_BYTES = 32 << 20
RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
PALETTE_INDEX_DTYPES = ("uint8", "uint16")


class GdalRaster(Raster):
    """A raster that GDAL reads by window. It is not thread-safe. A palette is expanded to RGB."""

    def __init__(self, path: Path, driver: str | None) -> None:
        self.name = str(path)
        with self._use_gdal(), warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            # An absolute path cannot be mistaken for a URL or a connection string.
            self._file = file = rasterio.open(path.absolute(), driver=driver)
        if len(set(file.dtypes)) != 1 or "complex" in file.dtypes[0]:
            file.close()
            raise UserError(f"{path} needs bands of one real type, got {', '.join(file.dtypes)}")
        if max(file.shape) > limits.RASTER_SIDE:
            file.close()
            raise UserError(
                f"{path} has {file.width} x {file.height} pixels; the limit is "
                f"{limits.RASTER_SIDE:,} per side. Split the image"
            )
        self.width, self.height, self.count = file.width, file.height, file.count
        self.dtype, self.nodata = np.dtype(file.dtypes[0]), file.nodata
        self._palette = self._read_palette()
        if self._palette is not None:
            self.count, self.dtype, self.nodata = 3, self._palette.dtype, None
        self.mask_is_alpha = MaskFlags.alpha in file.mask_flag_enums[0]
        self._is_striped = file.block_shapes[0][1] == self.width
        self._read_ahead: tuple[Window, Sequence[int], np.ndarray] | None = None

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._read_ahead = None

    @property
    def color_bands(self) -> tuple[int, ...]:
        interpretations = self._file.colorinterp
        if all(color in interpretations for color in RGB):
            return tuple(interpretations.index(color) + 1 for color in RGB)
        return super().color_bands

    @property
    def is_plain(self) -> bool:
        has_alpha = self._file.colorinterp[-1] == ColorInterp.alpha
        return self.dtype == np.uint8 and self.count - has_alpha in (1, 3)

    @property
    def chunk_size(self) -> tuple[int, int]:
        if self._is_striped:
            return self.width, math.ceil(CHUNK_SIDE**2 / self.width)
        return super().chunk_size

    def read(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        if not self._is_striped or window.width == self.width:
            return self._read_window(window, bands)
        # A strip is decoded at the full image width, so read ahead to serve several tiles.
        x, y, width, height, _ = window
        if not self._is_buffered(window, bands):
            columns = READ_AHEAD_BYTES // (height * len(bands) * self.dtype.itemsize)
            span = Window(x, y, min(max(width, columns), self.width - x), height)
            self._read_ahead = None
            self._read_ahead = span, bands, self._read_window(span, bands)
        assert self._read_ahead is not None
        span, _, pixels = self._read_ahead
        return pixels[:, x - span.x : x - span.x + width].copy()

    def read_mask(self, window: Window) -> np.ndarray | None:
        flags = self._file.mask_flag_enums[0]
        nodata_in_palette = self._palette is not None and MaskFlags.nodata in flags
        if MaskFlags.per_dataset not in flags and not nodata_in_palette:
            return None
        with self._use_gdal():
            return self._file.read_masks(1, window=rasterio.windows.Window(*window[:4])) > 0

    def read_georeference(self) -> Georeference | None:
        return Georeference.from_dataset(self._file)

    def _is_buffered(self, window: Window, bands: Sequence[int]) -> bool:
        if self._read_ahead is None:
            return False
        span, span_bands, _ = self._read_ahead
        same_rows = (span.y, span.height, span_bands) == (window.y, window.height, bands)
        return same_rows and span.x <= window.x <= span.x + span.width - window.width

    def _read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        gdal_window = rasterio.windows.Window(*window[:4])
        with self._use_gdal():
            if self._palette is not None:
                return select_bands(self._palette[self._file.read(1, window=gdal_window)], bands)
            pixels = np.empty((window.height, window.width, len(bands)), self.dtype)
            self._file.read(list(bands), window=gdal_window, out=pixels.transpose(2, 0, 1))
            return pixels

    def _read_palette(self) -> np.ndarray | None:
        has_palette = self._file.colorinterp[0] == ColorInterp.palette
        if not has_palette or self.dtype.name not in PALETTE_INDEX_DTYPES:
            return None
        palette = np.zeros((np.iinfo(self.dtype).max + 1, 3), dtype=np.uint8)
        for index, color in self._file.colormap(1).items():
            palette[index] = color[:3]
        return palette

    @contextmanager
    def _use_gdal(self) -> Iterator[None]:
        """Limit GDAL's block cache, and convert rasterio's errors to `UserError`."""
        options = {} if "GDAL_CACHEMAX" in os.environ else {"GDAL_CACHEMAX": CACHE_BYTES}
        try:
            with rasterio.Env(**options):
                yield
        except RasterioError as error:
            raise UserError(f"cannot read {self.name}: {error.__cause__ or error}") from None
        except UnicodeEncodeError:
            raise UserError(f"cannot read {self.name}: GDAL needs a path in UTF-8") from None
