"""Tests of the commands on third-party checkpoints, and on checkpoints with other settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from s2anet.models import RotatedBoxes
from tests.support.scenes import write_scenes

pytestmark = pytest.mark.usefixtures("no_curve_plots")


@pytest.fixture
def reference_checkpoint(shared):
    return lambda lineage: shared / "reference/lineages" / lineage / "checkpoint.pth"


def read_task1(path, scenes):
    rows = [line.split() for line in Path(path).read_text().splitlines()]
    rows = sorted((row for row in rows if row[0] in scenes), key=lambda r: (r[0], -float(r[1])))
    values = np.array([row[1:] for row in rows], dtype=float)
    return [row[0] for row in rows], values[:, 0], np.sort(values[:, 1:].reshape(-1, 4, 2), axis=1)


def assert_matches_mmrotate(shared, detections, scenes):
    actual, expected = (
        read_task1(directory / "Task1_ship.txt", scenes)
        for directory in (Path(detections), shared / "reference/ssdd/Task1")
    )
    assert actual[0] == expected[0]
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
    # mmrotate rotates its boxes slightly in the wrong direction when it undoes a resize.
    np.testing.assert_allclose(actual[2], expected[2], atol=0.5)


@pytest.mark.parametrize("config", [(), ("with_ema.py",)])
def test_evaluation_of_mmrotate_checkpoint_matches_reference(s2anet, shared, config, run_device):
    Path("with_ema.py").write_text(
        "_base_ = 's2anet::s2anet_r18_fpn_tiny'\ncustom_hooks = [dict(type='EMAHook')]"
    )
    images = sorted((shared / "data/ssdd/test/images").iterdir())[::60]
    for image in images:
        for file in (image, image.parents[1] / f"labelTxt/{image.stem}.txt"):
            Path("data", file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, Path("data", file.parent.name))
    checkpoint = shared / "reference/ssdd/checkpoint.pth"
    status, output = s2anet("test", *config, "--data", "data", checkpoint, "--work-dir", "run")
    assert status == 0 and "mmrotate 1.x" in output and "resized to fit 512 x 512" in output
    assert_matches_mmrotate(shared, "run/detections", {image.stem for image in images})


@pytest.mark.slow
@pytest.mark.parametrize("route", ["test", "onnx"])
def test_ssdd_test_split_scores_and_detections_match_mmrotate(
    s2anet, shared, route, monkeypatch, run_device
):
    data, checkpoint = shared / "data/ssdd/test", shared / "reference/ssdd/checkpoint.pth"
    command = "test", checkpoint, "--data", data, "--work-dir", "."
    if route == "onnx":
        assert s2anet("export", checkpoint, "model.onnx")[0] == 0
        command = "predict", "model.onnx", data / "images", "--out", "detections"
    assert s2anet(*command)[0] == 0
    s2anet("eval", "--labels", data, "--detections", "detections", "--json", "scores.json")
    ship = json.loads(Path("scores.json").read_text())["classes"]["ship"]
    scores = ship["AP50_voc07"], ship["AP50_area"], ship["AP75_voc07"]
    assert scores == pytest.approx((0.5659, 0.5502, 0.0909), abs=0.002)

    # mmrotate's angle error changes NMS in four images. With it reproduced, all detections match.
    def rescale_as_mmrotate(boxes, factors, rescale=RotatedBoxes.rescale_):
        theta = boxes.tensor[..., 4]
        rescale(boxes, factors)
        boxes.tensor[..., 4] = torch.atan2(factors[0] * theta.sin(), factors[1] * theta.cos())

    monkeypatch.setattr(RotatedBoxes, "rescale_", rescale_as_mmrotate)
    assert s2anet(*command)[0] == 0
    assert_matches_mmrotate(
        shared, "detections", {image.stem for image in (data / "images").iterdir()}
    )


def test_evaluation_without_config_gives_same_detections(s2anet, dota, config, checkpoint):
    assert (
        s2anet("test", checkpoint, "--data", dota / "val", "--work-dir", "without_config")[0] == 0
    )
    assert (
        s2anet("test", config, checkpoint, "--data", dota / "val", "--work-dir", "with_config")[0]
        == 0
    )
    without_config, with_config = (
        Path(run, "detections/Task1_ship.txt").read_text()
        for run in ("without_config", "with_config")
    )
    assert without_config == with_config != ""


def test_train_from_third_party_checkpoint_keeps_geometry(
    s2anet, dota, config, reference_checkpoint
):
    train = "train", config, "--data", dota, "--work-dir", "run"
    initial = "--cfg-options", f"load_from={reference_checkpoint('authors_original')}"
    assert "trained by the authors' original code" in s2anet(*train, *initial, "--resume")[1]
    status, output = s2anet(*train, "--resume", "--epochs", 2)
    assert status == 0 and "epoch 2/2  step" in output and "epoch 1/2  step" not in output
    stored = torch.load("run/epoch_2.pth")["meta"]["cfg"]
    assert "side_offset=-1" in stored and "periodic_angle=True" in stored
    assert s2anet("test", config, "run/epoch_2.pth", "--data", dota / "val")[0] == 0
    assert "cannot resume" in s2anet(*train, "--resume", reference_checkpoint("mmrotate1_le135"))[1]


def test_train_with_other_classes_requires_finetune(s2anet, config, reference_checkpoint):
    write_scenes(Path("data/train"), 2, "ship")
    write_scenes(Path("data/val"), 1, "buoy")
    train, initial = (
        ("train", config, "--data", "data", "--work-dir", "run"),
        reference_checkpoint("mmrotate0"),
    )
    status, output = s2anet(*train, "--cfg-options", f"load_from={initial}")
    assert status == 1 and "'buoy'" in output and "--finetune" in output

    status, output = s2anet(
        *train, "--finetune", initial, "--cfg-options", "optim_wrapper.optimizer.lr=0"
    )
    assert status == 0 and "Reinitialized: bbox_head.fam.classify.output, bbox_head.odm" in output
    before, after = (torch.load(path) for path in (initial, "run/epoch_1.pth"))
    assert after["meta"]["dataset_meta"]["classes"] == ("ship", "buoy")
    old, new = before["state_dict"], after["state_dict"]
    ship, buoy = new["bbox_head.odm.classify.output.bias"]
    assert ship == old["odm_head.odm_cls.bias"][1] and buoy == pytest.approx(-4.595, abs=1e-3)
    assert torch.equal(new["bbox_head.odm.regress.output.weight"], old["odm_head.odm_reg.weight"])


def test_finetune_with_other_head_type_is_rejected(s2anet, dota, reference_checkpoint):
    config = "cascade-s2anet-2s_r50_fpn_iou-1x_dota"
    status, output = s2anet(
        "train", config, "--data", dota, "--finetune", reference_checkpoint("mmrotate0")
    )
    assert status == 1 and "contains a s2anet.S2ANetHead" in output


def test_checkpoint_custom_settings_are_restored(s2anet, config):
    write_scenes(Path("data"), 2, "boat")
    write_scenes(Path("data"), 2, "ship", labels="labelTxt-v1.5")
    options = "label_folder=labelTxt-v1.5", "model.bbox_head.anchors.scale=2"
    s2anet("train", config, "--data", "data", "--work-dir", "run", "--cfg-options", *options)
    status, output = s2anet("test", "run/last.pth")
    assert status == 0 and "Warning" not in output
    _, output = s2anet(
        "test", config, "run/last.pth", "--data", "data", "--cfg-options", options[0]
    )
    assert "trained with other anchors" in output


def test_checkpoint_with_other_config_keeps_box_coding(s2anet, dota, config):
    Path("angles.py").write_text(
        f"_base_ = {str(config)!r}\n"
        "fam = dict(coder=dict(type='s2anet.DeltaCoder'), periodic_angle=True)\n"
        "model = dict(bbox_head=dict(fam=fam, odm=dict(coder=dict(angle_unit=3.14))))\n"
        "optim_wrapper = dict(optimizer=dict(type='AdamW'))"
    )
    paths = "--data", dota, "--work-dir", "run"
    assert s2anet("train", "angles.py", *paths)[0] == 0
    results = []
    for configs in ([], [config]):
        status, output = s2anet(
            "test", *configs, "run/last.pth", *paths[2:], "--data", dota / "val"
        )
        results.append(Path("run/detections/Task1_ship.txt").read_text())
    assert status == 0 and "box coding of run/last.pth replaces" in output
    assert results[0] == results[1] != "" and "Warning" not in output
    status, output = s2anet("train", config, *paths, "--resume")
    assert status == 1 and "trained with AdamW, and the config has s2anet.Muon" in output


def test_tta_with_resized_pipeline_keeps_resize(s2anet, dota, config, checkpoint):
    resize = "dict(type='Resize', scale=(64, 64), keep_ratio=True)"
    steps = f"[dict(type='s2anet.LoadImage'), {resize}, dict(type='PackDetInputs')]"
    Path("resized.py").write_text(
        f"{config.read_text()}test_dataloader = dict(dataset=dict(pipeline={steps}))"
    )
    status, output = s2anet("test", "resized.py", checkpoint, "--data", dota / "val", "--tta")
    assert status == 0 and "resized to fit 64 x 64" in output and "other anchors" not in output
