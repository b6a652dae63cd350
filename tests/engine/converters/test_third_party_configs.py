"""Tests of translating the configs of mmrotate and of the S2A-Net authors' code."""

import csv
import json
import math

import pytest
import torch
from mmengine.config import Config

import s2anet
from s2anet.cli import main
from s2anet.compat.checkpoint_loaders import load_checkpoint_file
from s2anet.engine import load_config
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.converters import LINEAGES
from s2anet.engine.converters.configs.model import infer_lineage, translate_model
from s2anet.engine.converters.configs.section import Section
from s2anet.engine.converters.stored_config import parse_config
from s2anet.errors import UserError
from s2anet.layers.decoding.coders import DeltaCoder
from s2anet.models import KFIoULoss
from tests.compatibility.shapes import write_split
from tests.engine.converters.third_party_configs import (
    build_authors_config,
    build_mmrotate0_config,
    build_mmrotate1_config,
    write_config,
)
from tests.support.oracles import box_to_shapely

pytestmark = pytest.mark.usefixtures("fast_runs")

CONFIGS = {
    "authors": build_authors_config(),
    "mmrotate0": build_mmrotate0_config("oc"),
    "mmrotate1": build_mmrotate1_config("oc"),
}


@pytest.fixture(autouse=True)
def dota_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_split(tmp_path / "DOTA/train", [(96, 96)] * 8, seed=0)
    write_split(tmp_path / "DOTA/val", [(96, 96), (192, 144)], seed=1)


