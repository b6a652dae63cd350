"""Decoded tiles in one memory-mapped file, which a node's ranks, workers and threads share."""

import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

MAX_FRACTION = 0.5  # of free disk space and of RAM, since a disk read is no faster than decoding


class TileStore:
    """A cache in which the first process to need a tile decodes it for all others.

    The file has one flag byte per tile, followed by the pixels. Processes that race on a tile write
    identical bytes. Tiles beyond the size limit are decoded on every read.

    Args:
        path: The file, which is created if it is missing. It may be unlinked once it is open.
        shapes: (tiles, 2) heights and widths.
    """

    def __init__(self, path: Path, shapes: np.ndarray) -> None:
        self.shapes = shapes
        self._offsets = len(shapes) + np.concatenate([[0], np.cumsum(3 * shapes.prod(axis=1))])
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._max_bytes = MAX_FRACTION * min(memory_bytes, shutil.disk_usage(path.parent).free)
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._file.truncate(self._offsets[-1])  # sparse, so it takes no space yet
        self._bytes = np.memmap(self._file, np.uint8, "r")

    def read_tile(self, index: int, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Return a writable (height, width, 3) uint8 copy of tile `index`, or `decode` it."""
        start, end = self._offsets[index : index + 2].tolist()
        shape = (*self.shapes[index].tolist(), 3)
        if self._bytes[index]:
            return np.array(self._bytes[start:end]).reshape(shape)
        image = decode()
        if end <= self._max_bytes and image.shape == shape:
            # On a full disk pwrite raises, whereas a write to the mapping would cause SIGBUS.
            with suppress(OSError):
                if os.pwrite(self._file.fileno(), image.tobytes(), start) == end - start:
                    os.pwrite(self._file.fileno(), b"\x01", index)
        return image

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as None: a spawned worker cannot open an unlinked file, and must decode."""
        return type(None), ()
