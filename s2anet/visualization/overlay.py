"""Overlays of ground truth and detection outlines on images."""

import colorsys
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import cv2
import numpy as np

from s2anet.structures.records import Detections, GroundTruth
from s2anet.visualization.fonts import TEXT_HEIGHT, render_text

MAX_SIDE = 2048  # of one panel; a larger image is downscaled before drawing
SUBPIXEL_BITS = 4
LINE_HEIGHT, MARGIN = 22, 8
MAX_NAMES_PER_CLASS = 10  # more would hide a crowded scene; the legend covers the rest
MAX_ARROWHEAD_LENGTH = 10  # in pixels
WHITE = (255, 255, 255)

Color = tuple[int, ...]


def _get_class_color(index: int) -> Color:
    """Return the BGR color of class `index`. Hues a golden angle apart stay distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.15 + index * 0.382) % 1, 0.85, 1)
    return tuple(round(255 * value) for value in (blue, green, red))


def draw_comparison(
    image: np.ndarray,
    labels: GroundTruth | None,
    detections: Detections,
    classes: Sequence[str],
    min_score: float = 0.3,
) -> np.ndarray:
    """Draw `labels`, if any, next to the `detections` that reach `min_score`, above a legend.

    Each panel is a copy of the BGR `image`. The order of `classes` determines the colors.
    """
    image, scale = _limit_size(image)
    colors = {name: _get_class_color(index) for index, name in enumerate(classes)}
    panel_items: dict[str, GroundTruth | Detections] = {} if labels is None else {"labels": labels}
    panel_items[f"score >= {min_score}"] = detections[detections.scores >= min_score]

    headings = detections.headings
    heading_classes = set() if headings is None else set(detections.names[~np.isnan(headings)])
    panels = []
    for title, items in panel_items.items():
        header = render_text_bar([(f"{title}: {len(items)}", WHITE)], image.shape[1])
        panel = np.vstack([header, _draw_outlines(image, items, scale, colors, heading_classes)])
        panels.append(np.pad(panel, ((0, 0), (2, 2), (0, 0))))
    canvas = np.hstack(panels)
    drawn_names = {name for items in panel_items.values() for name in items.names}
    legend = [(name, color) for name, color in colors.items() if name in drawn_names]
    return np.vstack([canvas, render_text_bar(legend, canvas.shape[1])])


def draw_labels(
    image: np.ndarray,
    labels: GroundTruth | None,
    classes: Sequence[str],
    heading_classes: Collection[str] = (),
) -> np.ndarray:
    """Draw `labels` with their names on a copy of the BGR `image`, above a legend of class counts.

    The order of `classes` determines the colors. Objects of `heading_classes` get an arrow.
    """
    image, scale = _limit_size(image)
    if not labels:
        caption = "no label file" if labels is None else "no objects"
        return np.vstack([image, render_text_bar([(caption, WHITE)], image.shape[1])])
    colors = {name: _get_class_color(index) for index, name in enumerate(classes)}
    canvas = _draw_outlines(image, labels, scale, colors, heading_classes)
    _draw_class_names(canvas, labels, scale, colors)
    counts = Counter(labels.names.tolist())
    legend = [(f"{name}: {counts[name]}", color) for name, color in colors.items() if counts[name]]
    return np.vstack([canvas, render_text_bar(legend, canvas.shape[1])])


def _limit_size(image: np.ndarray) -> tuple[np.ndarray, float]:
    scale = min(1, MAX_SIDE / max(image.shape[:2]))
    if scale < 1:
        size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return image, scale


def _draw_outlines(
    image: np.ndarray,
    items: GroundTruth | Detections,
    scale: float,
    colors: Mapping[str, Color],
    heading_classes: Collection[str],
) -> np.ndarray:
    canvas = image.copy()
    headings = np.full(len(items), np.nan) if items.headings is None else items.headings
    for polygon, name, heading in zip(items.corners * scale, items.names, headings, strict=True):
        draw_line(canvas, np.vstack([polygon, polygon[:1]]), colors[name])
        if name in heading_classes and not np.isnan(heading):
            draw_line(canvas, _build_arrow(polygon), colors[name])
    return canvas


def _build_arrow(corners: np.ndarray) -> np.ndarray:
    """Return a polyline from the center to the front edge, with an arrowhead inside `corners`."""
    center, tip = corners.mean(axis=0), corners[:2].mean(axis=0)
    length = max(math.dist(center, tip), 1e-6)
    head_length = min(0.5 * length, 0.4 * math.dist(*corners[:2]), MAX_ARROWHEAD_LENGTH)
    dx, dy = (tip - center) * head_length / length
    head_base, head_offset = tip - np.array([dx, dy]), 0.7 * np.array([-dy, dx])
    return np.array([center, tip, head_base + head_offset, tip, head_base - head_offset])


def draw_line(canvas: np.ndarray, points: np.ndarray, color: Color) -> None:
    """Draw an antialiased polyline through (n, 2) `points` on `canvas`, in the BGR `color`."""
    # In OpenCV, integer coordinates are pixel centers.
    fixed_point = ((points - 0.5).clip(-1e6, 1e6) * 2**SUBPIXEL_BITS).round().astype(np.int32)
    cv2.polylines(canvas, [fixed_point], False, color, 1, cv2.LINE_AA, SUBPIXEL_BITS)


def _draw_class_names(
    canvas: np.ndarray, labels: GroundTruth, scale: float, colors: Mapping[str, Color]
) -> None:
    """Draw each class name above its object's top corner, unless it would overlap another name."""
    occupied, name_counts = np.zeros(canvas.shape[:2], dtype=bool), Counter[str]()
    for polygon, name in zip(labels.polygons * scale, labels.names.tolist(), strict=True):
        text_mask, (x, y) = render_text(name), polygon[polygon[:, 1].argmin()]
        left = int(max(0, min(x, canvas.shape[1] - text_mask.shape[1])))
        top = int(max(0, y - TEXT_HEIGHT))
        region = np.s_[top : top + TEXT_HEIGHT, left : left + text_mask.shape[1]]
        if name_counts[name] < MAX_NAMES_PER_CLASS and not occupied[region].any():
            name_counts[name], occupied[region] = name_counts[name] + 1, True
            canvas[region] //= 4
            _blend_text(canvas[region], text_mask, colors[name])


def render_text_bar(entries: Sequence[tuple[str, Color]], width: int) -> np.ndarray:
    """Render the (text, color) `entries` on black, wrapped at `width` pixels."""
    lines, x = [np.zeros((LINE_HEIGHT, width, 3), dtype=np.uint8)], MARGIN
    for text, color in entries:
        text_mask = render_text(text)
        if x > MARGIN and x + text_mask.shape[1] > width:
            lines.append(np.zeros_like(lines[0]))
            x = MARGIN
        _blend_text(lines[-1][(LINE_HEIGHT - TEXT_HEIGHT) // 2 :, x:], text_mask, color)
        x += text_mask.shape[1] + 2 * MARGIN
    return np.vstack(lines)


def _blend_text(background: np.ndarray, text_mask: np.ndarray, color: Color) -> None:
    """Blend `text_mask` into the top left corner of `background`, clipped to its size."""
    background = background[: text_mask.shape[0], : text_mask.shape[1]]
    alpha = text_mask[: background.shape[0], : background.shape[1]]
    text_color = np.add(color, np.subtract(WHITE, color) / 3)  # pure blue is hard to read on black
    background[:] = background * (1 - alpha) + alpha * text_color
