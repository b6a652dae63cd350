"""Tests that invalid input stops a command before training, with a one-line error message."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.scenes import write_scenes


@pytest.fixture
def get_error(s2anet):
    def run(*arguments):
        status, output = s2anet(*arguments)
        assert status == 1 and "Traceback" not in output and " loss " not in output
        (line,) = re.findall(r"^s2anet \w+: error: (.*)\n\Z", output, re.MULTILINE)
        return line

    return run


def test_train_missing_or_empty_data_directory_is_rejected(get_error, config):
    assert "nowhere does not exist" in get_error("train", config, "--data", "nowhere")
    Path("empty").mkdir()
    assert "no data in empty" in get_error("train", config, "--data", "empty")
    assert not Path("work_dirs").exists()


def test_train_malformed_label_line_is_located(get_error, dota, config):
    shutil.copytree(dota, "data")
    with Path("data/val/labelTxt/val1.txt").open("a") as file:
        file.write("1 2 3 [red]ship\n")
    line = get_error("train", config, "--data", "data")
    assert "val1.txt, line 2" in line and "[red]ship" in line


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.bbox_head.num_classes=15", "num_classes is 15, but .* has 2 classes: plane, ship"),
        ("classes=ship", "large.txt has the class 'plane'"),
        ("classes=ship,ship", "twice"),
        ("tiling.overlap=999", "tiling.overlap"),
        ("model.bbox_head.width=3", "width"),
        ("model.neck.type=FNP", "FNP"),
        ("train_dataloader.dataset.data_root=x", "data_root at the top level"),
        ("train_cfg.max_epoch=3", "max_epoch"),
        ("load_from=nothing.pth", "nothing.pth does not exist"),
        ("splits.holdout=10%", "splits.holdout must be a number"),
        ("splits=val", "splits must be a dict"),
        ("label_folder=1.5", "1.5 does not exist"),
        ("train_cfg.val_interval=0", "val_interval"),
        ("train_cfg.max_minutes=0", "max_minutes must be a number above 0"),
        ("model.test_cfg.score_thr=x", "score_thr must be a number"),
        ("model.backbone.base_channels=8", "neck.in_channels must be the backbone's widths"),
        ("lineage=mmrotate0", "none is loaded"),
        ("finetune=True", "needs a checkpoint"),
        ("epochs", "KEY=VALUE"),
        ("custom_hooks=[dict(type=EMAHook,momentum=0.1)]", "custom_hooks=.*its own dotted key"),
        ("data_root=other", "both set data_root"),
    ],
)
def test_train_invalid_option_is_rejected(get_error, dota, config, option, message):
    assert re.search(message, get_error("train", config, "--data", dota, "--cfg-options", option))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("max_epochs=3", "Set train_cfg.max_epochs"),
        ("tiling.overlab=3", "mean overlap"),
        ("model.bbox_head.feat_chanels=8", "mean feat_channels"),
        ("model.bbox_head.odm.asigner.pos_iou_thr=0.6", "mean assigner"),
        ("model.bbox_head.odm.loss_bbox.type=s2anet.KLDLos", "mean s2anet.KLDLoss"),
        ("optim_wrapper.accumulative_counts=0", "build the config's optim_wrapper"),
        ("optim_wrapper.paramwise_cfg.custom_keys.bakbone.lr_mult=2", "mean backbone"),
        ("optim_wrapper.optimizer.lr=-1", "lr and weight_decay must be at least 0"),
        ("param_scheduler.0.start_factor=7", "build the config's param_scheduler"),
        ("val_dataloader.dataset.pipeline.0.type=s2anet.Zoom", "build the config's pipeline"),
        ("data_preprocessor.mean=0", "Set model.data_preprocessor"),
        ("test_evaluator.merge_thr=0.3", "mean merge_iou_thr"),
        ("default_hooks.checkpoint.best_of=dota/map", "mean dota/mAP?"),
        ("default_hooks.checkpoint.save_best=coco/bbox_mAP", "save_best: validation gives no"),
    ],
)
def test_train_invalid_setting_is_rejected_before_tiling(
    get_error, dota, config, monkeypatch, option, message
):
    monkeypatch.setenv("S2ANET_CACHE", "cache")
    assert message in get_error("train", config, "--data", dota, "--cfg-options", option)
    assert not Path("cache").exists()


def test_train_data_worker_error_is_one_line(get_error, dota, config):
    shutil.copytree(dota, "data")
    for image in Path("data/train/images").glob("[tn]*"):
        image.write_bytes(image.read_bytes()[:100])
    options = "train_dataloader.num_workers=1", "train_dataloader.batch_size=9"
    line = get_error("train", config, "--data", "data", "--cfg-options", *options)
    assert re.fullmatch(r"cannot read data/train/images/\w+\.png: it is damaged.*", line)


def test_evaluation_incompatible_checkpoint_is_rejected(get_error, dota, config, checkpoint):
    def test(path, *flags):
        return get_error("test", config, path, "--data", dota, *flags)

    Path("half.pth").write_bytes(checkpoint.read_bytes()[:5000])
    assert "half.pth: it is corrupt" in test("half.pth")
    assert "of another shape" in test(
        checkpoint, "--cfg-options", "model.bbox_head.feat_channels=8"
    )

    content = torch.load(checkpoint)
    del content["state_dict"]["bbox_head.or_conv.bias"]
    torch.save(content, "short.pth")
    assert "1 weight missing: bbox_head.or_conv.bias" in test("short.pth")
    content["meta"]["s2anet"]["format"] = 3
    torch.save(content, "future.pth")
    assert "Upgrade s2anet" in test("future.pth")


def test_evaluation_class_missing_from_checkpoint_is_rejected(get_error, config, checkpoint):
    write_scenes(Path("boats"), 1, "boat")
    assert "boats0.txt has the class 'boat'" in get_error(
        "test", config, checkpoint, "--data", "boats"
    )


def test_check_undecodable_file_name_is_escaped(s2anet):
    write_scenes(Path("data"), 2)
    Path(os.fsdecode(b"data/labelTxt/caf\xe9.txt")).write_text("1 1 9 1 9 9 1 9 ship")
    status, output = s2anet("check", "data")
    assert status == 0 and "caf\\udce9.txt" in output
