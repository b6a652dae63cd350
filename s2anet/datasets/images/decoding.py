"""Decoding of image files with OpenCV, header reading with Pillow, and corruption checks."""

import re
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from s2anet.errors import UserError
from s2anet.utils import limits

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".3gp", ".mjpg", ".mjpeg"),
)
JPEG_START = b"\xff\xd8"
# libjpeg's messages. Extraneous bytes may mean a zeroed tail, but some cameras pad intact files.
JPEG_DATA_LOSS = re.compile("premature end of data|bad (Huffman|arithmetic) code|instead of RST")
JPEG_LENGTH_MISMATCH = re.compile(r"\d\d extraneous bytes|Premature end of JPEG")
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_pillow_limit_lock = threading.Lock()


class CorruptImageWarning(UserWarning):
    """A warning that an image was decoded, but some of its pixels may be wrong."""


class ImageHeader(NamedTuple):
    """The size and pixel format of an image after decoding, and so after any EXIF rotation."""

    width: int
    height: int
    is_high_depth: bool  # its values are not 8-bit
    is_plain: bool  # 8-bit gray or color
    orientation: int = 1  # the EXIF orientation that decoding applies


def read_pillow_header(path: Path) -> ImageHeader:
    """Read the header of the image file `path` with Pillow, without decoding its pixels."""
    with _pillow_limit_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about damaged EXIF data
        # Pillow refuses to open images far smaller than ordinary satellite scenes.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with Image.open(path) as image:
                # A 16-bit color PNG has the mode "RGB". Only the decoder arguments show its depth.
                high_depth = image.mode.startswith(("I", "F")) or ";16B" in str(image.tile)
                # The PNG override of getexif decodes all pixels. A TIFF's size is already rotated.
                orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
                is_transposed = orientation in TRANSPOSED_ORIENTATIONS and image.format != "TIFF"
                width, height = image.size[::-1] if is_transposed else image.size
        except (OSError, ValueError, SyntaxError):
            raise build_unreadable_error(path) from None
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    return ImageHeader(width, height, high_depth, not high_depth, orientation)


def check_image_size(path: Path, width: int, height: int) -> None:
    """Raise a `UserError` if the `width` x `height` image `path` is too large to read in full."""
    if width * height > limits.PIXELS:
        raise UserError(
            f"{path} has {width} x {height} pixels; the limit is {limits.PIXELS:,} for an image "
            "that is read in full. Split the image; predict also accepts it as a GeoTIFF"
        )


def decode_image(path: Path) -> np.ndarray:
    """Decode the file `path` to (H, W) gray or (H, W, 3) BGR pixels, at its stored bit depth."""
    size_error = UserError(f"{path} is too large to decode in full; convert it to a GeoTIFF")
    if is_video(path):
        raise build_unreadable_error(path)
    if path.stat().st_size > limits.IMAGE_BYTES:
        raise size_error
    encoded = np.fromfile(path, dtype=np.uint8)  # cv2.imread fails on some file names
    try:
        pixels = cv2.imdecode(encoded, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            check_image_size(path, *read_pillow_header(path)[:2])
            raise size_error from None
        pixels = None
    if pixels is None:
        raise build_unreadable_error(path)
    if encoded[:2].tobytes() == JPEG_START:
        _check_jpeg(path, encoded)
    return pixels


def _check_jpeg(path: Path, encoded: np.ndarray) -> None:
    """Detect missing data, which OpenCV fills in silently, with a fast decode at 1/8 scale."""
    try:
        simplejpeg.decode_jpeg(encoded, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if JPEG_DATA_LOSS.search(str(error)):
            raise UserError(f"{path} is damaged ({error}); replace or remove it") from None
        if JPEG_LENGTH_MISMATCH.search(str(error)):
            message = f"{path} may be damaged ({error}); inspect it, and replace it if so"
            warnings.warn(message, CorruptImageWarning, stacklevel=1)


def is_video(path: Path) -> bool:
    """Return whether `path` has the suffix of a video file."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def build_unreadable_error(path: Path) -> UserError:
    """Build the error for a file `path` that cannot be decoded, with advice for a video."""
    if is_video(path):
        return UserError(
            f"{path} is a video; save its frames as images with: ffmpeg -i VIDEO DIRECTORY/%06d.jpg"
        )
    return UserError(f"cannot read {path}: it is damaged, or not an image; replace or remove it")
