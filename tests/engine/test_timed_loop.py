"""Timed runs on a fake clock, which each step, save and validation batch advances."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from mmcv.transforms import BaseTransform
from mmdet.models import SingleStageDetector

from s2anet.cli import main
from s2anet.engine import CheckpointHook
from s2anet.progress import run_progress
from s2anet.registry import TRANSFORMS
from tests.engine.settings import SMALL_MODEL

BASE_LR = 2e-3
MULTI_STEP_SCHEDULE = [
    {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 4},
    {"type": "MultiStepLR", "milestones": [2, 3], "gamma": 0.1},
]
PROGRESS_SCHEDULE = [{"type": "s2anet.ProgressLR", "warmup": 0.1, "hold": 0.2, "end_factor": 0.1}]


@pytest.fixture
def clock(monkeypatch, fast_runs):
    """The fake clock. It also replaces `train_step` with a stub, so that long runs are fast."""
    clock = SimpleNamespace(now=1.0, step=10, save=1, image=5, steps=[], stop_at=math.inf)
    for module in ("engine.runner", "engine.timed_loop", "engine.hooks.console", "cli.train"):
        monkeypatch.setattr(f"s2anet.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))

    def train_step(model, batch, optim_wrapper):
        if clock.now > clock.stop_at:
            raise KeyboardInterrupt
        rate, images = optim_wrapper.get_lr()["lr"][0], [x.img_id for x in batch["data_samples"]]
        clock.steps.append(SimpleNamespace(progress=run_progress(), rate=rate, images=images))
        clock.now += clock.step
        return {"loss": torch.ones(())}

    def add_cost(cost, method):
        def run_with_cost(*args, **kwargs):
            clock.now += getattr(clock, cost)
            return method(*args, **kwargs)

        return run_with_cost

    monkeypatch.setattr(SingleStageDetector, "train_step", train_step)
    monkeypatch.setattr(
        SingleStageDetector, "val_step", add_cost("image", SingleStageDetector.val_step)
    )
    monkeypatch.setattr(
        CheckpointHook, "_save_checkpoint", add_cost("save", CheckpointHook._save_checkpoint)
    )
    return clock


def make_timed_runner(
    make_runner, schedule=MULTI_STEP_SCHEDULE, epochs=4, without=("history",), **options
):
    length = {"train_cfg.max_minutes": 10, "train_cfg.max_epochs": epochs}
    return make_runner(SMALL_MODEL | length | {"param_scheduler": schedule} | options, without)


@pytest.mark.parametrize(
    ("save", "image", "epochs", "validations"), [(1, 5, 4, 4), (1, 90, 4, 1), (20, 1, 500, 2)]
)
def test_timed_run_with_slow_saving_or_validation_ends_on_time(
    make_runner, clock, capsys, tmp_path, save, image, epochs, validations
):
    clock.save, clock.image = save, image
    make_timed_runner(make_runner, epochs=epochs, **{"train_cfg.val_interval": 1}).train()
    assert clock.now == pytest.approx(600, rel=0.05)
    assert capsys.readouterr().out.count("validation mAP") == validations
    meta = torch.load(tmp_path / "run/last.pth")["meta"]
    assert (meta["epoch"], meta["iter"], meta["clock"]["progress"]) == (epochs, len(clock.steps), 1)
    assert run_progress() == 0


@pytest.mark.parametrize(
    "length",
    [
        {},
        {"train_cfg.max_minutes": None},
        {"train_cfg": {"_delete_": True, "by_epoch": False, "max_iters": 16}},
    ],
)
def test_forecast_excludes_saving_and_validation(make_runner, clock, capsys, length):
    """A save, a validation or a probe occurs between the steps that are timed."""
    make_timed_runner(
        make_runner, PROGRESS_SCHEDULE, **length | {"train_cfg.val_interval": 1}
    ).train()
    assert capsys.readouterr().out.count("At 10 s a step") == 1


def test_timed_run_stretches_schedule_and_continues_data_stream(make_runner, clock):
    make_timed_runner(make_runner, without=("history", "checkpoint", "val")).train()
    assert [step.progress for step in clock.steps] == pytest.approx([k / 60 for k in range(60)])
    for number, step in enumerate(clock.steps):
        warmup_factor = min(1, 0.1 + 0.3 * number)
        assert step.rate == pytest.approx(
            BASE_LR * warmup_factor * 0.1 ** ((step.progress >= 0.5) + (step.progress >= 0.75))
        )
    images = [image for step in clock.steps for image in step.images]
    passes = [images[start : start + 8] for start in range(0, 120, 8)]
    assert all(sorted(indices) == list(range(8)) for indices in passes)
    assert all(first != second for first, second in pairwise(passes))


def test_warmup_in_run_shorter_than_planned_is_compressed(make_runner, clock):
    schedule = [{"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 101}]
    # The 10 minutes allow 60 of the 600 planned steps.
    make_timed_runner(make_runner, schedule, 150, ("history", "checkpoint", "val")).train()
    factors = [clock.steps[k].rate / BASE_LR for k in (0, 5, 11, 59)]
    assert factors == pytest.approx([0.1, 0.55, 1, 1], abs=0.01)


@pytest.mark.parametrize("minutes", [10, None])
def test_progress_lr_follows_fraction_of_run(make_runner, clock, minutes):
    length = {"train_cfg.max_minutes": minutes}
    make_timed_runner(
        make_runner, PROGRESS_SCHEDULE, 15, ("history", "checkpoint", "val"), **length
    ).train()
    factors = [clock.steps[k].rate / BASE_LR for k in (0, 3, 6, 18, 32, 39)]
    assert len(clock.steps) == 60
    assert factors == pytest.approx([0.05, 0.525, 1, 1, 0.775, 0.55])


@pytest.mark.parametrize(("flags", "seconds"), [((), 600), (("--minutes", "20"), 1200)])
def test_resumed_timed_run_uses_remaining_budget(ships, clock, tmp_path, flags, seconds):
    command = ["train", "s2anet_r18_fpn_demo", "--data", str(ships), "--work-dir", str(tmp_path)]
    command += ["--cfg-options", "train_cfg.max_epochs=5", "train_cfg.val_interval=5"]
    command += [f"{key}={value}".replace(" ", "") for key, value in SMALL_MODEL.items()]
    clock.stop_at = 400
    assert main([*command, "--minutes", "10"]) == 130
    saved = torch.load(tmp_path / "last.pth")["meta"]
    elapsed, resumed_step = saved["clock"]["seconds"], clock.steps[saved["iter"]]

    clock.now, clock.stop_at, clock.steps = 5000, math.inf, []
    assert main([*command, "--resume", *flags]) == 0
    assert 200 < elapsed < 400 and elapsed + clock.now - 5000 == pytest.approx(seconds, abs=30)
    assert clock.steps[0].progress == pytest.approx(resumed_step.progress * 600 / seconds)
    assert flags or clock.steps[0].rate == pytest.approx(resumed_step.rate)
    assert clock.steps[-1].rate < 0.02 * BASE_LR


def test_timed_run_with_insufficient_time_warns_and_trains(make_runner, clock, capsys):
    clock.image = 400
    make_timed_runner(make_runner).train()
    assert "10 minutes are too few" in capsys.readouterr().out and len(clock.steps) >= 2


@TRANSFORMS.register_module()
class StampProgress(BaseTransform):
    def transform(self, results):
        return results | {"img_id": run_progress()}


def test_run_progress_advances_in_data_worker(make_runner, clock):
    steps = ["s2anet.LoadImage", "s2anet.LoadBoxes", "s2anet.StampProgress", "PackDetInputs"]
    loader = {"num_workers": 1, "persistent_workers": True}
    loader["dataset"] = {"pipeline": [{"type": step} for step in steps]}
    make_runner(SMALL_MODEL | {"train_dataloader": loader, "train_cfg.max_epochs": 4}).train()
    assert all(step.progress - 3 / 16 <= step.images[0] <= step.progress for step in clock.steps)
