"""The entry points, loggers and inspection tools that users of mmdet and mmrotate expect."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from torch import nn

import s2anet
from s2anet.apis.backends.pytorch import TorchBackend
from s2anet.apis.complexity import measure_complexity
from s2anet.apis.inspection import compute_alignments
from s2anet.cli import main
from s2anet.models.detectors.rotated_detector import adapt_model_config
from tests.compatibility.shapes import CLASS_INTENSITIES, write_split
from tests.support.oracles import box_to_shapely
from tests.support.paths import RELEASE_FIXTURES, TINY_CONFIG

pytestmark = pytest.mark.usefixtures("fast_runs")

CHECKPOINT = RELEASE_FIXTURES / "0.1.0/model.pth"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_split(tmp_path / "data/train", [(96, 96)] * 8, seed=0)
    write_split(tmp_path / "data/val", [(192, 144)], seed=1)
    return tmp_path / "data"


def test_mmengine_runner_uses_top_level_data_root(data):
    cfg = Config.fromfile(TINY_CONFIG)
    cfg.data_root, cfg.work_dir, cfg.train_cfg.max_epochs = str(data), "run", 1
    Runner.from_cfg(cfg).train()
    assert s2anet.Detector("run/last.pth").classes == ("plane", "ship")


def test_dataset_built_without_runner_uses_top_level_data_root(data):
    cfg = Config.fromfile(TINY_CONFIG)
    cfg.merge_from_dict({"data_root": str(data)})
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    assert len(dataset) == 8 and dataset.tiling.size == 96


def test_tensorboard_receives_losses_and_map(data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = s2anet.train(
        TINY_CONFIG, data=data, epochs=1, options={"vis_backends": ["TensorboardVisBackend"]}
    )
    (file,) = run.work_dir.rglob("events.out.tfevents*")
    scalars = events.EventAccumulator(str(file)).Reload()
    assert scalars.Scalars("dota/mAP")[0].value == pytest.approx(run.metrics["mAP"])
    assert scalars.Scalars("loss_odm_cls")[0].value > 0


def test_dcn_offset_lr_mult_applies_to_drop_in_layers():
    model = nn.Sequential(s2anet.DeformConv2dPack(4, 4, 3), s2anet.AlignConvPack(4, 4, 3))
    settings = {"optimizer": {"type": "SGD", "lr": 1}, "paramwise_cfg": {"dcn_offset_lr_mult": 0.1}}
    groups = build_optim_wrapper(model, settings).optimizer.param_groups
    rates = {group["params"][0]: group["lr"] for group in groups}
    scaled = {name for name, value in model.named_parameters() if rates[value] == 0.1}
    assert scaled == {"0.conv_offset.weight", "0.conv_offset.bias", "1.box_weight", "1.box_bias"}


def test_info_counts_align_conv_and_or_conv(capsys):
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(adapt_model_config(Config.fromfile(TINY_CONFIG).model))
    parts = {part.name: part for part in measure_complexity(model, 64)}
    cells, filters = 8 * 8 + 4 * 4, 16 * 16 * 9
    assert parts["align_convs.0"][1:] == (filters, cells * filters)
    assert parts["or_conv"].multiply_adds == cells * filters
    assert sum(p.parameters for p in parts.values()) == sum(map(torch.numel, model.parameters()))
    assert main(["info", str(TINY_CONFIG), "--size=64"]) == 0
    assert re.search(r"align_convs\.0 +2,304", capsys.readouterr().out)


def test_browse_draws_augmented_samples(data):
    assert main(["browse", "s2anet_small", f"--data={data}", "--samples=3", "--out=samples"]) == 0
    images = [cv2.imread(str(path)) for path in sorted(Path("samples").iterdir())]
    assert [image.shape[1] for image in images] == [448] * 3
    assert all(np.ptp(image[:448], axis=2).max() > 100 for image in images)  # colored lines


def test_alignment_sampling_points_cover_refined_anchor(data):
    path = data / "val/images/val0.png"
    cells = compute_alignments(
        TorchBackend.load(CHECKPOINT, device="cpu"), cv2.imread(str(path)), 6
    )
    assert len(cells) == 6
    for cell in cells:
        x, y, w, h, theta = cell.refined_anchor
        thirds = np.array(box_to_shapely((x, y, 2 * w / 3, 2 * h / 3, theta)).exterior.coords)
        assert np.linalg.norm(thirds[:, None] - cell.points, axis=2).min(axis=1).max() < 0.01
    assert main(["anchors", str(CHECKPOINT), str(path), "--out=a.png", "--objects=5"]) == 0
    assert cv2.imread("a.png").shape[1] > 1000


def test_detections_convert_to_plot_crops_and_dataframe(data):
    detections = s2anet.Detector(CHECKPOINT).predict(data / "val/images/val0.png")
    detections = detections[detections.scores > 0.3]
    assert len(detections) >= 5 and detections.plot().width == 196
    for crop, box, name in zip(detections.crops(), detections.boxes, detections.names, strict=True):
        assert crop.shape == (round(box[2:4].min()), round(box[2:4].max()), 3)
        assert np.median(crop) == CLASS_INTENSITIES[name]
    pytest.importorskip("pandas")
    table = detections.to_dataframe()
    assert table["class"].tolist() == detections.names.tolist()
    np.testing.assert_allclose(table[["cx", "cy", "w", "h", "theta"]], detections.boxes, atol=1e-3)
    assert list(detections[:0].to_dataframe()) == list(table)
