"""Tests of reading and writing DOTA result files."""

import zipfile

import numpy as np
import pytest

from s2anet.errors import UserError
from s2anet.evaluation.results.dota_results import (
    find_results,
    read_results,
    write_submission,
    write_task1,
)
from s2anet.evaluation.submission import read_submission
from s2anet.structures.records import GroundTruth
from tests.support.readers_detections import build_quad_detections

LINE = "P1 0.5 0 0 4 0 4 2 0 2\n"


def read_detections(path):
    return read_results(find_results(path))


def test_task1_files_round_trip_through_directory_zip_and_single_file(tmp_path):
    polygons = np.arange(24.0).reshape(3, 4, 2)
    detections = build_quad_detections(
        polygons, np.array(["a_b.c", "船", "船"]), np.array([0.5, 1e-9, 0.25])
    )
    scenes = ["port 2 0.5", "a.b", "<i>&"]
    files = write_task1(
        tmp_path / "run/out", dict.fromkeys(scenes, detections), ["a_b.c", "船", "no"]
    )
    write_submission(tmp_path / "all.zip", files)
    for source in ("run/out", "run", "all.zip"):
        loaded = read_detections(tmp_path / source)
        assert list(loaded) == scenes
        for field in ("polygons", "names", "scores"):
            np.testing.assert_array_equal(
                getattr(loaded["port 2 0.5"], field), getattr(detections, field)
            )
    assert len(read_detections(files[1])["a.b"]) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_results_accepts_windows_encodings_and_task2(tmp_path, encoding):
    (tmp_path / "task2_ship.TXT").write_text("\r\n é\t0.5  1 2 3 4 \r\n \r\n", encoding=encoding)
    assert read_detections(tmp_path)["é"].corners.tolist() == [[[1, 2], [3, 2], [3, 4], [1, 4]]]


def test_read_results_accepts_macos_zip(tmp_path):
    path = tmp_path / "run.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run/Task1_XXX.txt", LINE)
        archive.writestr("__MACOSX/run/._Task1_XXX.txt", b"\0\xff")
    path.write_bytes(path.read_bytes().replace(b"XXX", "船".encode()))  # with no flag for UTF-8
    assert read_detections(path)["P1"].names.tolist() == ["船"]


@pytest.mark.parametrize(
    ("task", "line", "message"),
    [
        (1, b"P1 0.5 1 2 3 4", "6 fields, not 10"),
        (1, b"P1 0,5 0 0 4 0 4 2 0 2", "'0,5'"),
        (1, b"P1 nan 0 0 4 0 4 2 0 2", "not finite"),
        (1, b"P\xe9 0.5 0 0 4 0 4 2 0 2", "UTF-8"),
        (2, b"P1 0.5 50 50 10 10", "maximum is below"),
    ],
)
def test_read_results_invalid_line_reports_line_number(tmp_path, task, line, message):
    (tmp_path / f"Task{task}_ship.txt").write_bytes(b"\n\n" + line)
    with pytest.raises(UserError, match=f"Task{task}_ship.txt, line 3: .*{message}"):
        read_detections(tmp_path)


def test_find_results_invalid_source_raises(tmp_path):
    def assert_rejected(source, message):
        with pytest.raises(UserError, match=message):
            read_detections(tmp_path / source)

    assert_rejected(".", "found no Task1_<class>.txt")
    assert_rejected("absent", "do not exist")
    for run in ("one", "two"):
        (tmp_path / run).mkdir()
        (tmp_path / run / "Task1_ship.txt").write_text(LINE)
    assert_rejected(".", "more than one run's files: one/Task1_ship.txt, two/")
    write_submission(tmp_path / "cut.zip", [tmp_path / "one/Task1_ship.txt"])
    (tmp_path / "cut.zip").write_bytes((tmp_path / "cut.zip").read_bytes()[:-30])
    assert_rejected("cut.zip", "cannot read .*cut.zip")


@pytest.mark.parametrize(
    ("classes", "file_classes"),
    [
        (["storage tank", "Ship", "Small_Vehicle"], ["storage-tank", "ship", "small-vehicle"]),
        (["storage tank", "oil rig"], ["storage tank", "oil rig"]),
        (["storage tank", "storage-tank"], ["storage tank", "storage-tank"]),
        (["Ship"], ["Ship"]),
    ],
)
def test_task1_files_use_server_names_and_submission_restores_them(tmp_path, classes, file_classes):
    polygons = np.arange(len(classes) * 8.0).reshape(-1, 4, 2)
    detections = build_quad_detections(polygons, np.array(classes), np.ones(len(classes)))
    files = write_task1(tmp_path, {"P1": detections}, classes)
    assert [file.name for file in files] == [f"Task1_{name}.txt" for name in file_classes]
    submission = read_submission(
        tmp_path, {"P1": GroundTruth(polygons, detections.names, np.zeros(len(detections)))}
    )
    loaded = submission.detections["P1"]
    assert submission.notes == [] and sorted(submission.classes) == sorted(classes)
    assert loaded.names[loaded.corners[:, 0, 0].argsort()].tolist() == classes
