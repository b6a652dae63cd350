"""Synthetic coastal scenes with ships, planes and vehicles, for the demo and the GIS tutorial."""

import json
import math
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from s2anet.datasets.annotations.formats.dota import write_labels
from s2anet.datasets.images.io import write_image
from s2anet.errors import UserError
from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.records import GroundTruth

Outline = Sequence[tuple[float, float]]


class Template(NamedTuple):
    """The placement and shape of the objects of one class."""

    on_water: bool
    length_range: tuple[float, float]  # pixels
    aspect_ratio: float
    max_per_row: int
    # Half outlines, which are mirrored about the long axis. The box is [-1, 1] x [-1, 1].
    body: Outline
    detail: Outline


SHIP_BODY = [(1, 0), (0.75, 0.65), (0.35, 1), (-0.85, 1), (-1, 0.7)]
PLANE_FRONT = [(1, 0), (0.8, 0.15), (0.3, 0.15), (-0.25, 1), (-0.42, 1), (-0.15, 0.15)]
PLANE_BODY = [*PLANE_FRONT, (-0.7, 0.12), (-0.9, 0.42), (-1, 0.42), (-0.95, 0.05)]
VEHICLE_BODY = [(1, 1), (-1, 1)]
# Columns: on_water, length_range, aspect_ratio, max_per_row, body, detail.
TEMPLATES = {
    "ship": Template(True, (44, 84), 3.6, 3, SHIP_BODY, [(0.05, 0.55), (-0.65, 0.55)]),
    "plane": Template(False, (40, 64), 1.2, 1, PLANE_BODY, [(0.82, 0.07), (0.68, 0.09)]),
    "large-vehicle": Template(False, (30, 46), 2.7, 4, VEHICLE_BODY, [(0.75, 0.85), (0.5, 0.85)]),
}
WATER_COLOR, GRASS_COLOR, APRON_COLOR = (105, 75, 35), (70, 110, 95), (120, 125, 128)
SUBPIXEL_BITS = 4

MAP_CRS, MAP_ORIGIN = "EPSG:32631", np.array([500_000, 6_100_000])  # in the open North Sea
METERS_PER_PIXEL = 0.5
MAP_SCENE_SIZE = 1280  # pixels


def write_split(directory: Path, scene_count: int, seed: int, size: int = 416) -> None:
    """Write `scene_count` labeled images of `size` x `size` pixels to `directory`, as in DOTA."""
    for name in ("images", "labelTxt"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(scene_count):
        image, objects = draw_scene(np.random.default_rng([seed, index]), size)
        name = f"{directory.name}_{index:03}"
        write_image(directory / "images" / f"{name}.png", image)
        write_labels(directory / "labelTxt" / f"{name}.txt", objects)


def write_map_data(directory: Path) -> None:
    """Write a GeoTIFF with a GeoJSON layer of labels, and an unlabeled GeoTIFF, to `directory`."""
    if not find_spec("rasterio"):
        raise UserError("--map-data needs rasterio: pip install 's2anet[geo]'")
    objects = _write_geotiff(directory / "labelled/west.tif", 0)
    _write_geotiff(directory / "new/east.tif", 1)
    # An object is drawn with its front on the second edge, and a label starts with the front.
    rings = objects.polygons[:, [1, 2, 3, 0, 1]] * (METERS_PER_PIXEL, -METERS_PER_PIXEL)
    features = [
        {
            "type": "Feature",
            "properties": {"kind": name},
            "geometry": {"type": "Polygon", "coordinates": [ring.round(3).tolist()]},
        }
        for name, ring in zip(objects.names.tolist(), MAP_ORIGIN + rings, strict=True)
    ]
    crs = {"type": "name", "properties": {"name": MAP_CRS}}
    layer = {"type": "FeatureCollection", "crs": crs, "features": features}
    (directory / "labelled/objects.geojson").write_text(json.dumps(layer))


def draw_scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, GroundTruth]:
    """Return a random (`size`, `size`, 3) BGR image and its objects, which do not overlap."""
    elevation = _sample_noise(rng, size, 3)
    is_water = elevation < np.quantile(elevation, 0.42)
    land = np.where(_sample_noise(rng, size, 5)[..., None] > 0, GRASS_COLOR, APRON_COLOR)
    background = np.where(is_water[..., None], WATER_COLOR, land) + rng.normal(0, 8, 3)
    background += 5 * _sample_noise(rng, size, 24)[..., None]
    image = cv2.GaussianBlur(background, (0, 0), 1.5).clip(0, 255).astype(np.uint8)

    polygons, names = [], []
    occupied = shapely.box(0, 0, size, size).exterior
    for name in rng.choice(list(TEMPLATES), size**2 // 2500):
        template = TEMPLATES[name]
        for box in _sample_box_row(rng, template, size):
            (corners,) = boxes_to_polygons(box[None])
            footprint = shapely.Polygon(corners).buffer(2)
            x, y = corners.clip(0, size - 1).astype(int).T
            if footprint.intersects(occupied) or (is_water[y, x] != template.on_water).any():
                break
            occupied = occupied.union(footprint)
            _draw_object(rng, image, template, corners)
            polygons.append(corners)
            names.append(name)

    image = (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)
    flags = np.zeros(len(names), dtype=int)
    return image, GroundTruth(np.reshape(polygons, (-1, 4, 2)), np.array(names, dtype=str), flags)


def _sample_noise(rng: np.random.Generator, size: int, grid_size: int) -> np.ndarray:
    grid = rng.normal(size=(grid_size, grid_size))
    return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)


