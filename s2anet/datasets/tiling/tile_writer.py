"""Writes tiles with the names, padding and labels that mmrotate expects."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats.dota import write_labels
from s2anet.datasets.annotations.records import TRUNCATED_FLAG
from s2anet.datasets.discovery.counts import NOT_VISIBLE, ObjectCounts
from s2anet.datasets.discovery.pretiled import MIN_WINDOW_SIZE
from s2anet.datasets.images.bit_depth import check_bit_depth
from s2anet.datasets.images.io import read_image, write_image
from s2anet.datasets.tiling.tile_labels import cut_labels
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.polygons import repair_polygons
from s2anet.structures.records import GroundTruth, Scene
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.structures.windows import Window

PAD_VALUE = (104, 116, 124)
MAX_WINDOW_SIZE = 16_384


def build_mmrotate_tilings(size: int, overlap: int, scales: Sequence[float]) -> list[TilingPolicy]:
    """Return one policy for each of `scales`, with `size` and `overlap` divided by that scale.

    mmrotate does not resample a scene. It resizes each window to `size` pixels on loading.
    """
    if not 0 <= overlap < size:
        raise UserError(f"--overlap must be at least 0 and below --size, got {overlap} and {size}")
    if not all(s > 0 and MIN_WINDOW_SIZE <= size / s <= MAX_WINDOW_SIZE for s in scales):
        raise UserError(
            f"--size divided by each of --scales must be from {MIN_WINDOW_SIZE} to "
            f"{MAX_WINDOW_SIZE}, got {size} and {list(scales)}"
        )
    overlap_by_size = {int(size / scale): int(overlap / scale) for scale in scales}
    return [
        TilingPolicy(side, min(scaled_overlap, side - 1), pad_value=PAD_VALUE, cut_objects="whole")
        for side, scaled_overlap in overlap_by_size.items()
    ]


def write_tiles(
    output_directory: Path,
    scene: Scene,
    tilings: Sequence[TilingPolicy],
    scaling: PixelScaling | None,
    counts: ObjectCounts,
) -> int:
    """Write the tiles of `scene` to images/ and annfiles/ in `output_directory`.

    The image is read with `scaling` and cut by each of `tilings`. Dropped and repaired objects are
    added to `counts`.

    Returns:
        The number of tiles written.
    """
    check_bit_depth(scene.files, scaling)
    image = read_image(scene.files[0], scaling)
    height, width = image.shape[:2]
    objects = _prepare_objects(scene.objects, counts) if scene.objects else GroundTruth()
    image_directory, label_directory = output_directory / "images", output_directory / "annfiles"
    tile_count, is_assigned = 0, np.zeros(len(objects), dtype=bool)
    for tiling in tilings:
        windows = tiling.make_windows(width, height, 1)
        objects_by_tile, is_in_tile = cut_labels(tiling, objects, windows)
        tile_count += len(windows)
        is_assigned |= is_in_tile
        for window, tile_objects in zip(windows, objects_by_tile, strict=True):
            name = f"{scene.name}__{tiling.size}__{window.x}___{window.y}"
            image_directory.mkdir(parents=True, exist_ok=True)
            write_image(image_directory / f"{name}.png", tiling.pad_tile(window.slice_image(image)))
            if scene.objects is not None:
                label_directory.mkdir(exist_ok=True)
                flagged = _flag_truncated(tile_objects, window, (width, height))
                write_labels(label_directory / f"{name}.txt", flagged)
    counts.dropped[NOT_VISIBLE] += int((~is_assigned).sum())
    return tile_count


def sanitize_class_names(classes: Sequence[str]) -> list[str]:
    """Return `classes` as `write_tiles` writes them. Raise a `UserError` if two names collide."""
    originals: dict[str, str] = {}
    for name in classes:
        key = _sanitize_name(name)
        if (other := originals.setdefault(key, name)) != name:
            raise UserError(f"the classes {other!r} and {name!r} would both be written as {key!r}")
    return list(originals)


def _sanitize_name(name: str) -> str:
    """Replace the characters at which mmrotate's or s2anet's reader splits a line."""
    return re.sub(r'[ ,;"]+', "-", name)


def _prepare_objects(objects: GroundTruth, counts: ObjectCounts) -> GroundTruth:
    polygons, is_self_intersecting, is_degenerate = repair_polygons(objects.polygons)
    counts.dropped["no area"] += int(is_degenerate.sum())
    counts.events["self-intersecting polygon", "repaired"] += int(is_self_intersecting.sum())
    names = np.array([_sanitize_name(name) for name in objects.names.tolist()])
    difficulty = objects.difficulty.clip(max=1)  # 2 is reserved for truncated objects
    return GroundTruth(polygons, names, difficulty)[~is_degenerate]


def _flag_truncated(objects: GroundTruth, window: Window, size: tuple[int, int]) -> GroundTruth:
    """Set difficulty 2 on `objects` that cross an edge of `window` inside a scene of `size`."""
    start, end = window.scene_corners
    is_before = (objects.polygons < 0) & (start > 0)
    is_beyond = (objects.polygons > end - start) & (end < size)
    is_truncated = (is_before | is_beyond).any(axis=(1, 2)) & (objects.difficulty == 0)
    return replace(objects, difficulty=np.where(is_truncated, TRUNCATED_FLAG, objects.difficulty))