def normalize_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", CONFIGS)
def test_third_party_config_trains_tests_and_resumes(name, tmp_path, capsys):
    config = write_config(tmp_path / "source.py", CONFIGS[name])
    run = s2anet.train(config)
    assert "was translated" in capsys.readouterr().out
    with (run.work_dir / "curves.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["lr"]) == pytest.approx(0.0004)
    for config_argument in (config, None):
        assert s2anet.evaluate(run.checkpoint, config_argument)["classes"] == run.metrics["classes"]
    assert s2anet.train(config, resume=True, epochs=3).checkpoint.name == "epoch_3.pth"


@pytest.mark.parametrize("lineage", LINEAGES)
def test_translate_model_matches_checkpoint_card(shared, lineage):
    path = shared / "reference/lineages" / lineage / "checkpoint.pth"
    checkpoint = Checkpoint(path)
    meta = load_checkpoint_file(path)["meta"]
    config = parse_config(meta.get("config") or meta["cfg"])
    del checkpoint.card.model["bbox_head"]["num_classes"]
    assert infer_lineage(config) == lineage
    assert normalize_json(translate_model(Section(config), lineage)) == normalize_json(
        checkpoint.card.model
    )


def test_rotation_transform_keeps_its_semantics(tmp_path):
    def load_last_transform(config):
        return load_config(
            write_config(tmp_path / "a.py", config)
        ).train_dataloader.dataset.pipeline[-2]

    expected = {
        "type": "s2anet.RandomRotate",
        "prob": 0.75,
        "angles": [-30, -60],
        "upright_classes": [],
    }
    assert load_last_transform(build_authors_config()) == expected
    assert load_last_transform(build_mmrotate0_config()).upright_classes == [
        "storage-tank",
        "roundabout",
    ]


def test_options_accept_source_and_s2anet_keys(tmp_path):
    options = {
        "optimizer.lr": 0.5,
        "data.samples_per_gpu": 6,
        "model.test_cfg.nms.iou_thr": 0.3,
        "tiling.overlap": 8,
    }
    cfg = load_config(write_config(tmp_path / "a.py", build_mmrotate0_config()), options)
    assert (cfg.optim_wrapper.optimizer.lr, cfg.train_dataloader.batch_size) == (0.5, 6)
    assert (cfg.model.test_cfg.nms_iou_thr, cfg.tiling.overlap) == (0.3, 8)


@pytest.mark.parametrize(
    ("build_config", "key", "value"),
    [
        (build_mmrotate0_config, "model.fam_head.assign_by_circumhbbox", "oc"),
        (build_mmrotate0_config, "model.odm_head.loss_bbox.type", "GDLoss"),
        (build_mmrotate0_config, "model.odm_head.stacked_convs", 3),
        (build_mmrotate0_config, "model.train_cfg.odm_cfg.assigner.min_pos_iou", 0.2),
        (build_mmrotate0_config, "data.train.pipeline.3.type", "RMosaic"),
        (build_mmrotate0_config, "data.train.pipeline.5.mean", [0, 0, 0]),
        (build_mmrotate0_config, "lr_config.policy", "cyclic"),
        (build_mmrotate0_config, "lr_config.min_lr", 0.1),
        (build_mmrotate1_config, "model.bbox_head_init.type", "S2AHeadWithAngle"),
        (build_mmrotate1_config, "model.bbox_head_refine.0.frm_cfg.kernel_size", 5),
        (build_mmrotate1_config, "model.test_cfg.nms.type", "soft_nms"),
        (build_mmrotate1_config, "train_dataloader.dataset.surprise", 1),
        (build_mmrotate1_config, "model.type", "OrientedRCNN"),
        (build_authors_config, "model.bbox_head.anchor_ratios", [0.5, 1.0]),
    ],
)
def test_unsupported_setting_is_rejected_by_key(build_config, key, value, tmp_path):
    with pytest.raises(UserError) as error:
        load_config(write_config(tmp_path / "a.py", build_config()), {key: value})
    assert f"{key}={value!r}" in str(error.value)


def test_option_for_helper_variable_is_rejected(tmp_path):
    config = write_config(tmp_path / "a.py", build_mmrotate0_config() | {"angle_version": "le135"})
    with pytest.raises(UserError, match="angle_version has no effect"):
        load_config(config, {"angle_version": "le90"})


def test_third_party_config_describes_bare_state_dict(shared, tmp_path):
    path = shared / "reference/lineages/mmrotate1_le90/checkpoint.pth"
    stored = Checkpoint(path).content
    torch.save(stored["state_dict"], tmp_path / "bare.pth")
    model = parse_config(stored["meta"]["cfg"])["model"]
    config = write_config(tmp_path / "a.py", build_mmrotate1_config() | {"model": model})
    image = shared / "reference/lineages/image.png"
    expected = s2anet.Detector(path).predict(image, one_pass=True)
    actual = s2anet.Detector(tmp_path / "bare.pth", config).predict(image, one_pass=True)
    assert len(actual) and actual.boxes.tolist() == expected.boxes.tolist()


@pytest.mark.parametrize("name", [*CONFIGS, "s2anet_nano"])
def test_config_command_minimal_file_matches_printed_config(name, tmp_path, capsys):
    config = str(write_config(tmp_path / "a.py", CONFIGS[name])) if name in CONFIGS else name
    assert main(["config", config]) == 0
    printed = Config.fromstring(capsys.readouterr().out, ".py").to_dict()
    assert main(["config", config, "--out", "short.py"]) == 0
    short = load_config("short.py").to_dict()
    assert normalize_json({key: short.get(key) for key in printed}) == normalize_json(printed)
    assert main(["config", config, "--out", "short.py"]) == 1


@pytest.mark.parametrize(("name", "low"), [("oc", -math.pi / 2), ("oc_positive", 0)])
def test_delta_coder_opencv_angle_ranges_round_trip(name, low):
    boxes = torch.rand(200, 5, dtype=torch.float64) * torch.tensor([9, 9, 30, 30, 14]) + 1
    boxes[:4, 4] = torch.arange(4, dtype=torch.float64) * math.pi / 2 - math.pi
    anchors, coder = torch.tensor([5, 5, 16, 16, 0.0]).expand(200, 5), DeltaCoder(name, 1)
    deltas = coder.encode(anchors, boxes)
    assert (deltas[:, 4] >= low).all() and (deltas[:, 4] <= low + math.pi / 2).all()
    assert (deltas[:, 4] != 0).all()  # the end of the range that both conventions exclude
    for before, after in zip(boxes.tolist(), coder.decode(anchors, deltas).tolist(), strict=True):
        assert box_to_shapely(before).hausdorff_distance(box_to_shapely(after)) < 1e-6


def test_kfiou_loss_matches_kalman_filter():
    boxes, targets = torch.rand(2, 50, 5, dtype=torch.float64) * torch.tensor([9, 9, 30, 30, 6]) + 1

    def compute_covariances(x):
        cos, sin = x[:, 4].cos(), x[:, 4].sin()
        rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
        return rotation @ torch.diag_embed((x[:, 2:4] / 2) ** 2) @ rotation.mT

    a, b = compute_covariances(boxes), compute_covariances(targets)
    areas = [4 * x.det().sqrt() for x in (a, b, a - a @ (a + b).inverse() @ a)]
    expected = 1 - areas[2] / (areas[0] + areas[1] - areas[2])
    torch.testing.assert_close(KFIoULoss("linear").compute_pair_losses(boxes, targets), expected)