def _sample_box_row(rng: np.random.Generator, template: Template, size: int) -> list[np.ndarray]:
    """Sample parallel boxes side by side, like moored ships or parked trucks."""
    length, theta = rng.uniform(*template.length_range), rng.uniform(-math.pi, math.pi)
    start, width = rng.uniform(0, size, 2), length / template.aspect_ratio
    step = (width + rng.uniform(5, 9)) * np.array([-math.sin(theta), math.cos(theta)])
    centers = start + step * np.arange(rng.integers(1, template.max_per_row + 1))[:, None]
    return [np.array([*c, length, width, theta]) for c in centers if 0 < c.min() <= c.max() < size]


def _draw_object(
    rng: np.random.Generator, image: np.ndarray, template: Template, corners: np.ndarray
) -> None:
    axes = np.array([corners[1] - corners[0], corners[3] - corners[0]]) / 2
    body_color = rng.uniform(185, 235) + rng.normal(0, 10, 3)
    for half_outline, color, offset in (
        (template.body, np.full(3, 45), 1.5),  # the shadow
        (template.body, body_color, 0),
        (template.detail, body_color * 0.45, 0),
    ):
        outline = np.vstack([half_outline, np.multiply(half_outline[::-1], (1, -1))])
        points = (outline @ axes + corners.mean(axis=0) + offset - 0.5) * 2**SUBPIXEL_BITS
        contours = [points.round().astype(np.int32)]
        cv2.fillPoly(image, contours, color.clip(0, 255).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)


def _write_geotiff(path: Path, index: int) -> GroundTruth:
    """Write the scene at position `index` of a west-to-east row, and return its objects."""
    rasterio, size = import_module("rasterio"), MAP_SCENE_SIZE
    image, objects = draw_scene(np.random.default_rng(index), size)
    west, north = MAP_ORIGIN[0] + index * size * METERS_PER_PIXEL, MAP_ORIGIN[1]
    transform = rasterio.Affine(METERS_PER_PIXEL, 0, west, 0, -METERS_PER_PIXEL, north)
    path.parent.mkdir()
    with rasterio.open(path, "w", "GTiff", size, size, 3, MAP_CRS, transform, "uint8") as file:
        file.write(image[..., ::-1].transpose(2, 0, 1))
    return objects
