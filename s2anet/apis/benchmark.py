"""Per-stage latency and peak memory of a model in each installed runtime."""

import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from s2anet.apis.backends.base import InferenceBackend
from s2anet.apis.backends.loading import is_exported, load_backend
from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.structures.model_card import ModelCard
from s2anet.utils.console import print_message

WARMUP_RUNS = 3  # enough for OpenVINO to compile the model for the tile's shape
# For each file suffix, the runtime's display name and its package.
EXPORT_RUNTIMES = {".onnx": ("ONNX Runtime", "onnxruntime"), ".xml": ("OpenVINO", "openvino")}


class Runtime(NamedTuple):
    """A display name, and the `load_backend` arguments of the configuration to measure."""

    name: str
    model: str | Path
    config: str | None = None
    device: str | None = None
    sparse: bool = False


class Timing(NamedTuple):
    """A runtime's seconds per tile, in total and for each stage, and its peak memory."""

    runtime: str
    seconds: float
    stages: dict[str, float]
    peak_bytes: int | None


def sample_tiles(
    images: Sequence[Path], card: ModelCard, side: int, count: int
) -> list[np.ndarray]:
    """Return `count` BGR tiles of `side` x `side` pixels from the centers of `images`.

    Pixels are scaled as `card` specifies. An image smaller than a tile is repeated to fill it. If
    `images` is empty, the tiles are gray.
    """
    tiles, options = [], PredictionOptions(tile=side, overlap=0, scales=[1])
    for path in images[:: max(1, len(images) // count)][:count]:
        with open_raster(path) as raster:
            image = TiledImage.from_raster(raster, card, options)
            windows = image.plan_windows()[0]
            if (tile := image.read_window(windows[len(windows) // 2])) is not None:
                padding = (0, side - tile.shape[0]), (0, side - tile.shape[1]), (0, 0)
                tiles.append(np.pad(tile, padding, mode="wrap"))
    if images and not tiles:
        raise UserError("--images: the center tile of every image contains only nodata pixels")
    return list(islice(cycle(tiles or [np.full((side, side, 3), 114, np.uint8)]), count))


def run_benchmark(
    model: str, config: str | None, device: str | None, tiles: list[np.ndarray]
) -> Iterator[Timing]:
    """Time `model` on `tiles` in each runtime, exporting a checkpoint as necessary.

    `config` and `device` are passed to `load_backend`. Each runtime runs in a separate process, so
    that its peak memory is measured in isolation.
    """
    with TemporaryDirectory() as directory:
        for runtime in _iter_runtimes(model, config, device, Path(directory)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                yield pool.submit(measure_runtime, runtime, tiles, torch.get_num_threads()).result()


def _iter_runtimes(
    model: str, config: str | None, device: str | None, export_directory: Path
) -> Iterator[Runtime]:
    if is_exported(model):
        yield Runtime(EXPORT_RUNTIMES[Path(model).suffix.lower()][0], model, config, device)
        return
    # These import mmdet, which must not count toward an exported model's peak memory.
    from s2anet.apis.backends.pytorch import TorchBackend
    from s2anet.apis.export.exporter import export_model

    yield Runtime("PyTorch, dense", model, config, device)
    if TorchBackend.load(model, config, device).optimize_for_inference(False, sparse=True).sparse:
        yield Runtime("PyTorch, sparse", model, config, device, sparse=True)
    for suffix, (name, package) in EXPORT_RUNTIMES.items():
        if not (find_spec(package) and find_spec("onnxscript")):
            print_message(f"{name} is not installed.")
            continue
        print_message(f"Exporting for {name}, which takes about a minute.")
        path = export_directory / f"model{suffix}"
        try:
            export_model(TorchBackend.load(model, config, "cpu"), path)
        except UserError as error:
            print_message(f"Skipping {name}: {error}")
        else:
            yield Runtime(name, path)


def measure_runtime(runtime: Runtime, tiles: list[np.ndarray], thread_count: int) -> Timing:
    """Time `runtime` on `tiles` in the current process, with `thread_count` threads."""
    torch.set_num_threads(thread_count)
    backend = load_backend(runtime.model, runtime.config, runtime.device, sparse=runtime.sparse)
    for tile in islice(cycle(tiles), WARMUP_RUNS):
        backend.detect([tile])
    backend.seconds.clear()
    split_network_time(backend)
    start_time = time.perf_counter()
    for tile in tiles:
        backend.detect([tile])
    seconds = (time.perf_counter() - start_time) / len(tiles)
    # A GPU runs asynchronously, so the host's clock cannot attribute its time to stages.
    stage_totals = backend.seconds if backend.device.type == "cpu" else {}
    stages = {stage: total / len(tiles) for stage, total in stage_totals.items()}
    return Timing(runtime.name, seconds, stages, _get_peak_memory())


def split_network_time(backend: InferenceBackend) -> None:
    """Make a PyTorch `backend` record "backbone", "neck" and "head" times instead of "network".

    Downsampling for the image pyramid counts as "input". Other backends are not changed.
    """
    if (model := getattr(backend, "model", None)) is None:
        return

    def move_time(stage: str, sign: int, *hook_args: Any) -> None:
        timestamp = sign * time.perf_counter()
        backend.seconds[stage] += timestamp
        backend.seconds["head"] -= timestamp

    backend.network_stage = "head"  # which remains after the other stages are subtracted
    for name, stage in {"halve": "input", "backbone": "backbone", "neck": "neck"}.items():
        if (module := getattr(model, name, None)) is not None:
            module.register_forward_pre_hook(partial(move_time, stage, -1))
            module.register_forward_hook(partial(move_time, stage, 1))


def _get_peak_memory() -> int | None:
    """Return the peak resident memory of this process in bytes, or None if unsupported."""
    if sys.platform == "linux":  # where ru_maxrss would include the parent process's peak
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
