"""Round trips of every label writer, and loading of pre-labels by the labeling tools' parsers."""

import json
from pathlib import Path

import numpy as np
import pytest

import s2anet
from s2anet.cli import main
from s2anet.cli.arguments import WRITABLE_FORMATS
from s2anet.datasets.annotations.formats import WRITERS
from s2anet.datasets.annotations.writing import LabeledImage
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.structures.records import GroundTruth
from tests.compatibility.shapes import write_split
from tests.support.label_files import SIZE, make_random_objects, write_random_image
from tests.support.paths import RELEASE_FIXTURES
from tests.support.scenes import get_corners

MODEL = str(RELEASE_FIXTURES / "0.1.0/model.pth")
NAMES = ["<b>&'x", "=1+1", "no", "船", "$image"]


def test_writable_formats_match_registered_writers():
    assert set(WRITABLE_FORMATS) == set(WRITERS)


@pytest.mark.parametrize("label_format", WRITERS)
def test_writer_round_trip_preserves_corners_classes_and_flags(label_format, tmp_path):
    rng, splits = np.random.default_rng(0), {"train": [], "val": []}
    for split, number in np.ndindex(2, 4):
        boxes, names = zip(*make_random_objects(rng, NAMES), strict=True)
        polygons = np.array([np.roll(get_corners(box), rng.integers(4), axis=0) for box in boxes])
        polygons[0, 0] += 0.5  # no longer a rectangle
        objects = GroundTruth(polygons, np.array(names), rng.integers(2, size=len(names)))
        objects = objects if number else objects[:0]
        file = write_random_image(tmp_path / f"in/{split} #{number}.png")
        splits[("train", "val")[split]].append(LabeledImage(file.stem, file, SIZE, objects))
    (out := tmp_path / "out").mkdir()
    WRITERS[label_format](out, splits, NAMES)
    for split, images in splits.items():
        for image, scene in zip(images, DatasetIndex(out).get_split_scenes([split]), strict=True):
            np.testing.assert_allclose(scene.objects.polygons, image.objects.polygons, atol=1e-4)
            assert scene.objects.names.tolist() == image.objects.names.tolist()
            assert scene.objects.difficulty.tolist() == image.objects.difficulty.tolist()


@pytest.fixture(scope="module")
def predictions(tmp_path_factory):
    """A directory of images, and the detections in each image."""
    root = tmp_path_factory.mktemp("prelabels") / "new"
    write_split(root, [(96, 96), (192, 144)], seed=1)
    results = map(s2anet.Detector(MODEL).predict, sorted((root / "images").iterdir()))
    return root / "images", [result[result.scores >= 0.3] for result in results]


@pytest.fixture
def write_prelabels(predictions, tmp_path):
    image_directory, expected = predictions

    def run_predict(label_format):
        out = tmp_path / label_format
        flags = f"--format={label_format}", f"--out={out}"
        command = ["predict", MODEL, str(image_directory), *flags]
        assert main(command) == 0
        assert main(command) == 1  # the user may have edited them, so they are not overwritten
        return out, expected

    return run_predict


@pytest.mark.parametrize("label_format", WRITERS)
def test_prelabels_match_detections(write_prelabels, label_format):
    out, expected = write_prelabels(label_format)
    if label_format == "label-studio":  # predictions are not labels until they are submitted
        assert main(["check", str(out)]) == 1
        tasks = out / "tasks.json"
        tasks.write_text(tasks.read_text().replace('"predictions"', '"annotations"'))
    for scene, detections in zip(DatasetIndex(out).get_split_scenes(["."]), expected, strict=True):
        assert len(detections) and scene.objects.names.tolist() == detections.names.tolist()
        np.testing.assert_allclose(scene.objects.polygons, detections.corners, atol=1e-3)


def test_label_studio_prelabels_load_in_label_studio_sdk(write_prelabels):
    interface = pytest.importorskip("label_studio_sdk.label_interface")
    from label_studio_sdk.converter.utils import convert_annotation_to_yolo_obb

    out, expected = write_prelabels("label-studio")
    config = interface.LabelInterface((out / "labeling_config.xml").read_text())
    config.validate()
    for task, detections in zip(
        json.loads((out / "tasks.json").read_text()), expected, strict=True
    ):
        (prediction,) = task["predictions"]
        assert config.validate_prediction(prediction)
        actual = [
            convert_annotation_to_yolo_obb(x | x["value"], False) for x in prediction["result"]
        ]
        np.testing.assert_allclose(actual, detections.corners, atol=1e-3)


def test_yolo_prelabels_load_in_ultralytics(write_prelabels):
    utils = pytest.importorskip("ultralytics.data.utils")
    out, expected = write_prelabels("yolo")
    data = utils.check_det_dataset(str(out / "data.yaml"), autodownload=False)
    images = sorted(map(str, Path(data["train"]).iterdir()))
    for image, label, detections in zip(
        images, utils.img2label_paths(images), expected, strict=True
    ):
        _, rows, shape, outlines, *_ = utils.verify_image_label(
            (image, label, "", False, 2, 0, 0, False)
        )
        assert [data["names"][int(k)] for k in rows[:, 0]] == detections.names.tolist()
        np.testing.assert_allclose(np.array(outlines) * shape[::-1], detections.corners, atol=1e-3)


def test_cvat_prelabels_load_in_datumaro(write_prelabels):
    datumaro = pytest.importorskip("datumaro")
    out, expected = write_prelabels("cvat")
    items = sorted(datumaro.Dataset.import_from(str(out), "cvat"), key=lambda item: item.id)
    for item, detections in zip(items, expected, strict=True):
        boxes = np.array([box.points for box in item.annotations]) * (1, 1, 1, 1, np.pi / 180)
        from_top_left = np.roll(list(map(get_corners, boxes)), 1, axis=1)
        np.testing.assert_allclose(from_top_left, detections.corners, atol=0.02)
