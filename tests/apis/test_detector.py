"""Tests of `Detector.predict`, mostly with a fake backend."""

import json
import threading

import cv2
import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

from s2anet.apis import detector
from s2anet.apis.detector import Detector
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.errors import UserError
from tests.support.fake_backend import FakeBackend, TilingPolicy, compute_iou, draw_boxes
from tests.support.rasters import UTM, write_tiff, write_vrt

SHIPS = [(60, 40, 44, 16, 0.4), (210, 112, 70, 20, -0.3), (350, 250, 50, 24, 1.2)]
SCENE = draw_boxes((416, 320), SHIPS)


@pytest.fixture
def predict(monkeypatch):
    def run(image, backend=None, **options):
        monkeypatch.setattr(detector, "load_backend", lambda *_: backend or FakeBackend())
        return Detector("model.pth").predict(image, **options)

    return run


def assert_detects(detections, ships=SHIPS):
    assert len(detections) == len(ships) and (np.diff(detections.scores) <= 0).all()
    assert all(max(compute_iou(ship, box) for box in detections.boxes) > 0.8 for ship in ships)


def get_input_tiles(backend):
    return [image for images, _ in backend.batches for image in images]


def test_predict_small_image_is_passed_unchanged(predict, tmp_path):
    bgr = draw_boxes((100, 70), SHIPS[:1])
    bgr[..., 0] = 9
    cv2.imwrite(str(tmp_path / "a.png"), bgr)
    boxes, scores, labels = FakeBackend().detect([bgr])[0]
    for image in bgr[..., ::-1], tmp_path / "a.png", str(tmp_path / "a.png"):
        detections = predict(image, backend := FakeBackend())
        np.testing.assert_array_equal(get_input_tiles(backend), [bgr])
        np.testing.assert_equal(
            [detections.boxes, detections.scores, detections.labels], [boxes, scores, labels]
        )
        assert detections.polygons.shape == (1, 8) and detections.classes == ("ship", "plane")


def test_predict_no_objects_returns_empty_arrays(predict):
    for size in (1, 1), (300, 3):
        detections = predict(draw_boxes(size, []))
        arrays = detections.boxes, detections.polygons, detections.scores, detections.labels
        assert [array.shape for array in arrays] == [(0, 5), (0, 8), (0,), (0,)]


def make_resize_settings(*size):
    return {"tiling": TilingPolicy().with_resize(size)}


@pytest.mark.parametrize(
    ("training_settings", "options", "shape", "resized", "note"),
    [
        ({}, {}, (128, 128), False, "in tiles of 128 that overlap by 32, at native scale"),
        ({"tiling": TilingPolicy(128, 32, (0.5, 1))}, {}, (128, 128), False, "32, at native scale"),
        (
            {"tiling": TilingPolicy(128, 32, (0.5, 2))},
            {},
            (128, 128),
            False,
            "at 0.5, 2 times native",
        ),
        ({"tiling": TilingPolicy(128, 32, max_whole=416)}, {}, (320, 416), False, "in one pass"),
        ({"tiling": TilingPolicy(128, 32, max_whole=416)}, {"tile": 96}, (96, 96), False, "by 24"),
        ({}, {"tile": 350}, (350, 350), False, "in tiles of 350 that overlap by 88"),
        ({}, {"one_pass": True}, (320, 416), False, "in one pass at native scale"),
        ({}, {"one_pass": True, "scales": [2]}, (640, 832), False, "at 2 times native scale"),
        (make_resize_settings(208, 160), {}, (320, 416), True, "resized to fit 208 x 160"),
        (
            {"tiling": TilingPolicy(64, 16, max_whole=10**6, resize=(64, 64))},
            {},
            (320, 416),
            True,
            "resized to fit 64 x 64",
        ),
        (
            make_resize_settings(200, 128),
            {},
            (128, 128),
            True,
            "too large to be resized to 200 x 128",
        ),
        ({"tiling": TilingPolicy(128, 32, resize=(64, 64))}, {}, (128, 128), True, "each resized"),
        (make_resize_settings(512, 512), {"tile": 100}, (100, 100), False, "in tiles of 100"),
        (make_resize_settings(512, 512), {"one_pass": True}, (320, 416), False, "in one pass"),
    ],
)
def test_predict_tiling_follows_checkpoint_and_options(
    predict, training_settings, options, shape, resized, note
):
    backend = FakeBackend(**training_settings, intensities=(255,), tolerance=100)
    detections = predict(SCENE, backend, **options)
    assert_detects(detections)
    assert {(images[0].shape[:2], flag) for images, flag in backend.batches} == {(shape, resized)}
    assert note in detections.notes[0]


