"""Size limits on input files. Each is far above real use, and is checked before parsing."""

import zipfile
from contextlib import suppress
from pathlib import Path

from s2anet.errors import UserError

MB = 1 << 20
GB = 1 << 30

FILES = 5_000_000  # in a directory
DIRECTORY_DEPTH = 32

IMAGE_BYTES = 4 * GB  # of a file that is decoded at once
PIXELS = 1 << 30  # OpenCV's limit; DOTA 2.0's largest scene has about three quarters of it
RASTER_SIDE = 1_000_000  # pixels, of an image that is read by window

LABEL_BYTES = 64 * MB
LABEL_BYTES_BY_SUFFIX = {".json": 2 * GB, ".yaml": MB, ".yml": MB}
LINES = 1_000_000  # in a text file of labels or names
LINE_LENGTH = 100_000
XML_TAGS = 5_000_000
XML_DEPTH = 64
OBJECTS = 200_000  # in one image; DOTA's crowded scenes have thousands

MODEL_BYTES = 16 * GB  # of a checkpoint or an export; ResNet-101's checkpoints have 0.5 GB

RESULT_BYTES = 4 * GB  # of one run: some 50 million detections
RESULT_FILES = 2_000
ZIP_RATIO = 50  # real results unpack to 2 or 3 times their size
SMALL_ZIP_BYTES = 8 * MB  # unpacked; this much is read at any ratio


def check_model_size(path: Path) -> None:
    """Raise `UserError` if the model at `path` is missing, or unpacks to over `MODEL_BYTES`."""
    if not path.is_file():
        raise UserError(f"the model {path} does not exist")
    size = path.stat().st_size
    # torch's files are zips. Any other defect is reported by the file's reader.
    with (
        suppress(zipfile.BadZipFile, NotImplementedError, OSError, ValueError),
        zipfile.ZipFile(path) as archive,
    ):
        size = sum(member.file_size for member in archive.infolist())
    if size > MODEL_BYTES:
        raise UserError(
            f"{path} holds {size // MB:,} MB, over the limit of "
            f"{MODEL_BYTES // MB:,} MB for a model; save its state_dict alone"
        )
