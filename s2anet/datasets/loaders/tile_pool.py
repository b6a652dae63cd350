"""The decoded tiles in device memory: all of them, or a sample that is refreshed."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_SHARD_BYTES = 1 << 30  # a larger shard would delay the first step
MAX_SHARD_ENTRIES = 1 << 16
MIN_SAMPLES_PER_ENTRY = 8  # before a shard is replaced, so that decoding does not starve training
MAX_THREADS = 8

# Maps a count and a random generator to tile indices and a mask of the random patches.
TileSampler = Callable[[int, Any], tuple[np.ndarray, np.ndarray]]


def create_executor(thread_count: int, device: torch.device) -> ThreadPoolExecutor:
    """Create `thread_count` threads bound to `device`, so that none opens a context on GPU 0."""
    set_device = torch.get_device_module(device).set_device
    return ThreadPoolExecutor(thread_count, initializer=set_device, initargs=(device,))


class Shard(NamedTuple):
    """The tiles that are in the pool at one time.

    Attributes:
        offsets: (tiles,) the byte offset of each tile in the pool, or -1 if it is absent.
        sample_tiles: Samples only tiles that are present.
        entry_count: The number of samples that filled the shard.
    """

    offsets: np.ndarray
    sample_tiles: TileSampler
    entry_count: int


class TilePool:
    """One uint8 tensor on the device, which threads fill in the background.

    If the tiles do not all fit, they are streamed: training reads one half of the pool while the
    other is filled. A half holds independent samples from `sample_tiles`, and is itself sampled
    uniformly. Each tile therefore keeps its probability, regardless of how long filling takes.

    Args:
        load_tile: Returns the (height, width, 3) uint8 pixels for a tile index.
        shapes: (tiles, 2) heights and widths.
        sample_tiles: The distribution to follow.
        max_bytes: The size limit of the pool. It is raised to at least twice the largest tile.
        device: The device of the pool.
        seed: The seed of the samples that fill the halves.
    """

    def __init__(
        self,
        load_tile: Callable[[int], np.ndarray],
        shapes: np.ndarray,
        sample_tiles: TileSampler,
        max_bytes: float,
        device: torch.device,
        seed: int,
    ) -> None:
        self._load_tile, self._sample_tiles = load_tile, sample_tiles
        self._sizes, self._rng = 3 * shapes.prod(axis=1), np.random.RandomState(seed)
        self.is_streaming = bool(self._sizes.sum() > max_bytes)
        self._shard_bytes = int(max(self._sizes.max(), min(max_bytes / 2, MAX_SHARD_BYTES)))
        size = 2 * self._shard_bytes if self.is_streaming else int(self._sizes.sum())
        self.pixels = torch.zeros(size, dtype=torch.uint8, device=device)
        self._backend = torch.get_device_module(device)
        self._stream = torch.cuda.Stream(device) if self.pixels.is_cuda else None
        self._filled_count = self._sample_count = 0
        self._current: Shard | None = None
        self._next: tuple[Shard, list[Future[None]]] | None = self._start_filling()

    def select_shard(self, sample_count: int) -> Shard:
        """Return the shard to take `sample_count` samples from. Only the first call blocks."""
        if self._current is None:
            self._next = self._next or self._start_filling()
        if self._next is not None:
            shard, uploads = self._next
            is_exhausted = self._sample_count >= MIN_SAMPLES_PER_ENTRY * shard.entry_count
            if self._current is None or (is_exhausted and uploads[-1].done()):
                for upload in uploads:
                    upload.result()
                self._current, self._next, self._sample_count = shard, None, 0
        assert self._current is not None
        self._sample_count += sample_count
        return self._current

    def refill_after(self, shard: Shard) -> None:
        """Start to refill the other half. Call this once the device's queue has reached `shard`."""
        if self.is_streaming and self._next is None and shard is self._current:
            self._next = self._start_filling()

    def cancel_filling(self) -> None:
        """Cancel the uploads that have not started, so that the process can exit."""
        if self._next is not None:
            for upload in self._next[1]:
                upload.cancel()
            self._filled_count, self._next = self._filled_count - 1, None

    def _start_filling(self) -> tuple[Shard, list[Future[None]]]:
        # In random order, the ranks decode different tiles into their shared `TileStore`.
        tiles, sample_tiles = self._rng.permutation(len(self._sizes)), self._sample_tiles
        entry_count = len(tiles)
        if self.is_streaming:
            tiles, sample_tiles, entry_count = self._sample_entries()
        offsets = np.full(len(self._sizes), -1)
        start = self._filled_count % 2 * self._shard_bytes
        offsets[tiles] = start + np.cumsum(self._sizes[tiles]) - self._sizes[tiles]
        self._filled_count += 1
        if self._stream is not None:  # steps that read this half may still be queued
            self._stream.wait_stream(torch.cuda.current_stream(self.pixels.device))
        executor = create_executor(min(MAX_THREADS, os.cpu_count() or 1), self.pixels.device)
        uploads = [executor.submit(self._upload_tile, int(i), int(offsets[i])) for i in tiles]
        executor.shutdown(wait=False)
        return Shard(offsets, sample_tiles, entry_count), uploads

    def _sample_entries(self) -> tuple[np.ndarray, TileSampler, int]:
        """Sample tiles until they fill one half of the pool.

        Returns:
            The distinct tiles, a uniform sampler of the entries, and the number of entries.
        """
        entries, is_random = self._sample_tiles(MAX_SHARD_ENTRIES, self._rng)
        first_indices = np.sort(np.unique(entries, return_index=True)[1])
        is_in_shard = np.cumsum(self._sizes[entries[first_indices]]) <= self._shard_bytes
        entry_count = len(entries) if is_in_shard.all() else int(first_indices[is_in_shard.sum()])

        def sample_tiles(count: int, rng: Any) -> tuple[np.ndarray, np.ndarray]:
            indices = rng.randint(entry_count, size=count)
            return entries[indices], is_random[indices]

        return entries[first_indices[is_in_shard]], sample_tiles, entry_count

    def _upload_tile(self, index: int, offset: int) -> None:
        pixels = torch.from_numpy(np.ascontiguousarray(self._load_tile(index))).flatten()
        with self._backend.stream(self._stream):  # the copy blocks until the pixels have arrived
            self.pixels[offset : offset + self._sizes[index]].copy_(pixels)
