"""Prediction on many files, some possibly unreadable, divided among torchrun's ranks."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from s2anet.apis.backends.base import InferenceBackend
from s2anet.apis.prediction.options import PredictionOptions, select_tiling
from s2anet.apis.prediction.outputs import PredictionOutputs
from s2anet.apis.prediction.sliding_window import SlidingWindow, prefetch_items
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.images.georeference import Georeference
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.structures.records import Detections, SourceImage
from s2anet.utils.console import format_count, print_message
from s2anet.utils.distributed import gather_samples, open_torchrun_group

MAX_PREFETCH_FILE_BYTES = 16 << 20
IMAGE_ERRORS = UserError, OSError, MemoryError  # these fail one image, not the job


@dataclass
class ImageResult:
    """The detections or the error message for one image file, with notes for the user."""

    path: Path
    notes: list[str] = field(default_factory=list)
    detections: Detections | None = None
    error: str | None = None


@dataclass
class PredictionJob:
    """One run of `s2anet predict`, which applies `backend` with `options` and writes `outputs`."""

    backend: InferenceBackend
    options: PredictionOptions
    outputs: PredictionOutputs
    _printed_notes: set[str] = field(default_factory=set)

    def run(self, paths: Sequence[Path]) -> None:
        """Detect objects in the image files `paths`, and write the outputs on rank 0.

        Raises:
            UserError: if any image failed, after the results of the others have been written.
        """
        # Raise for invalid tiling options here, not once for each image.
        select_tiling(self.backend.card.tiling, self.options)
        self.outputs.check_classes(self.backend.card.classes)
        with open_torchrun_group() as (rank, world_size):
            rank_results = self._predict_files(paths[rank::world_size], rank)
            results = gather_samples(rank_results, len(paths))
        if rank == 0:
            self._print_note_summary(results)
            self._write_results(results)

    def _predict_files(self, paths: Sequence[Path], rank: int) -> list[ImageResult]:
        predictor = SlidingWindow(self.backend, self.options.score_thr, self.options.batch_size)
        results = [ImageResult(path) for path in paths]
        progress = _build_progress_bar(quiet=rank > 0)
        # PNG and JPEG files are decoded in full, so prefetch a batch only if all files are small.
        depth = predictor.tiles_per_batch if all(map(_is_small_file, paths)) else 1
        prefetched = prefetch_items(self._open_image, results, depth, thread_count=depth)
        with progress, closing(prefetched) as images:
            task, index = progress.add_task("Detecting", total=len(results)), 0
            for batch in _batch_images(images, predictor):
                batch_detections = _try_predict_batch(batch, predictor)
                for image, detections in zip(batch, batch_detections, strict=True):
                    result = results[index]
                    if image is not None:
                        with image.raster, _record_error(result):
                            self._process_image(image, result, detections, predictor, progress)
                    index += 1
                    progress.update(task, completed=index)
        return results

    def _process_image(
        self,
        image: TiledImage,
        result: ImageResult,
        detections: Detections | None,
        predictor: SlidingWindow,
        progress: Progress,
    ) -> None:
        """Fill in `result` and write previews. Run `predictor` unless `detections` are given."""
        georeference = self._read_georeference(image, result)
        for line in self._take_new_notes(result):
            progress.console.print(line)
        if detections is None:
            detections = predictor.run(image, partial(progress.advance, progress.task_ids[0]))
        source = SourceImage(result.path, image.raster.width, image.raster.height)
        lon_lat = georeference.to_lon_lat(detections.corners) if georeference else None
        result.detections = replace(detections, image=source, lon_lat=lon_lat)
        self.outputs.write_previews(image, result.detections, self.options.score_thr)

    def _open_image(self, result: ImageResult) -> TiledImage | None:
        with _record_error(result):
            raster = open_raster(result.path)
            image = TiledImage.from_raster(raster, self.backend.card, self.options)
            result.notes += image.notes
            return image
        return None

    def _read_georeference(self, image: TiledImage, result: ImageResult) -> Georeference | None:
        """Read and test the georeference. An unusable one is an error only for a map layer."""
        if not self.outputs.stores_lon_lat:
            return None
        raster = image.raster
        try:
            if georeference := raster.read_georeference():
                georeference.to_lon_lat(np.array([raster.width, raster.height]) / 2)
        except UserError as error:
            if self.outputs.has_map_layer:
                raise
            # Without the file name, the note is identical for all such images and printed once.
            reason = str(error).replace(raster.name, "the image")
            result.notes.append(f"pixel coordinates only, because {reason}")
            return None
        return georeference

    def _take_new_notes(self, result: ImageResult) -> list[str]:
        """Return a line for each note that no earlier image had, and mark it as printed."""
        new_notes = [note for note in result.notes if note not in self._printed_notes]
        self._printed_notes.update(new_notes)
        return [f"{result.path}: {note}" for note in new_notes]

    def _print_note_summary(self, results: Sequence[ImageResult]) -> None:
        for result in results:
            for line in self._take_new_notes(result):  # from the other ranks
                print_message(line)
        for note, count in Counter(note for result in results for note in result.notes).items():
            if count > 1:
                print_message(f"{format_count(count, 'image')} in total: {note}")

    def _write_results(self, results: Sequence[ImageResult]) -> None:
        predictions = [result.detections for result in results if result.detections is not None]
        if predictions:
            objects = format_count(sum(map(len, predictions)), "object")
            print_message(f"Found {objects} in {format_count(len(predictions), 'image')}", "bold")
            self.outputs.write_predictions(predictions, self.options.score_thr)
        errors = [result.error for result in results if result.error]
        if len(results) == 1 and errors:
            raise UserError(errors[0])
        if errors:
            outcome = "the other results were written" if predictions else "nothing was written"
            summary = f"{len(errors):,} of {len(results):,} images failed; {outcome}"
            raise UserError("\n  ".join([summary, *errors]))


def get_rank_device() -> str | None:
    """Return this rank's GPU under torchrun, and otherwise None."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return None


def _is_small_file(path: Path) -> bool:
    return not path.is_file() or path.stat().st_size <= MAX_PREFETCH_FILE_BYTES


def _batch_images(
    images: Iterable[TiledImage | None], predictor: SlidingWindow
) -> Iterator[list[TiledImage | None]]:
    """Batch consecutive untiled images of equal size. Any other image is a batch of one."""
    for window, group in groupby(images, lambda image: image and image.untiled_window):
        while batch := list(islice(group, predictor.tiles_per_batch if window else 1)):
            yield batch


def _try_predict_batch(
    batch: Sequence[TiledImage | None], predictor: SlidingWindow
) -> Sequence[Detections | None]:
    """Return each image's detections, or None for images that must be predicted individually."""
    if len(batch) > 1:
        with suppress(*IMAGE_ERRORS):  # the individual retry attributes the error to its image
            return predictor.run_batch([image for image in batch if image])
    return [None] * len(batch)


def _build_progress_bar(quiet: bool) -> Progress:
    """Build a bar whose unit is an image. Each tile advances it by a fraction."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
    return Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console)


@contextmanager
def _record_error(result: ImageResult) -> Iterator[None]:
    try:
        yield
    except IMAGE_ERRORS as error:
        message = str(error) or "out of memory"
        result.error = message if str(result.path) in message else f"{result.path}: {message}"
