"""Zoomed views of anchors and AlignConv's sampling points, as in the paper's figure."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from s2anet.structures.boxes import boxes_to_polygons
from s2anet.visualization.overlay import WHITE, draw_line, render_text_bar

PANEL_SIZE, MAX_COLUMNS = 256, 4
CONTEXT_RATIO = 1.3  # the extent of a panel, relative to the extent of its boxes
COLORS = {
    "square anchor": (255, 160, 60),
    "refined anchor": (0, 165, 255),
    "detection": (80, 255, 80),
    "sampling points": (60, 60, 255),
}


class Alignment(NamedTuple):
    """The (5,) boxes and (9, 2) sampling points of one feature map location, in image pixels."""

    title: str
    square_anchor: np.ndarray
    refined_anchor: np.ndarray
    detection: np.ndarray
    points: np.ndarray


def draw_alignments(image: np.ndarray, alignments: Sequence[Alignment]) -> np.ndarray:
    """Return a grid with one zoomed crop of the BGR `image` for each of `alignments`."""
    panels = [_draw_panel(image, alignment) for alignment in alignments]
    columns = min(MAX_COLUMNS, len(panels))
    panels += [np.zeros_like(panels[0])] * (-len(panels) % columns)
    rows = [np.hstack(panels[start : start + columns]) for start in range(0, len(panels), columns)]
    return np.vstack([*rows, render_text_bar(list(COLORS.items()), rows[0].shape[1])])


def _draw_panel(image: np.ndarray, alignment: Alignment) -> np.ndarray:
    title, *boxes, points = alignment
    outlines = boxes_to_polygons(np.array(boxes))
    low, high = outlines.min(axis=(0, 1)), outlines.max(axis=(0, 1))
    scale = PANEL_SIZE / (CONTEXT_RATIO * (high - low).max())
    offset = PANEL_SIZE / 2 - scale * (low + high) / 2
    # In OpenCV, integer coordinates are pixel centers.
    matrix = np.column_stack([scale * np.eye(2), offset + scale / 2 - 0.5])
    panel = cv2.warpAffine(image, matrix, (PANEL_SIZE, PANEL_SIZE), flags=cv2.INTER_CUBIC)
    for corners, color in zip(outlines * scale + offset, COLORS.values(), strict=False):
        draw_line(panel, np.vstack([corners, corners[:1]]), color)
    for x, y in np.floor(points * scale + offset).astype(int).tolist():
        cv2.circle(panel, (x, y), 3, COLORS["sampling points"], -1, cv2.LINE_AA)
    panel = np.vstack([render_text_bar([(title, WHITE)], PANEL_SIZE), panel])
    return np.pad(panel, ((0, 2), (1, 1), (0, 0)))
