"""Image crops of errors. Outlines are stored separately, to be drawn as SVG."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from s2anet.datasets.directory_names import IMAGE_DIRECTORY_PATTERN
from s2anet.datasets.discovery.pretiled import stitch_tiles
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.io import IMAGE_SUFFIXES, read_header, read_image
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.records import GroundTruth, Scene
from s2anet.utils.console import format_count, format_name_list
from s2anet.utils.filesystem import find_files

CROP_SIZE = 256  # in pixels
CONTEXT_RATIO = 1.7  # the extent of a crop, relative to the extent of its error
MIN_CROP_EXTENT = 64  # in scene pixels
MAX_NEIGHBORS = 100


@dataclass(frozen=True)
class Crop:
    """The image region and outlines of one `error`."""

    error: Mapping[str, Any]
    center: tuple[int, int]  # in scene pixels
    outlines: list[tuple[str, list[float]]]  # the CSS class and the corners, in crop pixels
    jpeg: str | None  # in base64


def attach_images(
    scenes: Sequence[Scene], label_path: Path, image_directory: Path | None
) -> list[Scene]:
    """Return `scenes` with the same-named images in `image_directory`.

    If it is None, scenes without an image are looked up in the image directories next to
    `label_path`.
    """
    siblings = label_path.resolve().parent.glob("*")
    defaults = [path for path in siblings if IMAGE_DIRECTORY_PATTERN.fullmatch(path.name)]
    files = find_files([image_directory] if image_directory else defaults, IMAGE_SUFFIXES)
    paths_by_key = {get_image_key(path.name): path for path in files}
    return [
        replace(scene, image=paths_by_key.get(get_image_key(scene.name), scene.image))
        if image_directory or not scene.files
        else scene
        for scene in scenes
    ]


def crop_errors(
    errors: Sequence[Mapping[str, Any]],
    scenes: Sequence[Scene],
    scaling: PixelScaling | None = None,
) -> tuple[list[Crop], list[str]]:
    """Return a crop of `scenes` for each of `errors`, and notes on the unavailable images.

    `scaling` converts high bit depth images to 8 bits.
    """
    error_indices = defaultdict(list)
    for index, error in enumerate(errors):
        error_indices[error["scene"]].append(index)
    error_scenes = [scene for scene in scenes if scene.name in error_indices]
    crops, notes = {}, []
    for scene in error_scenes:
        try:
            pixels = read_scene_pixels(scene, scaling) if scene.files else None
        except UserError as read_error:  # the metrics do not depend on the image
            pixels = None
            notes.append(f"The gallery has only outlines for {scene.name}: {read_error}")
        for index in error_indices[scene.name]:
            crops[index] = _crop_error(errors[index], scene.objects or GroundTruth(), pixels)
    if imageless := [scene.name for scene in error_scenes if not scene.files]:
        notes.append(
            f"The gallery has only outlines for {format_count(len(imageless), 'scene')} "
            f"with no image ({format_name_list(imageless, 3)}); --images sets their directory."
        )
    return [crops[index] for index in sorted(crops)], notes


def read_scene_pixels(scene: Scene, scaling: PixelScaling | None) -> np.ndarray:
    """Read `scene` as 8-bit BGR. Without `scaling`, a high bit depth image uses the default one."""
    if scaling is None and read_header(scene.files[0]).is_high_depth:
        scaling = PixelScaling()
    return read_image(scene.image, scaling) if scene.image else stitch_tiles(scene.tiles, scaling)


def _crop_error(error: Mapping[str, Any], objects: GroundTruth, pixels: np.ndarray | None) -> Crop:
    roles = [role for role in ("object", "detection") if role in error]
    polygons = np.reshape([error[role]["polygon"] for role in roles], (-1, 4, 2)).clip(-1e9, 1e9)
    low, high = polygons.min(axis=(0, 1)), polygons.max(axis=(0, 1))
    center, extent = (low + high) / 2, max(MIN_CROP_EXTENT, CONTEXT_RATIO * (high - low).max())
    origin, scale = center - extent / 2, CROP_SIZE / extent

    neighbors = (objects.polygons - origin) * scale
    is_visible = ((neighbors.max(axis=1) > 0) & (neighbors.min(axis=1) < CROP_SIZE)).all(axis=1)
    outlines = [("neighbor", polygon) for polygon in neighbors[is_visible][:MAX_NEIGHBORS]]
    outlines += zip(roles, (polygons - origin) * scale, strict=True)
    rounded = [(role, polygon.round(1).ravel().tolist()) for role, polygon in outlines]
    jpeg = None if pixels is None else _encode_crop(pixels, origin, scale)
    return Crop(error, (round(center[0]), round(center[1])), rounded, jpeg)


def _encode_crop(pixels: np.ndarray, origin: np.ndarray, scale: float) -> str:
    """Return the crop at `origin` as a base64 JPEG, padded with black outside `pixels`."""
    oversampling = int(np.clip(np.ceil(1 / scale), 1, 4))  # reduces aliasing
    step = 1 / (scale * oversampling)
    # In OpenCV, integer coordinates are pixel centers.
    start = origin + step / 2 - 0.5
    left, top = np.maximum(start - 2, 0).astype(int)
    right, bottom = np.maximum(origin + CROP_SIZE / scale + 2, 0).astype(int)
    region = pixels[top:bottom, left:right]
    crop = np.zeros((CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8)
    if region.size:
        matrix = np.array([[step, 0, start[0] - left], [0, step, start[1] - top]])
        side, flags = CROP_SIZE * oversampling, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        sampled = cv2.warpAffine(region, matrix, (side, side), flags=flags)
        crop[:] = cv2.resize(sampled, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_AREA)
    encoded = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return base64.b64encode(encoded.tobytes()).decode()
