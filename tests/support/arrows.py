"""Rectangles with a red front half, whose heading can be read from the pixels."""

import cv2
import numpy as np

CELL_SIZE = 48
# The length, width and color of each class. Planes are wider than long.
CLASSES = {
    "ship": (34, 16, (255, 255, 255)),
    "plane": (22, 32, (255, 200, 0)),
    "tennis-court": (26, 20, (160, 255, 0)),  # has no front in DOTA
}


def compute_corners(x, y, heading, length=34, width=16):
    """Return (4, 2) corners, clockwise from the front left as in DOTA."""
    forward = np.array([np.cos(heading), np.sin(heading)])
    right = np.array([-forward[1], forward[0]])
    signs = np.array([[1, -1], [1, 1], [-1, 1], [-1, -1]])
    return (x, y) + signs @ np.array([forward * length / 2, right * width / 2])


def is_red_ahead(image, x, y, heading, distance):
    """Return whether `image` is red `distance` pixels ahead of (`x`, `y`), and not behind it."""
    step = distance * np.array([np.cos(heading), np.sin(heading)])
    ahead, behind = (
        image[int(row), int(column)]
        for column, row in (np.add((x, y), step), np.subtract((x, y), step))
    )
    return ahead[2] > 200 > 100 > ahead[0] and behind[0] > 150


def write_split(directory, sizes, seed, zooms=(1,)):
    """Write a DOTA split with one image for each of `sizes`, and one object in each grid cell."""
    rng = np.random.RandomState(seed)
    for name in "images", "labelTxt":
        (directory / name).mkdir(parents=True)
    for index, (width, height) in enumerate(sizes):
        cells = np.array([*np.ndindex(width // CELL_SIZE, height // CELL_SIZE)])
        names = rng.choice(list(CLASSES), len(cells), p=(0.45, 0.45, 0.1))
        zoom = zooms[index % len(zooms)]
        polygons = [
            compute_corners(
                *center, rng.uniform(0, 2 * np.pi), *np.multiply(CLASSES[name][:2], zoom)
            )
            for center, name in zip((cells + 0.5) * CELL_SIZE, names, strict=True)
        ]
        image = _draw_arrows((width, height), polygons, [CLASSES[name][2] for name in names])
        cv2.imwrite(str(directory / f"images/{directory.name}{index}.png"), image)
        rows = zip(polygons, names, strict=True)
        lines = [f"{' '.join(map(str, polygon.ravel()))} {name} 0\n" for polygon, name in rows]
        (directory / f"labelTxt/{directory.name}{index}.txt").write_text("".join(lines))


def _draw_arrows(size, polygons, body_colors):
    image = np.full((size[1], size[0], 3), 70, np.uint8)
    for (a, b, c, d), body_color in zip(polygons, body_colors, strict=True):
        front_half = [a, b, (b + c) / 2, (a + d) / 2]
        for polygon, color in ([a, b, c, d], body_color), (front_half, (0, 0, 255)):
            points = ((np.array(polygon) - 0.5) * 16).round().astype(np.int32)
            cv2.fillConvexPoly(image, points, color, shift=4)
    return image
