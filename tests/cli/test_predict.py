"""Tests of `s2anet predict` with a fake backend."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pyogrio
import pytest
import shapely
from rasterio import Affine, warp

from s2anet.apis.backends import loading
from s2anet.apis.prediction import outputs
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.images import routing
from tests.support.fake_backend import FakeBackend, draw_boxes
from tests.support.paths import REPOSITORY_ROOT
from tests.support.rasters import UTM, write_tiff
from tests.support.scenes import format_label_line

SHIP = (210, 112, 70, 20, 0)
SCENE = draw_boxes((416, 320), [SHIP])


@pytest.fixture
def predict(s2anet, monkeypatch):
    monkeypatch.setattr(loading, "load_backend", lambda *_: FakeBackend(notes=["A fake model"]))
    Path("images/more").mkdir(parents=True)
    write_tiff(Path("images/map.tif"), SCENE.astype(np.uint16) * 9, photometric="RGB", **UTM)
    cv2.imwrite("images/more/photo.PNG", SCENE)
    cv2.imwrite("images/more/sea.jpg", draw_boxes((50, 40), []))
    Path("images/._photo.png").write_text("metadata")
    Path("images/notes.txt").write_text("not an image")
    return lambda *arguments: s2anet("predict", "model.pth", *arguments)


def test_predict_geotiff_writes_map_layer(predict):
    status, output = predict("images/map.tif", "--out", "new/ships.geojson")
    assert status == 0 and "A fake model" in output and "Detecting" in output
    assert "images/map.tif: bands 1 2 3, range 540 2295 (the range is estimated" in output
    assert "images/map.tif: in tiles of 128 that overlap by 32, at native scale" in output
    meta, _, geometry, columns = pyogrio.raw.read("new/ships.geojson")
    fields = {name: column[0] for name, column in zip(meta["fields"], columns, strict=True)}
    assert [fields["length_m"], fields["width_m"]] == pytest.approx([35, 10], rel=1e-3)
    lon, lat = shapely.get_coordinates(shapely.centroid(shapely.from_wkb(geometry))).T
    center = np.ravel(warp.transform(meta["crs"], UTM["crs"], lon, lat))
    np.testing.assert_allclose(center, UTM["transform"] * SHIP[:2], rtol=0, atol=1e-3)
    assert [path.name for path in Path("new").iterdir()] == ["ships.geojson"]


def test_predict_no_georeference_writes_separate_pixel_layer(predict):
    def read_bounds(path):
        (feature,) = json.loads(Path(path).read_text())["features"]
        return shapely.geometry.shape(feature["geometry"]).bounds

    status, output = predict("images/more/photo.PNG", "--out", "a.geojson")
    assert status == 0 and "a.geojson is in pixel coordinates" in output
    assert read_bounds("a.geojson") == (175, 102, 245, 122)
    status, output = predict("images", "--out", "a.geojson")
    assert status == 0 and "a.pixels.geojson is in pixel coordinates" in output
    assert read_bounds("a.pixels.geojson") == (175, 102, 245, 122)
    assert read_bounds("a.geojson")[0] < 5
    predict("images/more/sea.jpg", "--out", "a.geojson")
    assert pyogrio.read_info("a.geojson")["features"] == 0


def test_predict_multiple_outputs_are_written_and_scorable(predict, s2anet):
    Path("results").mkdir()
    Path("results/Task1_earlier.txt").touch()
    arguments = "--out=results", "--out=a.json", "--out=a.csv", "--show-dir=images/previews"
    for _ in range(2):  # the second run skips the previews
        status, output = predict("images", "./images/more/../map.tif", *arguments)
        assert status == 0 and "Found 2 objects in 3 images" in output
    assert output.count("in tiles of 128") == 2 and "2 images in total: in tiles" in output
    images = json.loads(Path("a.json").read_text())["images"]
    assert [len(image["detections"]) for image in images] == [1, 1, 0]
    assert len(Path("a.csv").read_text().splitlines()) == 3
    assert {path.name for path in Path("images/previews").iterdir()} == {
        ".s2anet-ignore",
        "map.png",
        "photo.png",
        "sea.png",
    }
    assert {path.name for path in Path("results").iterdir()} == {
        "Task1_ship.txt",
        "Task1_plane.txt",
    }

    Path("labelTxt").mkdir()
    for name in "map", "photo":
        Path(f"labelTxt/{name}.txt").write_text(format_label_line(SHIP))
    s2anet("eval", "--labels", "labelTxt", "--detections", "results", "--json", "score.json")
    assert json.loads(Path("score.json").read_text())["mAP"] == pytest.approx(1)


def test_predict_single_image_writes_labels_and_downscaled_preview(predict, monkeypatch):
    monkeypatch.setattr(outputs, "PREVIEW_SIDE", 208)
    assert predict("images/more/photo.PNG", "--out", "a.txt", "--out", "a.png")[0] == 0
    np.testing.assert_allclose(read_labels(Path("a.txt")).polygons.mean(axis=1), [SHIP[:2]])
    image = cv2.imread("a.png").astype(int)
    is_colored, is_object = np.ptp(image, axis=2) > 60, (image == 255).all(axis=2)
    ship = np.s_[30:150]  # between the title and the legend
    outline, object_pixels = np.argwhere(is_colored[ship]), np.argwhere(is_object[ship])
    assert np.ptp(outline, axis=0) == pytest.approx([10, 35], abs=2)
    assert outline.mean(axis=0) == pytest.approx(object_pixels.mean(axis=0), abs=1)


def test_predict_batched_small_images_match_unbatched(predict, monkeypatch):
    backend = FakeBackend()
    monkeypatch.setattr(loading, "load_backend", lambda *_: backend)
    Path("many").mkdir()
    for k in range(9):
        image = draw_boxes((100, 90 if k == 7 else 80), [(30 + 4 * k, 40, 40, 12, 0)] * (k != 2))
        write_tiff(Path(f"many/{k}.tif"), image * (k != 1), photometric="RGB", nodata=0)
    Path("many/5.tif").write_text("not an image")

    def run(batch_size):
        backend.batches.clear()
        status, output = predict("many", "--out", "a.csv", "--batch-size", str(batch_size))
        assert status == 1 and "1 of 9 images failed" in output and "many/5.tif" in output
        return Path("a.csv").read_text(), [len(images) for images, _ in backend.batches]

    unbatched, batched = run(1), run(4)
    assert batched[0] == unbatched[0] and len(unbatched[0].splitlines()) == 1 + 6
    assert (unbatched[1], batched[1]) == ([1] * 7, [3, 1, 1, 1, 1])


def test_predict_video_directory_is_identified(predict):
    Path("flights").mkdir()
    Path("flights/first.MP4").write_bytes(b"not decoded")
    status, output = predict("flights", "--out", "a.json")
    assert status == 1 and "first.MP4" in output and "is a video" in output


def test_predict_unreadable_images_keep_other_results(predict):
    Path("images/bad.png").write_text("not an image")
    Path("images/gone.png").symlink_to("nowhere.png")
    content = write_tiff(Path("images/cut.tif"), SCENE, **UTM).read_bytes()
    Path("images/cut.tif").write_bytes(content[: len(content) // 2])
    status, output = predict("images", "--out", "a.json")
    assert status == 1 and "3 of 6 images failed" in output
    assert all(f"cannot read images/{name}" in output for name in ("bad.png", "gone", "cut.tif"))
    written = Path("a.json").read_text()
    assert len(json.loads(written)["images"]) == 3
    assert predict("images/bad.png", "--out", "a.json")[0] == 1
    assert Path("a.json").read_text() == written


def test_predict_without_rasterio_rejects_only_map_layers(predict, monkeypatch):
    monkeypatch.setattr(routing, "find_spec", lambda name: None)
    status, output = predict("images/map.tif", "--out", "a.geojson")
    assert status == 1 and "needs rasterio" in output and not Path("a.geojson").exists()
    status, output = predict("images/map.tif", "--out", "a.csv")
    assert status == 0 and "pixel coordinates only" in output and "Found 1 object" in output


@pytest.mark.parametrize("crs", ["EPSG:4326", "IAU_2015:49910"], ids=["mislabeled", "Mars"])
def test_predict_invalid_georeference_rejects_map_layer_before_inference(predict, monkeypatch, crs):
    backend = FakeBackend()
    monkeypatch.setattr(loading, "load_backend", lambda *_: backend)
    write_tiff(Path("off.tif"), SCENE, crs=crs, transform=Affine(1, 0, 9000, 0, -1, 9000))
    status, output = predict("off.tif", "--out", "a.geojson")
    assert status == 1 and "off.tif: the coordinates" in output and len(output) < 500
    assert not backend.batches
    status, output = predict("off.tif", "--out", "a.csv")
    assert status == 0 and "1 object" in output
    assert "pixel coordinates only, because the coordinates" in output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_predict_non_utf8_name_keeps_other_results(predict):
    sys.stderr.reconfigure(errors="backslashreplace")  # as it is outside pytest
    Path("images/map.tif").rename(os.fsdecode(b"images/caf\xe9.tif"))
    status, output = predict("images", "--out", "a.json")
    assert status == 1 and "GDAL needs a path in UTF-8" in output
    assert len(json.loads(Path("a.json").read_text())["images"]) == 2
    Path("two\nlines.png").touch()
    for images in "images", "two\nlines.png":
        status, output = predict(images, "--out", "results")
        assert status == 1 and "not one line of UTF-8" in output and "Detecting" not in output


def test_predict_class_with_slash_is_rejected_before_inference(predict, monkeypatch):
    monkeypatch.setattr(loading, "load_backend", lambda *_: FakeBackend(classes=("a/b", "c")))
    status, output = predict("images", "--out", "results")
    assert status == 1 and "'a/b' contains a slash" in output and "Detecting" not in output
    assert predict("images", "--out", "a.csv")[0] == 0


def test_predict_printed_pixel_settings_are_valid_flags(predict):
    decibels = SCENE.astype(np.float32) / 10 - 30
    decibels[:50] = np.finfo(np.float32).min
    write_tiff(Path("db.tif"), decibels, **UTM)
    assert "range -24 -4.5 (" in predict("db.tif", "--out", "a.json")[1]  # nodata is undeclared
    for nodata in "-3.402823466e+38", "-inf":
        status, output = predict(*f"db.tif --out a.json --nodata {nodata} --range -3e1 -.5".split())
        assert status == 0 and f"range -30 -0.5, nodata {nodata}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent --out a.json", "absent does not exist"),
        ("empty --out a.json", "empty contains no images"),
        ("images --out a.shp", "--out a.shp must end in"),
        ("images --out a.png", "takes one image, got 3"),
        ("images/more/sea.jpg --out images/more/sea.jpg", "is an input"),
        ("images --out images/notes.txt/a.json", "cannot write in images/notes.txt"),
        (
            "images duplicate --out results",
            "images/map.tif and duplicate/map.png have the same stem",
        ),
        ("images --out a.json --bands 1 2", "bands must be one or three"),
        ("images --out a.json --range 9 1", "range must be"),
        ("images --out a.json --overlap 500", "error: overlap must be below"),
        ("images/map.tif --out a.json --bands 5", "band 5 is selected, but images/map.tif"),
    ],
)
def test_predict_invalid_arguments_are_rejected(predict, arguments, message):
    for directory in "empty", "duplicate":
        Path(directory).mkdir()
    Path("duplicate/map.png").touch()
    status, output = predict(*arguments.split())
    assert status == 1 and message in output and not Path("a.json").exists()


def test_predict_two_ranks_match_single_process(predict):
    Path("images/bad.png").write_text("not an image")
    Path("predict_rank.py").write_text(
        f"import os, sys, types\nsys.path.insert(0, {str(REPOSITORY_ROOT)!r})\n"
        "from s2anet.cli import main\nfrom tests.support.fake_backend import FakeBackend\n"
        "backend = FakeBackend()\n"
        "loader = types.SimpleNamespace(load_backend=lambda *_: backend)\n"
        "sys.modules['s2anet.apis.backends.loading'] = loader  # the real one imports mmdet\n"
        "status = main(['predict', 'model.pth', 'images', '--out', 'two.json'])\n"
        "open('tiles' + os.environ['RANK'], 'w').write(str(len(backend.batches)))\n"
        "open('status' + os.environ['RANK'], 'w').write(str(status))\n"
    )
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [sys.executable, *launcher, "--nproc-per-node=2", "predict_rank.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert "cannot read images/bad.png" in result.stderr and "sea.jpg: in one" in result.stdout
    assert [Path(f"tiles{rank}").read_text() for rank in (0, 1)] == ["13", "14"]
    assert Path("status0").read_text() == "1"
    predict("images", "--out", "one.json")
    assert Path("two.json").read_text() == Path("one.json").read_text()
