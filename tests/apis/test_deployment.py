"""Running, evaluating and benchmarking OpenVINO, INT8 and NMS exports."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import s2anet
from s2anet.apis.backends.loading import load_backend
from s2anet.apis.backends.openvino import get_core
from s2anet.apis.export.graph_nms import GraphNMS
from s2anet.apis.export.verification import verify_quantized_graph
from s2anet.cli import main
from s2anet.datasets.images.io import write_image
from s2anet.errors import UserError
from s2anet.layers.decoding.postprocessing import Postprocessing
from tests.support.engine_fixtures import fast_runs as fast_runs
from tests.support.models import write_shallow_checkpoint
from tests.support.oracles import make_random_boxes
from tests.support.scenes import write_scenes

IMAGE = np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployed")
    write_scenes(directory / "data", 3, "plane")
    return write_shallow_checkpoint(directory)


@pytest.fixture(scope="module")
def openvino_model(checkpoint):
    path = checkpoint.with_suffix(".xml")
    assert main(["export", str(checkpoint), str(path), "--format=openvino", "--tile=128"]) == 0
    return path


def test_openvino_export_matches_checkpoint_without_telemetry(checkpoint, openvino_model):
    expected, backend = load_backend(checkpoint).detect([IMAGE]), load_backend(openvino_model)
    assert len(expected[0][0]) > 3 and backend.card.classes == ("plane", "船")
    for _ in range(4):  # with a dynamic shape first, then compiled for this shape
        assert_close(backend.detect([IMAGE]), expected, atol=2e-3, rtol=1e-4)
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.usefixtures("fast_runs")
def test_evaluate_exported_or_sparse_model_matches_dense_scores(
    checkpoint, openvino_model, tmp_path
):
    def get_scores(model, name, **flags):
        options = {"model.test_cfg.max_per_img": 5, "model.test_cfg.score_thr": 0.001}
        data = checkpoint.parent / "data"
        s2anet.evaluate(model, data=data, work_dir=tmp_path / name, options=options, **flags)
        files = (tmp_path / name / "detections").iterdir()
        return sorted(float(line.split()[1]) for f in files for line in f.read_text().splitlines())

    expected = get_scores(checkpoint, "dense", tile=128)
    assert len(expected) > 3
    assert get_scores(openvino_model, "openvino") == pytest.approx(expected, abs=1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("s2anet.models.dense_heads.sparse.GATE_THRESHOLD", 1e-9)
        assert get_scores(checkpoint, "all", tile=128, sparse=True) == pytest.approx(
            expected, abs=1e-4
        )
        patch.setattr("s2anet.models.dense_heads.sparse.GATE_THRESHOLD", 1e9)
        assert get_scores(checkpoint, "none", tile=128, sparse=True) == []
    for flags in {"tta": True}, {"sparse": True}, {"options": {"model.neck.type": "FPN"}}:
        with pytest.raises(UserError, match="exported model"):
            s2anet.evaluate(openvino_model, **flags)


def test_export_int8_with_nms_quantizes_gathers_and_detects(checkpoint, tmp_path, tmp_path_factory):
    path, data = tmp_path / "int8.xml", tmp_path_factory.mktemp("noise")
    write_scenes(data, 2)
    for image in (data / "images").iterdir():
        write_image(image, IMAGE)
    flags = "--int8", "--data", data, "--nms", "--tile", 128
    assert main(list(map(str, ["export", checkpoint, path, *flags]))) == 0
    nodes = get_core().read_model(path).get_ordered_ops()
    gather_sources = [n.input_value(0).get_node() for n in nodes if n.get_type_name() == "Gather"]
    assert [source.get_type_name() for source in gather_sources].count(
        "FakeQuantize"
    ) == 4  # corners
    assert sorted(file.name for file in tmp_path.iterdir()) == ["int8.bin", "int8.xml"]
    detector = s2anet.Detector(path)
    expected = s2anet.Detector(checkpoint, sparse=False).predict(image)
    actual = detector.predict(image, one_pass=True)
    assert actual.scores[0] == pytest.approx(expected.scores[0], rel=0.2)
    with pytest.raises(UserError, match=r"score_thr must be at least .* exported with --nms"):
        detector.predict(IMAGE, score_thr=0)


@pytest.mark.parametrize("vote_iou_thr", [None, 0.3])
@pytest.mark.parametrize("score_thr", [0.5, 1])
def test_graph_nms_random_boxes_matches_kernel(score_thr, vote_iou_thr):
    default = Postprocessing(score_thr, nms_iou_thr=0.2, vote_iou_thr=vote_iou_thr)
    boxes, scores = make_random_boxes(400, 200)[None].float(), torch.rand(1, 400, 3)
    for postprocessing in (default, replace(default, max_per_img=9)):
        (expected,) = postprocessing.detect_from_scores(scores, [400], boxes.__getitem__, {}, False)
        assert (len(expected.scores) > 8) == (score_thr < 1)
        assert_close(GraphNMS(postprocessing)((boxes, scores)), tuple(expected), atol=1e-3, rtol=0)


def test_verify_quantized_graph_low_iou_raises():
    boxes, scores = make_random_boxes(50, 200)[None].float(), torch.rand(1, 50, 2)
    tiles = [np.zeros((1, 3, 8, 8))]
    summary = verify_quantized_graph(lambda _: (boxes, scores), lambda _: (boxes, scores), tiles)
    assert "1.000" in summary
    with pytest.raises(UserError, match="INT8 model is too inaccurate"):
        verify_quantized_graph(lambda _: (boxes.flip(1), scores), lambda _: (boxes, scores), tiles)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.onnx --format openvino", "must end in .xml"),
        ("a.onnx --int8 --data d", "--int8 requires --format openvino"),
        ("a.xml --int8", "--int8 and --data require each other"),
    ],
)
def test_export_incompatible_flags_fails(flags, message, capsys):
    assert main(["export", "model.pth", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_load_backend_corrupt_openvino_model_names_file(openvino_model, tmp_path):
    path = tmp_path / "copy.xml"
    path.write_text(text := openvino_model.read_text())
    with pytest.raises(UserError, match=r"copy\.bin does not exist"):
        load_backend(path)
    path.with_suffix(".bin").write_bytes(openvino_model.with_suffix(".bin").read_bytes())
    path.write_text(text[:999])
    with pytest.raises(UserError, match=r"cannot read .*copy\.xml"):
        load_backend(path)


def test_benchmark_openvino_model_prints_consistent_rows(openvino_model, capsys):
    images = openvino_model.parent / "data/images"
    assert main(["benchmark", str(openvino_model), "--images", str(images), "--gsd", "100"]) == 0
    rows = dict(re.findall(r"^ *(\S.*?) +([\d.]+) *$", capsys.readouterr().out, re.MULTILINE))
    assert set(rows) == {
        "ms per tile",
        "input",
        "network",
        "boxes",
        "km² per minute",
        "Peak memory, MB",
    }
    # Tiles of 128 pixels overlap by 25, and the time is rounded to the millisecond.
    milliseconds = 60_000 * 10.3**2 / float(rows["km² per minute"])
    assert milliseconds == pytest.approx(float(rows["ms per tile"]), abs=0.51)
