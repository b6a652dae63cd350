"""Files that a release stored give the results that they gave in that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from s2anet import Detector
from tests.compatibility.shapes import write_data

FIXTURE_ROOT = Path(__file__).parent
RELEASES = "0.1.0", "0.2.0"


@pytest.fixture(params=RELEASES)
def release(request):
    return FIXTURE_ROOT / request.param


@pytest.fixture
def run_command(s2anet):
    write_data(Path("data"))

    def run_and_check(*arguments):
        status, output = s2anet(*arguments)
        assert status == 0, output
        return output

    return run_and_check


def read_json(path):
    return json.loads(Path(path).read_text())


def to_long_side_form(cx, cy, w, h, theta):
    """Convert a box as 0.1.0 did for its output files."""
    angle = theta + (np.pi / 2 if w < h else 0)
    return [cx, cy, max(w, h), min(w, h), (angle + np.pi / 4) % np.pi - np.pi / 4]


def assert_superset(actual, expected, tolerance=1e-6, path="$"):
    """Compare two JSON values. `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_superset(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_superset(*pair, tolerance, f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected, abs=tolerance), path


@pytest.mark.parametrize("model", ["model.pth", "model.onnx"])
def test_predict_stored_model_matches_recorded_detections(run_command, release, model):
    outputs = "--out", "out.json", "--out", "out.csv", "--out", "out.geojson"
    run_command("predict", release / model, "data/val/images", *outputs)
    actual, detector = read_json("out.json"), Detector(release / model)
    for image in actual["images"]:
        boxes = [detection["box"] for detection in image["detections"]]
        assert boxes
        np.testing.assert_allclose(boxes, detector.predict(image["image"]).boxes, atol=0.001)
        if release.name == "0.1.0":
            for detection in image["detections"]:
                detection["box"] = to_long_side_form(*detection["box"])
    assert_superset(actual, read_json(release / "detections.json"), tolerance=0.005)
    fields = read_json(FIXTURE_ROOT / RELEASES[-1] / "surface.json")["fields"]
    header = Path("out.csv").read_text().splitlines()[0].split(",")
    assert header[: len(fields["csv"])] == fields["csv"]
    assert set(fields["geojson"]) <= set(read_json("out.geojson")["features"][0]["properties"])


@pytest.mark.parametrize("config", [[], ["saved_config.py"]])
def test_evaluate_stored_checkpoint_matches_recorded_metrics(run_command, release, config):
    files = [release / name for name in (*config, "model.pth")]
    run_command("test", *files, "--data", "data", "--work-dir", "test")
    expected = read_json(release / "metrics.json")
    assert_superset(read_json("test/metrics.json"), expected, tolerance=1e-4)


def test_check_matches_recorded_report(run_command, release):
    run_command("check", "data", "--json", "check.json")
    assert_superset(read_json("check.json"), read_json(release / "check.json"))


def test_resume_stored_checkpoint_trains_evaluates_and_exports(run_command, release):
    shutil.copy(release / "saved_config.py", ".")
    output = run_command("train", "saved_config.py", "--resume", release / "model.pth")
    assert "epoch 12/12  step" in output and "epoch 11/12  step" not in output
    before, after = (torch.load(path) for path in (release / "model.pth", "work/last.pth"))
    assert before["state_dict"].keys() == after["state_dict"].keys()
    assert after["meta"]["iter"] == before["meta"]["iter"] * 12 // 11
    for index, state in before["optimizer"]["state"].items():
        if "step" in state:  # the optimizer continues from its stored state
            assert after["optimizer"]["state"][index]["step"] == after["meta"]["iter"]

    run_command("test", "work/last.pth", "--data", "data", "--work-dir", "test")
    assert read_json("test/metrics.json")["mAP"] > 0.9
    run_command("export", "work/last.pth", "last.onnx")
    for model, output_path in ("work/last.pth", "torch.json"), ("last.onnx", "onnx.json"):
        run_command("predict", model, "data/val/images", "--out", output_path)
    assert_superset(read_json("onnx.json"), read_json("torch.json"), tolerance=0.005)

    detections = [d for image in read_json("onnx.json")["images"] for d in image["detections"]]
    for path in Path("data/val/labelTxt").iterdir():
        for *corners, name, _ in map(str.split, path.read_text().splitlines()):
            center = np.array(corners, float).reshape(4, 2).mean(axis=0)
            assert any(
                d["class"] == name and np.hypot(*d["box"][:2] - center) < 4 for d in detections
            )
