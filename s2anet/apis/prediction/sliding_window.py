"""Sliding-window inference: batched detection on an image's tiles, and merging of the results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from s2anet.apis.backends.base import InferenceBackend
from s2anet.apis.prediction.tile_merger import TileMerger
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.errors import UserError
from s2anet.ops import nms_rotated
from s2anet.structures.records import Detections
from s2anet.structures.windows import Window

T = TypeVar("T")
U = TypeVar("U")
GPU_BATCH_SIZE = 8  # on a CPU, batching uses more memory and saves no time


@dataclass
class SlidingWindow:
    """A predictor that runs a backend on the tiles of an image.

    Attributes:
        backend: the model to run.
        score_thr: overrides the model's score threshold.
        batch_size: the tiles per batch. Each out-of-memory error halves it permanently.
    """

    backend: InferenceBackend
    score_thr: float | None = None
    batch_size: int | None = None

    @property
    def tiles_per_batch(self) -> int:
        """`batch_size`, or the default for the backend's device."""
        return self.batch_size or (1 if self.backend.device.type == "cpu" else GPU_BATCH_SIZE)

    def run(
        self, image: TiledImage, on_progress: Callable[[float], object] = lambda fraction: None
    ) -> Detections:
        """Return the merged detections of `image`, in its pixel coordinates.

        `on_progress` is called after each tile with the fraction of the image that it represents.
        """
        grids = image.plan_windows()
        tile_count = sum(map(len, grids))
        scale_detections, priorities = [], []
        for windows in grids:
            merger = TileMerger(windows, self.backend.card.classes)
            for window, detections in self._detect_windows(image, windows):
                merger.add_detections(window, detections)
                on_progress(1 / tile_count)
            for window, detections in self._detect_windows(image, merger.plan_reinference()):
                merger.add_detections(window, detections)
            detections, priority = merger.collect_candidates()
            scale_detections.append(detections.scale_boxes(1 / windows[0].scale))
            priorities.append(priority)
        detections = Detections.join([*scale_detections, self._build_empty_detections()])
        detections = replace(detections, notes=image.notes)
        if tile_count != 1:
            detections = self._apply_nms(detections, np.concatenate(priorities))
        return detections.within(image.area)

    def run_batch(self, images: Sequence[TiledImage]) -> list[Detections]:
        """Return `run`'s result for each of `images`, which have the same `untiled_window`."""
        window = images[0].raster.full_window
        tiles = [image.read_tile(window) for image in images]
        pending = [(window, tile) for tile in tiles if tile is not None]
        results: list[Detections] = []
        while pending:
            results += [detections for _, detections in self._consume_batch(images[0], pending)]
        for index, tile in enumerate(tiles):
            if tile is None:
                results.insert(index, self._build_empty_detections())
        return [
            replace(detections.within(image.area), notes=image.notes)
            for image, detections in zip(images, results, strict=True)
        ]

    def _build_empty_detections(self) -> Detections:
        """Return zero detections with this model's columns, including any heading."""
        card, empty = self.backend.card, Detections.empty()
        boxes = np.zeros((0, 7))
        return Detections.from_model(boxes, empty.scores, empty.labels, card.classes, card.heading)

    def _apply_nms(self, detections: Detections, priorities: np.ndarray) -> Detections:
        """Suppress within each class by `priorities`, and sort by descending score."""
        arrays = detections.boxes, priorities, detections.labels
        boxes, nms_scores, labels = map(torch.from_numpy, arrays)
        iou_thr = self.backend.card.tiling.merge_iou_thr
        keep = nms_rotated(boxes, nms_scores, iou_thr, labels).numpy()
        return detections[keep[np.argsort(-detections.scores[keep], kind="stable")]]

    def _detect_windows(
        self, image: TiledImage, windows: Sequence[Window]
    ) -> Iterator[tuple[Window, Detections]]:
        """Yield each window with its detections, in image coordinates at the window's scale."""
        pending: list[tuple[Window, np.ndarray]] = []
        with closing(prefetch_items(image.read_tile, windows, self.tiles_per_batch)) as tiles:
            for window, tile in zip(windows, tiles, strict=True):
                if tile is None:
                    yield window, self._build_empty_detections()
                else:
                    pending.append((window, tile))
                while len(pending) >= self.tiles_per_batch:
                    yield from self._consume_batch(image, pending)
        while pending:
            yield from self._consume_batch(image, pending)

    def _consume_batch(
        self, image: TiledImage, pending: list[tuple[Window, np.ndarray]]
    ) -> Iterator[tuple[Window, Detections]]:
        """Remove one batch from the front of `pending`, and yield its windows and detections."""
        card = self.backend.card
        for boxes, scores, labels in self._detect_batch(image, [tile for _, tile in pending]):
            window, _ = pending.pop(0)
            detections = Detections.from_model(boxes, scores, labels, card.classes, card.heading)
            yield window, detections.translate_boxes(window.x, window.y)

    def _detect_batch(
        self, image: TiledImage, tiles: list[np.ndarray]
    ) -> list[tuple[np.ndarray, ...]]:
        """Return the results of as many leading `tiles` as fit in the device's memory."""
        while True:
            tiles = tiles[: self.tiles_per_batch]
            try:
                return list(self.backend.detect(tiles, bool(image.policy.resize), self.score_thr))
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
            torch.cuda.empty_cache()  # after `except`, whose traceback references the tensors
            if len(tiles) == 1:
                height, width = tiles[0].shape[:2]
                raise UserError(
                    f"{self.backend.device} ran out of memory on a {width} x {height} tile of "
                    f"{image.raster.name}; choose a smaller --tile"
                )
            self.batch_size = len(tiles) // 2


def _is_out_of_memory(error: RuntimeError) -> bool:
    """The MPS and CPU allocators raise a plain `RuntimeError`, so check the message too."""
    fragments = "out of memory", "can't allocate memory"
    return isinstance(error, torch.OutOfMemoryError) or any(f in str(error) for f in fragments)


def prefetch_items(
    read: Callable[[T], U], items: Iterable[T], depth: int, thread_count: int = 1
) -> Generator[U, None, None]:
    """Yield `map(read, items)`, computed `depth` items ahead on `thread_count` threads."""
    items, pool = iter(items), ThreadPoolExecutor(thread_count)
    try:
        futures = deque(pool.submit(read, item) for item in islice(items, depth))
        while futures:
            futures.extend(pool.submit(read, item) for item in islice(items, 1))
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)  # blocks, so that no thread reads from a closed file
