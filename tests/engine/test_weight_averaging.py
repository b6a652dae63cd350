"""mmengine's EMAHook with s2anet's runner, checkpoints and commands."""

import pytest
import torch
from mmengine.hooks import Hook

import s2anet
from tests.support.scenes import write_scene, write_scenes

pytestmark = pytest.mark.usefixtures("fast_runs")

CONFIG, MOMENTUM = "s2anet_r18_fpn_demo", 0.25
EMA_OPTIONS = {"custom_hooks": [{"type": "EMAHook", "momentum": MOMENTUM, "update_buffers": True}]}
WEIGHT_KEY = "bbox_head.odm.regress.output.weight"


def load_weights(path):
    return torch.load(path)["state_dict"]


@pytest.fixture(scope="module")
def run(ships, tmp_path_factory):
    options = EMA_OPTIONS | {"default_hooks.checkpoint.max_keep_ckpts": 2}
    work_dir = tmp_path_factory.mktemp("averaged")
    return s2anet.train(CONFIG, data=ships, work_dir=work_dir, epochs=2, options=options)


def test_last_and_best_checkpoints_hold_ema_weights(make_runner, tmp_path):
    steps = []

    class Recorder(Hook):
        def after_train_iter(self, runner, **_):
            steps.append(runner.model.state_dict()[WEIGHT_KEY].clone())

    runner = make_runner(EMA_OPTIONS, without=("history",))
    runner.register_hook(Recorder())
    runner.train()
    average = steps[0]
    for step in steps[1:]:
        average = (1 - MOMENTUM) * average + MOMENTUM * step
    assert not torch.allclose(average, steps[-1], atol=1e-6)
    for name in ("last.pth", "best.pth"):
        torch.testing.assert_close(load_weights(tmp_path / "run" / name)[WEIGHT_KEY], average)


def test_resumed_run_ends_with_same_ema_weights(run, ships, tmp_path):
    first = run.work_dir / "epoch_1.pth"
    resumed = s2anet.train(
        CONFIG, data=ships, work_dir=tmp_path, epochs=2, resume=first, options=EMA_OPTIONS
    )
    torch.testing.assert_close(
        load_weights(resumed.checkpoint), load_weights(run.checkpoint), rtol=0, atol=0
    )


def test_evaluate_uses_ema_weights_with_or_without_hook(run, ships, tmp_path):
    options, detections = {"model.test_cfg.score_thr": 0.001}, []
    for config, hooks in (None, {}), (CONFIG, EMA_OPTIONS):
        s2anet.evaluate(
            run.checkpoint, config, data=ships, work_dir=tmp_path, options=options | hooks
        )
        detections.append((tmp_path / "detections/Task1_ship.txt").read_text())
    assert detections[0] and detections[0] == detections[1]


def test_finetuning_with_ema_accepts_other_classes(run, tmp_path):
    write_scenes(tmp_path / "data/train", 2, "plane")
    write_scene(tmp_path / "data/train", "port", objects=[((40, 30, 40, 14, 0), "ship")])
    finetuned = s2anet.train(
        CONFIG,
        data=tmp_path / "data",
        work_dir=tmp_path / "run",
        epochs=1,
        finetune=run.checkpoint,
        options=EMA_OPTIONS | {"splits.holdout": 0},
    )
    assert s2anet.Detector(finetuned.checkpoint).classes == ("plane", "ship")
