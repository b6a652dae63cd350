"""Reads datasets that the DOTA devkit or mmrotate has already cut into tiles.

Both tools store a tile's position only in its name, `<scene>__<n>__<x>___<y>`, which `join_tiles`
parses into a `Window`. For the devkit, n is the scale at which the scene was resampled. For
mmrotate, n is the window size, and the scene was not resampled.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import shapely

from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.annotations.records import TRUNCATED_FLAG
from s2anet.datasets.images.io import read_image, read_image_size
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.polygons import to_shapes
from s2anet.structures.records import GroundTruth, Scene, Tile
from s2anet.structures.windows import Window
from s2anet.utils.console import format_name_list
from s2anet.utils.filesystem import find_files

TILE_NAME_PATTERN = re.compile(
    r"(?P<scene>.+)__(?P<n>(?=[0.]*[1-9])\d*\.?\d+)__(?P<x>\d+)___(?P<y>\d+)"
)
MIN_WINDOW_SIZE = 32  # a smaller n is a scale
DEFAULT_WINDOW_SIZE = 1024
DUPLICATE_COVERAGE = 0.7  # a label is a duplicate if another tile's label covers more of it


def is_pretiled(files: Sequence[Scene]) -> bool:
    """Return whether all `files` have tile names. Raise a `UserError` if only some have."""
    untiled = [file.files[0] for file in files if not TILE_NAME_PATTERN.fullmatch(file.name)]
    if 0 < len(untiled) < len(files):
        raise UserError(
            f"{format_name_list(untiled, 3)}: not named <scene>__<n>__<x>___<y> like the other "
            "images. Keep untiled and pre-tiled images in separate splits."
        )
    return not untiled


def join_tiles(files: Sequence[Scene]) -> list[Scene]:
    """Group the tile `files`, each read as a `Scene`, into the scenes that they were cut from.

    A scene's objects are those of all its tiles, with duplicates. See `attach_scene_labels`.
    """
    parsed = [(file, match) for file in files if (match := TILE_NAME_PATTERN.fullmatch(file.name))]
    sizes = {float(match["n"]) for _, match in parsed if float(match["n"]) >= MIN_WINDOW_SIZE}
    # mmrotate's multi-scale windows differ in size, and are resized to one size on loading.
    is_default = DEFAULT_WINDOW_SIZE in sizes or not sizes
    target_size = DEFAULT_WINDOW_SIZE if is_default else statistics.median_low(sizes)
    groups: dict[str, list[tuple[Scene, Tile, GroundTruth]]] = defaultdict(list)
    for file, match in parsed:
        n, (image,), objects = float(match["n"]), file.files, file.objects or GroundTruth()
        is_mmrotate = n in sizes
        scale, zoom = (1.0, target_size / n) if is_mmrotate else (n, 1.0)
        window = Window(int(match["x"]), int(match["y"]), *read_image_size(image), scale)
        scene_objects = replace(objects, polygons=window.to_scene(objects.polygons))
        if is_mmrotate:  # its truncated objects are mostly visible, and mmrotate trains on them
            difficulty = np.where(objects.difficulty == TRUNCATED_FLAG, 0, objects.difficulty)
            objects = replace(objects, difficulty=difficulty)
        groups[match["scene"]].append((file, Tile(image, window, objects, zoom), scene_objects))

    scenes = []
    for name, members in groups.items():
        tile_files, tiles, objects_by_tile = zip(*members, strict=True)
        label_file = next((file.label_file for file in tile_files if file.label_file), None)
        dropped = sum((Counter(file.dropped) for file in tile_files), Counter[str]())
        all_objects = None if tile_files[0].objects is None else GroundTruth.join(objects_by_tile)
        scenes.append(Scene(name, all_objects, label_file, tiles=tiles, dropped=dropped))
    return scenes


def attach_scene_labels(
    scenes: Sequence[Scene], directories: Sequence[Path], encoding: str | None = None
) -> list[Scene]:
    """Return `scenes`, with the tile labels of pre-tiled scenes replaced by scene-level labels.

    The labels are read from the DOTA files in `directories`, in `encoding`. Without directories,
    they are rebuilt by deduplicating the tile labels.
    """
    files: dict[str, Path] = {}
    for path in find_files(directories, (".txt",)):
        if files.setdefault(path.stem, path) != path:
            raise UserError(f"{files[path.stem]} and {path} have the same name; keep one")
    has_objects = any(scene.objects for scene in scenes)  # mmrotate writes empty files for test/

    def attach_labels(scene: Scene) -> Scene:
        if not scene.tiles or scene.objects is None or not has_objects:
            return scene
        if not directories:
            objects = _deduplicate_objects(scene.objects, scene.tiles)
            duplicates = Counter({"repeated in another tile": len(scene.objects) - len(objects)})
            return replace(scene, objects=objects, dropped=Counter(scene.dropped) + duplicates)
        if (path := files.get(scene.name)) is None:
            raise UserError(f"scene_labels: no {scene.name}.txt in {format_name_list(directories)}")
        tiles = [replace(tile, objects=GroundTruth()) for tile in scene.tiles]
        objects = read_labels(path, encoding)
        return replace(scene, objects=objects, label_file=path, tiles=tiles, dropped={})

    return [attach_labels(scene) for scene in scenes]


def stitch_tiles(tiles: Sequence[Tile], scaling: PixelScaling | None = None) -> np.ndarray:
    """Read `tiles` with `scaling`, and stitch them into the scene's (H, W, 3) BGR image."""
    corners = [tile.window.scene_corners.round().astype(int) for tile in tiles]
    width, height = np.max(corners, axis=(0, 1))
    image = np.zeros((height, width, 3), dtype=np.uint8)
    by_scale = sorted(zip(tiles, corners, strict=True), key=lambda pair: pair[0].window.scale)
    for tile, ((left, top), (right, bottom)) in by_scale:
        size = int(right - left), int(bottom - top)
        image[top:bottom, left:right] = cv2.resize(read_image(tile.image, scaling), size)
    return image


def _deduplicate_objects(objects: GroundTruth, tiles: Sequence[Tile]) -> GroundTruth:
    """Keep each of a scene's `objects` once, from the tile that shows most of it."""
    tile_indices = np.repeat(np.arange(len(tiles)), [len(tile.objects) for tile in tiles])
    shapes = to_shapes(objects.polygons)
    areas, tree = shapely.area(shapes), shapely.STRtree(shapes)
    keep = np.ones(len(objects), dtype=bool)
    visited = ~keep
    for index in np.lexsort((-areas, objects.difficulty == TRUNCATED_FLAG)):
        if visited[index]:
            continue
        others = tree.query(shapes[index])
        others = others[~visited[others] & (tile_indices[others] != tile_indices[index])]
        others = others[objects.names[others] == objects.names[index]]
        overlaps = shapely.area(shapely.intersection(shapes[index], shapes[others]))
        duplicates = others[overlaps > DUPLICATE_COVERAGE * areas[others]]
        keep[duplicates], visited[duplicates], visited[index] = False, True, True
    return objects[keep]
