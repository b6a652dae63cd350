"""Tests of the training flags that change several config fields."""

import pytest

from s2anet.cli import main
from s2anet.engine import load_config
from s2anet.engine.config import training


def test_set_epochs_rescales_milestones():
    cfg = load_config("s2anet_r50_fpn_1x_dota")
    training.set_epochs(cfg, 36)
    warmup, steps = cfg.param_scheduler
    assert (cfg.train_cfg.max_epochs, warmup.end, steps.milestones) == (36, 500, [24, 33])


@pytest.mark.parametrize(
    ("name", "expected_lr"),
    [("r50_fpn_1x_dota", 0.01), ("r18_fpn_2e_ssdd", 8e-4), ("r18_fpn_tiny", 4e-3)],
)
def test_set_batch_size_scales_learning_rate_once(name, expected_lr):
    cfg, deferred = load_config(f"s2anet_{name}"), load_config(f"s2anet_{name}")
    initial_lr = cfg.optim_wrapper.optimizer.lr
    training.set_batch_size(cfg, 8, defer_lr_scaling=False)
    training.set_batch_size(deferred, 8, defer_lr_scaling=True)
    assert cfg.train_dataloader.batch_size == 8 and cfg.optim_wrapper.optimizer.lr == expected_lr
    assert deferred.optim_wrapper.optimizer.lr == initial_lr


def test_set_input_size_changes_tile_or_resize_scale():
    tiled, resized = load_config("s2anet_r18_fpn_tiny"), load_config("s2anet_r50_fpn_3x_hrsc")
    for cfg in (tiled, resized):
        training.set_input_size(cfg, 400)
    assert (tiled.tiling.size, tiled.tiling.overlap) == (400, 100)
    assert resized.train_dataloader.dataset.pipeline[2]["scale"] == (400, 256)
    assert resized.val_dataloader.dataset.pipeline[1] == resized.tta_pipeline[1]
    assert resized.tta_pipeline[1]["scale"] == (400, 256)


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("train x --batchsize 4", "--batch-size"),
        ("train --batch_size=4 x", "--batch-size"),
        ("tran x", "train"),
        ("test x --lineage mmrotate", "mmrotate0"),
    ],
)
def test_cli_misspelled_argument_gets_suggestion(line, suggestion, capsys):
    with pytest.raises(SystemExit):
        main(line.split())
    assert f"Did you mean {suggestion}?" in capsys.readouterr().err
