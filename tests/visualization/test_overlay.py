"""Tests of overlays and text rendering."""

import numpy as np
import pytest

from s2anet.structures.records import GroundTruth
from s2anet.visualization import fonts
from s2anet.visualization.overlay import LINE_HEIGHT, MAX_SIDE, draw_comparison, draw_labels
from tests.support.readers_detections import build_quad_detections
from tests.support.scenes import get_corners


def test_draw_comparison_puts_labels_left_and_confident_detections_right():
    image = np.zeros((100, 2 * MAX_SIDE, 3), dtype=np.uint8)  # drawn at half its size
    polygons = np.array([get_corners((x, 50, 40, 20, 0)) for x in (100, 300, 500)])
    labels = GroundTruth(polygons[:1], np.array(["ship"]), np.array([0]))
    detections = build_quad_detections(
        polygons[1:], np.array(["ship", "ship"]), np.array([0.9, 0.1])
    )
    overlay = draw_comparison(image, labels, detections, ["ship"])[LINE_HEIGHT:][:50]
    for panel, center in zip(np.hsplit(overlay, 2), (50, 150), strict=True):
        rows, columns = np.nonzero(panel[:, 2:].any(axis=2))
        extent = columns.min(), columns.max(), rows.min(), rows.max()
        np.testing.assert_allclose(extent, (center - 10, center + 10, 20, 30), atol=2)
    assert not image.any()


@pytest.mark.filterwarnings("ignore:no installed font")
@pytest.mark.parametrize("names", [("kö", "kå"), ("кот", "пёс"), ("船", "车")])
def test_draw_labels_distinguishes_names_in_any_script(names):
    image, polygons = np.zeros((80, 200, 3), dtype=np.uint8), get_corners((60, 50, 40, 20, 0))[None]
    first, second = (
        draw_labels(image, GroundTruth(polygons, np.array([name]), np.array([0])), [name])
        for name in names
    )
    assert (first[:38] != second[:38]).any() and (first[80:] != second[80:]).any()


def test_render_text_without_font_draws_code_points(monkeypatch):
    monkeypatch.setattr(fonts, "_list_system_fonts", list)
    with pytest.warns(UserWarning, match="no installed font"):
        text_mask = fonts.render_text("a艇")
    np.testing.assert_array_equal(text_mask, fonts.render_text("a[U+8247]"))
