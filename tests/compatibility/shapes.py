"""Bright ships and dark planes, as plain rectangles. A tiny model learns them in seconds."""

import cv2
import numpy as np

CLASS_INTENSITIES = {"plane": 10, "ship": 245}
CELL_SIZE = 48  # each object has a cell of its own, so that none overlap


def write_split(directory, sizes, seed):
    # RandomState, unlike Generator, promises the same numbers in every release of numpy.
    rng = np.random.RandomState(seed)
    for part in "images", "labelTxt":
        (directory / part).mkdir(parents=True)
    for index, (width, height) in enumerate(sizes):
        image, lines = np.full((height, width, 3), 125, np.uint8), []
        for row, column in np.ndindex(height // CELL_SIZE, width // CELL_SIZE):
            center = (np.array([column, row]) + 0.5) * CELL_SIZE + rng.uniform(-4, 4, 2)
            sides = rng.uniform(30, 38), rng.uniform(15, 20)
            corners = cv2.boxPoints((tuple(center), sides, rng.uniform(-90, 90))).round()
            name = rng.choice(list(CLASS_INTENSITIES))
            cv2.fillConvexPoly(image, corners.astype(np.int32), (CLASS_INTENSITIES[name],) * 3)
            lines.append(" ".join([*(f"{value + 0.5}" for value in corners.ravel()), name, "0\n"]))
        cv2.imwrite(str(directory / f"images/{directory.name}{index}.png"), image)
        (directory / f"labelTxt/{directory.name}{index}.txt").write_text("".join(lines))


def write_data(root):
    """The first validation scene is one tile, and the second takes several."""
    write_split(root / "train", [(96, 96)] * 48, seed=0)
    write_split(root / "val", [(96, 96), (192, 144)], seed=1)
