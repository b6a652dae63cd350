"""The fields of a TIFF header that decide whether OpenCV or GDAL reads the file."""

import logging
import struct
from pathlib import Path
from typing import NamedTuple

import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GEO_TAGS = (33550, 33922, 34264, 34735)  # pixel scale, tie points, transformation, geo keys
COLOR_SAMPLE_COUNTS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3}  # by photometric interpretation
ALPHA_SAMPLE_TYPES = (1, 2)  # values of the ExtraSamples tag

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it logs every unusual tag


class TiffHeader(NamedTuple):
    """A summary of the first page of a TIFF file."""

    pixel_count: int = 0
    bits: int = 0  # per sample
    is_opencv_compatible: bool = False  # OpenCV reads it without losing a band
    is_georeferenced: bool = False
    nodata: float | None = None
    plain_size: tuple[int, int] | None = None  # width and height, if it is uint8 and not rotated


def read_tiff_header(path: Path) -> TiffHeader | None:
    """Read the header of `path`. Return None if its content is not TIFF, whatever its suffix."""
    with path.open("rb") as file:
        if file.read(4) not in SIGNATURES:
            return None
        try:
            with tifffile.TiffFile(file, offset=0) as tiff:
                return _summarize_page(tiff.pages.first)
        except (LookupError, TypeError, ValueError, struct.error):
            return TiffHeader()  # selects GDAL, which either reads the file or reports the error


def _summarize_page(page: tifffile.TiffPage) -> TiffHeader:
    alpha_count = sum(sample in ALPHA_SAMPLE_TYPES for sample in page.extrasamples)
    is_color_only = page.samplesperpixel - alpha_count == COLOR_SAMPLE_COUNTS.get(page.photometric)
    is_interleaved = page.samplesperpixel == 1 or page.planarconfig == 1
    is_supported_layout = page.bitspersample <= 8 or (is_interleaved and not alpha_count)
    nodata = page.tags.valueof("GDAL_NODATA")
    is_upright = page.tags.valueof("Orientation", 1) == 1
    is_plain = page.bitspersample == 8 and page.sampleformat == 1 and is_upright
    return TiffHeader(
        pixel_count=page.imagewidth * page.imagelength,
        bits=page.bitspersample,
        is_opencv_compatible=is_color_only and is_supported_layout,
        is_georeferenced=any(tag in page.tags for tag in GEO_TAGS),
        nodata=None if nodata is None else float(nodata),
        plain_size=(page.imagewidth, page.imagelength) if is_plain else None,
    )
