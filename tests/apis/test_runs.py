"""The `train` and `evaluate` functions, and the use of a checkpoint without its config."""

import json
import subprocess
import sys

import pytest
import torch

import s2anet
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config import loading
from s2anet.engine.config.testing import build_test_config
from s2anet.errors import UserError
from s2anet.models import S2ANetHead
from s2anet.registry import MODELS
from s2anet.structures.model_card import ModelCard
from tests.support.engine_fixtures import fast_runs as fast_runs
from tests.support.paths import RELEASE_FIXTURES
from tests.support.scenes import write_scenes

pytestmark = pytest.mark.usefixtures("fast_runs")

CONFIG = "s2anet_r18_fpn_demo"
OPTIONS = {
    "splits.test": "train",
    "tiling.pad_value": [1, 2, 3],
    "pixels.nodata": 7,
    "test_evaluator.merge_iou_thr": 0.3,
    "model.test_cfg.score_thr": 0.005,
}


@MODELS.register_module()
class SubclassedHead(S2ANetHead):
    pass


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("python")
    for split in ("train", "val"):
        write_scenes(directory / "data" / split, 2)
    run = s2anet.train(
        CONFIG, data=directory / "data", work_dir=directory, epochs=1, options=OPTIONS
    )
    assert run.work_dir == directory and 0 <= run.metrics["mAP"] <= 1
    return run.checkpoint


def test_evaluate_without_config_matches_evaluate_with_config(trained, tmp_path, monkeypatch):
    data = trained.parent / "data"
    with_config = s2anet.evaluate(trained, CONFIG, data=data, work_dir=tmp_path, options=OPTIONS)
    expected = (tmp_path / "detections/Task1_ship.txt").read_text()
    assert with_config == json.loads((tmp_path / "metrics.json").read_text())
    monkeypatch.setattr(loading, "find_config", None)
    assert s2anet.evaluate(trained, work_dir=tmp_path / "standalone") == with_config
    assert (tmp_path / "standalone/detections/Task1_ship.txt").read_text() == expected
    assert {line.split()[0] for line in expected.splitlines()} == {"train0", "train1"}
    assert s2anet.Detector(trained).classes == ("ship",)


def test_format_1_checkpoint_gives_same_card_as_format_2(trained, tmp_path):
    content, card = torch.load(trained), Checkpoint(trained).card
    assert (card.tiling.pad_value, card.tiling.merge_iou_thr) == ((1, 2, 3), 0.3)
    assert card.pixels.nodata == 7 and ModelCard.from_dict(card.to_dict()) == card
    content["meta"]["s2anet"] = {"format": 1}
    torch.save(content, tmp_path / "old.pth")
    assert Checkpoint(tmp_path / "old.pth").card == card


@pytest.mark.parametrize("key", ["classes", "model", "tiling", "resize", "pixels", "data"])
def test_invalid_card_error_names_file_and_key(trained, tmp_path, key):
    content = torch.load(trained)
    content["meta"]["s2anet"]["card"][key] = 5
    torch.save(content, tmp_path / "bad.pth")
    with pytest.raises(UserError, match=rf"bad\.pth: the model card's {key}"):
        Checkpoint(tmp_path / "bad.pth")


def test_evaluation_config_ignores_training_options(trained):
    options = {"val_dataloader.num_workers": 0, "test_dataloader.num_workers": 0}
    cfg, _ = build_test_config(trained, None, options)
    assert cfg.test_dataloader.num_workers == 0 and "val_dataloader" not in cfg


def test_detector_with_head_subclass_gives_same_boxes(trained, tmp_path):
    config, image = tmp_path / "subclass.py", next((trained.parent / "data/val/images").iterdir())
    config.write_text(
        f"_base_ = 's2anet::{CONFIG}'\nmodel = dict(bbox_head=dict(type='s2anet.SubclassedHead'))"
    )
    detector = s2anet.Detector(trained, config)
    assert type(detector.model.bbox_head) is SubclassedHead
    expected = s2anet.Detector(trained).predict(image, score_thr=0.005).boxes
    assert len(expected) and (detector.predict(image, score_thr=0.005).boxes == expected).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 1, "epochs": 1}, "either minutes or epochs"),
        ({"epochs": 0}, "epochs must be an integer of at least 1"),
        ({"size": 8}, "size must be an integer of at least 32"),
        ({"data": "a", "options": {"data_root": "b"}}, "both set data_root"),
    ],
)
def test_train_with_invalid_arguments_raises_user_error(arguments, message):
    with pytest.raises(UserError, match=message):
        s2anet.train(CONFIG, **arguments)


def test_onnx_detector_does_not_import_openmmlab():
    model = RELEASE_FIXTURES / "0.1.0/model.onnx"
    program = (
        "import sys, numpy, s2anet\n"
        f"s2anet.Detector({str(model)!r}).predict(numpy.zeros((300, 300), 'u1'))\n"
        "print([name for name in sys.modules if name.startswith(('mm', 's2anet.engine'))])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() in ("[]", "['mmap']"), result
