"""Training with `DistillationHook`."""

import csv
import shutil

import pytest
import torch
from mmengine.hooks import Hook

import s2anet
from s2anet.engine import Runner
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.testing import build_test_config
from s2anet.errors import UserError
from s2anet.models.losses.distillation import imitation_loss
from tests.support.scenes import write_scenes

CONFIG = "s2anet_r18_fpn_demo"
LOSS_WEIGHT_KEY = "default_hooks.distillation.loss_weight"

pytestmark = pytest.mark.usefixtures("fast_runs")


def assert_same_weights(first_run, second_run):
    weights = (Checkpoint(run.checkpoint).weights for run in (first_run, second_run))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def build_teacher_options(teacher, **settings):
    hook = {"type": "s2anet.DistillationHook", "teacher": str(teacher), **settings}
    return {"default_hooks.distillation": hook}


@pytest.fixture(scope="module")
def baseline_run(ships, tmp_path_factory):
    return s2anet.train(CONFIG, data=ships, work_dir=tmp_path_factory.mktemp("baseline"), epochs=2)


@pytest.fixture(scope="module")
def distilled_run(ships, teacher, tmp_path_factory):
    """A run with a teacher, whose checkpoint is then deleted."""
    directory = tmp_path_factory.mktemp("distilled")
    teacher_copy = shutil.copy(teacher, directory / "teacher.pth")
    options = {"default_hooks.checkpoint.max_keep_ckpts": 2}
    run = s2anet.train(
        CONFIG,
        data=ships,
        work_dir=directory / "run",
        epochs=2,
        teacher=teacher_copy,
        options=options,
    )
    teacher_copy.unlink()
    return run


def test_distillation_loss_other_preprocessor_matches_standalone_teacher(
    make_runner, teacher, tmp_path
):
    write_scenes(tmp_path / "data/train", 8)  # equal sizes, so that the student pads none
    teacher_model = Runner.from_cfg(*build_test_config(teacher, None, {})).model.eval()
    teacher_model.load_state_dict(Checkpoint(teacher).weights)
    expected, logged = [], []

    class Recorder(Hook):
        @torch.no_grad()
        def before_train_iter(self, runner, batch_idx, data_batch):
            student_features, teacher_features = (
                model.extract_feat(model.data_preprocessor(dict(data_batch))["inputs"])
                for model in (runner.model, teacher_model)
            )
            assert teacher_features[1].shape[2] > student_features[0].shape[2]
            pairs = zip(student_features, teacher_features[1:], strict=True)
            targets = [y[..., : x.shape[2], : x.shape[3]] for x, y in pairs]
            expected.append(3 * imitation_loss(student_features, targets).item())

        def after_train_iter(self, runner, batch_idx, data_batch, outputs):
            logged.append(outputs["loss_teacher"].item())

    runner = make_runner(
        build_teacher_options(teacher, loss_weight=3)
        | {"data_root": str(tmp_path / "data"), "splits.holdout": 0}
    )
    runner.register_hook(Recorder())
    runner.train()
    assert len(logged) == 4 and logged == pytest.approx(expected, rel=1e-3)


def test_distillation_high_weight_reduces_imitation_loss(make_runner, teacher):
    final_losses = {}
    for weight in 1e-6, 100:
        options = build_teacher_options(teacher, loss_weight=weight) | {
            "train_cfg.max_epochs": 3,
            "param_scheduler": [],
        }
        runner = make_runner(options, run_name=str(weight))
        runner.train()
        final_losses[weight] = runner.message_hub.get_scalar("train/loss_teacher").mean(4) / weight
    assert final_losses[100] < 0.9 * final_losses[1e-6]


def test_distillation_zero_weight_matches_baseline_weights(baseline_run, ships, teacher, tmp_path):
    run = s2anet.train(
        CONFIG,
        data=ships,
        work_dir=tmp_path,
        epochs=2,
        teacher=teacher,
        options={LOSS_WEIGHT_KEY: 0},
    )
    assert_same_weights(run, baseline_run)


def test_distillation_resumed_run_matches_uninterrupted_weights(
    distilled_run, ships, teacher, tmp_path
):
    first_checkpoint = distilled_run.work_dir / "epoch_1.pth"
    run = s2anet.train(
        CONFIG, data=ships, work_dir=tmp_path, epochs=2, teacher=teacher, resume=first_checkpoint
    )
    assert_same_weights(run, distilled_run)


def test_student_checkpoint_without_teacher_loads_and_evaluates(
    distilled_run, baseline_run, ships, tmp_path
):
    student, baseline = Checkpoint(distilled_run.checkpoint), Checkpoint(baseline_run.checkpoint)
    assert student.card == baseline.card and student.weights.keys() == baseline.weights.keys()
    assert s2anet.Detector(distilled_run.checkpoint).classes == ("ship",)
    for config in None, distilled_run.work_dir / f"{CONFIG}.py":
        scores = s2anet.evaluate(distilled_run.checkpoint, config, data=ships, work_dir=tmp_path)
        assert scores["mAP"] == distilled_run.metrics["mAP"]
    with (distilled_run.work_dir / "curves.csv").open() as curves:
        assert "loss_teacher" in next(csv.reader(curves))


def test_distillation_bfloat16_with_ema_has_valid_loss(make_runner, teacher):
    options = {
        "optim_wrapper.type": "AmpOptimWrapper",
        "optim_wrapper.dtype": "bfloat16",
        "custom_hooks": [{"type": "EMAHook", "momentum": 0.5}],
    }
    runner = make_runner(
        build_teacher_options(teacher, loss_weight=1) | options, without=("history",)
    )
    runner.train()
    assert 0 < runner.message_hub.get_scalar("train/loss_teacher").current() < 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nothing.pth", {}, "nothing.pth does not exist"),
        ("model.onnx", {}, "model.onnx is an exported model"),
        ("run/best.pth", {}, "overwrite its teacher, .*best.pth"),
        (None, {LOSS_WEIGHT_KEY: -1}, "loss_weight must be at least 0"),
        (None, {"default_hooks.distillation.los_weight": 1}, "mean loss_weight"),
        (
            None,
            {"model.bbox_head.anchors.strides": [32, 64]},
            r"strides \(4, 8, 16\), none of them",
        ),
    ],
)
def test_distillation_invalid_settings_raise_before_tiling(
    ships, teacher, tmp_path, monkeypatch, name, options, message
):
    monkeypatch.delattr("s2anet.engine.runner.describe_missing_tiles")
    path = tmp_path / name if name else teacher
    with pytest.raises(UserError, match=message):
        s2anet.train(CONFIG, data=ships, work_dir=tmp_path / "run", teacher=path, options=options)