def test_predict_multiple_scales_are_resampled_and_merged(predict):
    assert_detects(
        predict(SCENE, FakeBackend(intensities=(255,), tolerance=100), scales=[0.5, 1, 1.5])
    )
    image = cv2.blur(np.random.default_rng(0).integers(0, 99, (320, 416, 3), np.uint8), (3, 3))
    for scale in 0.5, 1.5:
        predict(image[..., ::-1], backend := FakeBackend(), scales=[scale])
        resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        windows = backend.card.tiling.make_windows(416, 320, scale)
        for (x, y, *_), tile in zip(windows, get_input_tiles(backend), strict=True):
            np.testing.assert_allclose(tile, resized[y : y + 128, x : x + 128], atol=2)


def test_predict_pixel_scaling_prefers_user_then_checkpoint_then_image(predict):
    multiband = np.dstack([np.full((320, 416, 3), 7), SCENE[..., 0]]).astype(np.uint16) * 10
    scaling = {"bands": [4], "range": [0, 2550], "nodata": None}
    detections = predict(multiband, FakeBackend(pixels=scaling))
    assert_detects(detections)
    assert detections.notes[0] == "band 4, range 0 2550 (the range is the checkpoint's)"
    assert len(predict(multiband, FakeBackend(pixels=scaling), bands=[1, 2, 3])) == 0
    assert len(predict(multiband, FakeBackend(pixels=scaling), range=[0, 9000])) == 0
    assert_detects(detections := predict(SCENE, FakeBackend(pixels=scaling)))
    assert "without the checkpoint's band 4" in detections.notes[0]
    assert_detects(predict(SCENE // 2, FakeBackend(pixels={"range": [0, 127]})))
    assert_detects(predict((multiband // 10).astype(np.uint8), FakeBackend(pixels=scaling)))
    with pytest.raises(UserError, match=r"trained on band 4, but the array has only 3.*--bands"):
        predict(multiband[..., :3], FakeBackend(pixels=scaling))

    detections = predict(multiband, backend := FakeBackend(), bands=[4])
    assert detections.notes[0] == "band 4, range 600 2550 (the range is estimated from the image)"
    assert {level for tile in get_input_tiles(backend) for level in np.unique(tile)} == {
        0,
        203,
        229,
        255,
    }


@pytest.mark.parametrize("nodata_source", ["nodata", "flag", "nan", "alpha"])
def test_predict_nodata_tiles_are_skipped(predict, tmp_path, nodata_source):
    valid = np.zeros((320, 416, 1), dtype=bool)
    valid[:90, :90] = valid[-1, -1] = True
    pixels, profile, options = {
        "nodata": (np.where(valid, SCENE, 255), {"nodata": 255}, {}),
        "flag": (np.where(valid, SCENE, 3), {"nodata": 9}, {"nodata": 3}),
        "nan": (np.where(valid, SCENE, np.nan), {}, {"range": (0, 255)}),
        "alpha": (np.dstack([SCENE, valid * np.uint8(255)]), {}, {}),
    }[nodata_source]
    path = write_tiff(tmp_path / "a.tif", pixels, **UTM, **profile)
    predict(path, backend := FakeBackend(), **options)
    assert len(get_input_tiles(backend)) == 2


def test_predict_masked_pixels_have_no_detections(predict, tmp_path):
    valid = np.ones((320, 416), dtype=bool)
    valid[20:60, 30:90] = False
    with rasterio.open(write_tiff(tmp_path / "a.tif", SCENE, **UTM), "r+") as file:
        file.write_mask(valid)
    assert_detects(predict(tmp_path / "a.tif"), SHIPS[1:])
    assert_detects(predict(np.ma.array(SCENE[..., 0], mask=~valid)), SHIPS[1:])
    filled = np.ma.masked_equal(np.where(valid, SCENE[..., 0].astype(np.int16), -9999), -9999)
    assert "range 60 235" in predict(filled).notes[0]

    infrared = np.dstack([SCENE, valid * np.uint8(99)])  # which GDAL reports as alpha
    assert_detects(predict(write_tiff(tmp_path / "b.tif", infrared, **UTM)))


def test_predict_palette_image_returns_iterable_detections(predict):
    detections = predict(Image.fromarray(SCENE).quantize(8))
    assert_detects(detections)
    assert [detection.boxes.tolist() for detection in detections] == [
        [box] for box in detections.boxes.tolist()
    ]


def test_predict_large_offsets_keep_exact_coordinates(predict, tmp_path):
    patch = draw_boxes((100, 70), SHIPS[:1])
    write_tiff(tmp_path / "part.tif", patch[..., 0])
    path = write_vrt(tmp_path / "a.vrt", (400_000, 70), "part.tif", (100, 70), x=399_900)
    detections = predict(path, tile=4000)
    in_tile = FakeBackend().detect([np.pad(patch, ((0, 0), (3900, 0), (0, 0)))])[0][0]
    assert (detections.boxes - [396_000, 0, 0, 0, 0]).tolist() == in_tile.tolist()
    assert_detects(detections, [(399_960, *SHIPS[0][1:])])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS out of memory")])
def test_predict_out_of_memory_halves_batch_size(predict, error):
    class MemoryLimitedBackend(FakeBackend):
        def detect(self, images, *settings):
            batch_sizes.append(len(images))
            if len(images) > max_batch_size:
                raise error
            return super().detect(images, *settings)

    batch_sizes, max_batch_size = [], 3
    detections = predict(SCENE, MemoryLimitedBackend(), batch_size=10)
    assert batch_sizes == [10, 5, 2, 2, 2, 2, 2, 2, 1]  # the last is a re-inference
    np.testing.assert_array_equal(detections.boxes, predict(SCENE).boxes)
    max_batch_size = 0
    with pytest.raises(UserError, match="ran out of memory on a 128 x 128 tile"):
        predict(SCENE, MemoryLimitedBackend(), batch_size=2)
    error = RuntimeError("something else")
    with pytest.raises(RuntimeError, match="something else"):
        predict(SCENE, MemoryLimitedBackend())


def test_predict_prefetches_one_batch(predict, monkeypatch):
    read_tile, reads, progress = TiledImage.read_tile, [], threading.Condition()

    def record_read(scene, window):
        with progress:
            reads.append(window)
            progress.notify()
        return read_tile(scene, window)

    class BlockingBackend(FakeBackend):
        def detect(self, images, *settings):
            expected = min(2 * len(self.batches) + 4, 12)
            with progress:
                assert progress.wait_for(lambda: len(reads) >= expected, timeout=60)
                assert len(reads) == expected
            return super().detect(images, *settings)

    monkeypatch.setattr(TiledImage, "read_tile", record_read)
    predict(draw_boxes((416, 320), []), backend := BlockingBackend(), batch_size=2)
    assert len(backend.batches) == 6


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (SCENE, {"tile": 0}, "tile must be"),
        (SCENE, {"tile": 64.5}, "tile must be"),
        (SCENE, {"overlap": 128}, "overlap must be below"),
        (SCENE, {"scales": 2}, "scales must be"),
        (SCENE, {"scales": [1, np.nan]}, "scales must be"),
        (SCENE, {"score_thr": 50}, "score_thr must be"),
        (SCENE, {"batch_size": 0}, "batch_size must be"),
        (SCENE, {"one_pass": True, "tile": 64}, "one_pass disables tiling"),
        (SCENE.transpose(2, 0, 1), {}, "bands must come last"),
        (np.zeros((13, 40, 40)), {}, "bands must come last"),
        ([SCENE, SCENE], {}, "one image"),
        (".", {}, "one image"),
    ],
)
def test_predict_invalid_arguments_raise_user_error(predict, image, options, message):
    with pytest.raises(UserError, match=message):
        predict(image, **options)


@pytest.mark.parametrize("lineage", ["authors_master", "mmrotate1_le90"])
def test_predict_third_party_checkpoint_matches_reference(shared, lineage):
    directory = shared / "reference/lineages"
    expected = json.loads((directory / lineage / "expected.json").read_text())["detections"]
    detections = Detector(directory / lineage / "checkpoint.pth").predict(directory / "image.png")
    assert detections.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.02)
