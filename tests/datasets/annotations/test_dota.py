"""DOTA's label files, class order and result files."""

import numpy as np
import pytest

from s2anet.datasets.annotations.classes import order_classes
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.errors import UserError
from s2anet.evaluation.results.dota_results import write_task1
from tests.support.readers_detections import build_quad_detections

LABEL_TEXT = "1 2 9 2 9 6 1 6 ship 0\n-3 0.5 1e1 0 10 4 0 4 kö 1\n"
FILE_VARIANTS = {
    "clean": LABEL_TEXT.encode(),
    "headers": f"imagesource:GoogleEarth\ngsd:null\nacquisition dates: 2018\n{LABEL_TEXT}".encode(),
    "bom": LABEL_TEXT.encode("utf-8-sig"),
    "utf-16": LABEL_TEXT.encode("utf-16"),
    "crlf and blank lines": LABEL_TEXT.replace("\n", " \r\n\r\n").encode(),
    "cr and tabs": LABEL_TEXT.replace("\n", "\r").replace(" ", "\t").encode(),
    "no flag": LABEL_TEXT.replace("ship 0", "ship").encode(),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_read_labels_file_variants_give_same_objects(tmp_path, variant):
    (tmp_path / "a.txt").write_bytes(FILE_VARIANTS[variant])
    objects = read_labels(tmp_path / "a.txt")
    assert objects.polygons[:, :2].tolist() == [[[1, 2], [9, 2]], [[-3, 0.5], [10, 0]]]
    assert objects.names.tolist() == ["ship", "kö"]
    assert objects.difficulty.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1 2 9 2 9 6 ship 0", "8 fields"),
        (b"1 2 9 2 9 6 1 6 7 ship 0", "11 fields"),
        (b"1 2 9 2 9 6 1 6 ship 0,checked", "11 fields"),
        (b"1 2 9 2 9 6 1 6,5 ship 0", "'6,5' is not a number: write decimal commas"),
        (b"1 2 9 2 9 6 1 nan ship 0", "'nan' is not a number"),
        (b"1 2 9 2 9 6 1 6 ship 0.93", "difficult flag is '0.93'"),
        (b"0 .1 .2 .9 .2 .9 .6 .1 .6", "no class name"),
        (b"1 2 9 2 9 6 1 6 ../ship 0", "slash"),
        (b"1 2 9 2 9 6 1 6 k\xf6 0", "UTF-8"),
    ],
)
def test_read_labels_malformed_line_reports_line_number(tmp_path, line, cause):
    (tmp_path / "a.txt").write_bytes(b"gsd:0.1\n1 2 9 2 9 6 1 6 ship 0\n" + line)
    with pytest.raises(UserError, match=rf"a\.txt, line 3: .*{cause}"):
        read_labels(tmp_path / "a.txt")


def test_order_classes_mixed_names_puts_dota_first():
    names = {"zebra", "ship", "helipad", "ant", "plane"}
    assert order_classes(names) == ("plane", "ship", "helipad", "ant", "zebra")


def test_write_task1_preserves_close_scores_and_writes_every_class(tmp_path):
    (tmp_path / "Task1_earlier.txt").touch()
    scores = np.float32([0.5, np.nextafter(np.float32(0.5), 1)])
    detections = build_quad_detections(
        np.arange(16.0).reshape(2, 4, 2), np.array(["ship", "ship"]), scores
    )
    write_task1(tmp_path, {"P1": detections}, ["plane", "ship"])
    assert sorted(p.name for p in tmp_path.iterdir()) == ["Task1_plane.txt", "Task1_ship.txt"]
    rows = [line.split(" ") for line in (tmp_path / "Task1_ship.txt").read_text().splitlines()]
    assert [row[0] for row in rows] == ["P1", "P1"]
    assert np.float32([row[1] for row in rows]).tolist() == scores.tolist()
    assert np.float32([row[2:] for row in rows]).ravel().tolist() == list(range(16))
