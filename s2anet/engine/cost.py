"""Estimates of a run's disk usage and length, which are printed before it starts."""

import math
import shutil
import tempfile
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner
from rich.filesize import decimal

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.images.io import write_image
from s2anet.datasets.tiling.tile_cache import CachedScene, get_tile_cache_directory
from s2anet.engine.timed_loop import TimedTrainLoop
from s2anet.errors import build_from_section
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.utils.console import format_count

MAX_SAMPLED_SCENES = 6
MAX_SAMPLED_PIXELS = 100_000_000  # bounds the time that the estimate takes


def describe_missing_tiles(cfg: Config, index: DatasetIndex) -> str | None:
    """Describe the count and size of the training and validation tiles that the cache lacks.

    Returns None if the cache holds every tile that `cfg` needs for the scenes in `index`.
    """
    tiling = TilingPolicy.from_section(cfg.get("tiling"))
    scaling = build_from_section(PixelScaling, cfg.get("pixels"), "pixels")
    regions = ((s.image, s.area) for role in ("train", "val") for s in index.get_scenes(role))
    scenes = (
        CachedScene(image, tiling, None if scaling == PixelScaling() else scaling, area)
        for image, area in dict.fromkeys(regions)
        if image
    )
    missing = [scene for scene in scenes if not scene.is_ready()]
    if not missing:
        return None
    windows = [window for scene in missing for window in scene.cached_windows]
    pixel_count = sum(window.width * window.height for window in windows)
    size = decimal(round(_estimate_bytes_per_pixel(missing) * pixel_count))
    parent = next(path for path in get_tile_cache_directory().resolve().parents if path.exists())
    return (
        f"The cache needs {format_count(len(windows), 'new tile')}: about {size}, of "
        f"{decimal(shutil.disk_usage(parent).free)} free. --whole SIZE resizes images instead."
    )


def describe_run_length(runner: Runner) -> str:
    """Describe the steps or minutes that `runner` will train for, and the size of its data."""
    loop, loader = runner.train_loop, runner.train_dataloader
    samples = format_count(len(loader.dataset), "sample")
    data = f"{format_count(len(loader), 'step')} a pass over {samples}"
    if isinstance(loop, TimedTrainLoop):
        return f"Training for {loop.max_minutes:g} minutes, validation included; {data}."
    return f"Training for {format_count(loop.max_iters, 'step')}; {data}."


def _estimate_bytes_per_pixel(scenes: list[CachedScene]) -> float:
    """Encode the middle tile of a few of `scenes`."""
    encoded_bytes = tile_pixels = scene_pixels = 0
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "tile.png")
        for scene in scenes[:: math.ceil(len(scenes) / MAX_SAMPLED_SCENES)]:
            windows = list(scene.cached_windows)
            ((window, tile),) = scene.read_tiles([windows[len(windows) // 2]])
            write_image(file, tile)
            encoded_bytes += file.stat().st_size
            tile_pixels += window.width * window.height
            scene_pixels += scene.pixel_count
            if scene_pixels > MAX_SAMPLED_PIXELS:
                break
    return encoded_bytes / tile_pixels
