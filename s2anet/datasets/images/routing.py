"""Opening of an image file with OpenCV or GDAL. No other module chooses between the two."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from s2anet.datasets.images.decoding import decode_image
from s2anet.datasets.images.georeference import Georeference
from s2anet.datasets.images.rasters import ArrayRaster, Raster
from s2anet.datasets.images.tiff_header import TiffHeader, read_tiff_header
from s2anet.errors import UserError

GDAL_DRIVERS = {".vrt": "VRT", ".jp2": "JP2OpenJPEG"}  # formats that only GDAL reads
MAX_DECODED_TIFF_PIXELS = 1 << 26  # a larger TIFF is read by window if rasterio is installed


class OpenCVRaster(ArrayRaster):
    """An image file that OpenCV decodes in full, and rotates by its EXIF orientation."""

    def __init__(self, path: Path, tiff: TiffHeader | None) -> None:
        self.bgr = np.atleast_3d(decode_image(path))  # one channel if the image is gray
        super().__init__(self.bgr[..., ::-1], str(path))
        self._path, self._tiff = path, tiff or TiffHeader()
        self.nodata = self._tiff.nodata

    def read_georeference(self) -> Georeference | None:
        if not (self._tiff.is_georeferenced or Path(f"{self._path}.aux.xml").exists()):
            return None
        with _open_with_gdal(self._path, None, f"the georeference of {self.name}") as stored:
            # The sizes differ if OpenCV has rotated the image, which invalidates the georeference.
            return stored.read_georeference() if stored.full_window == self.full_window else None


def open_raster(path: Path) -> Raster:
    """Open the image file `path`. OpenCV decodes it at once, and GDAL reads it by window."""
    driver, tiff = select_driver(path)
    return _open_with_gdal(path, driver, str(path)) if driver else OpenCVRaster(path, tiff)


def select_driver(path: Path) -> tuple[str | None, TiffHeader | None]:
    """Return the GDAL driver for `path` (None for OpenCV), and its header if it is a TIFF."""
    try:
        tiff = read_tiff_header(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if tiff is None:
        return GDAL_DRIVERS.get(path.suffix.lower()), None
    is_geodata = tiff.bits > 8 or tiff.is_georeferenced or tiff.nodata is not None
    is_large = tiff.pixel_count > MAX_DECODED_TIFF_PIXELS
    prefers_gdal = (is_geodata or is_large) and find_spec("rasterio")
    return "GTiff" if prefers_gdal or not tiff.is_opencv_compatible else None, tiff


def _open_with_gdal(path: Path, driver: str | None, description: str) -> Raster:
    if not find_spec("rasterio"):
        raise UserError(f"reading {description} needs rasterio: pip install 's2anet[geo]'")
    from s2anet.datasets.images.gdal_raster import GdalRaster  # rasterio is optional

    return GdalRaster(path, driver)
