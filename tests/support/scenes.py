"""Small datasets of solid rectangles, whose pixels show where the labels must be."""

import cv2
import numpy as np
import shapely

from tests.support.oracles import box_to_shapely

BACKGROUND, FOREGROUND = 60, 255


def get_corners(box):
    return shapely.get_coordinates(box_to_shapely(box))[:4]


def format_label_line(box, name="ship", difficult=0):
    return " ".join([*(f"{value:.3f}" for value in get_corners(box).ravel()), name, str(difficult)])


def render_boxes(size, boxes):
    """Render `boxes` with 4x supersampling, so that edges have sub-pixel accuracy."""
    ys, xs = (np.mgrid[: 4 * size[1], : 4 * size[0]] + 0.5) / 4
    image = np.full((*xs.shape, 3), BACKGROUND, dtype=np.uint8)
    for shape in map(box_to_shapely, boxes):
        left, top, right, bottom = np.clip(np.multiply(shape.bounds, 4), 0, None).astype(int)
        region = np.s_[top : bottom + 1, left : right + 1]
        image[region][shapely.contains_xy(shape, xs[region], ys[region])] = FOREGROUND
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def write_scene(directory, name, size=(96, 64), objects=(), labels="labelTxt"):
    """`objects` holds (box, class) or (box, class, difficult). With labels=None, no label file."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    image = render_boxes(size, [box for box, *_ in objects])
    marker = np.frombuffer(f"{directory.name}{name}".encode(), dtype=np.uint8)[-size[0] :]
    image[0, : len(marker), 0] = marker // 4  # no two files have the same bytes
    cv2.imwrite(str(directory / "images" / f"{name}.png"), image)
    if labels:
        (directory / labels).mkdir(parents=True, exist_ok=True)
        lines = "".join(format_label_line(*item) + "\n" for item in objects)
        (directory / labels / f"{name}.txt").write_text(lines)


def write_scenes(directory, count, name="ship", **options):
    for index in range(count):
        objects = [((40 + index, 30, 40, 14, 0.3 * index), name)]
        write_scene(directory, f"{directory.name}{index}", objects=objects, **options)


def compute_pixel_iou(image, boxes):
    """Return the IoU of the foreground pixels of `image` and the pixels inside `boxes`."""
    renderings = image, render_boxes(image.shape[1::-1], boxes)
    actual, expected = (
        rendering[..., 1] > (BACKGROUND + FOREGROUND) / 2 for rendering in renderings
    )
    return (actual & expected).sum() / (actual | expected).sum()
