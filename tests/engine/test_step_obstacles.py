"""Code that a CUDA graph would compute incorrectly runs eagerly, and the reason is logged once."""

from itertools import count

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from torch import nn

from s2anet import models
from s2anet.engine.hooks.step_log import StepReader
from s2anet.engine.step.graphs import GraphCache
from s2anet.models import MaxIoUAssigner, S2ANetHead
from s2anet.progress import run_progress
from tests.engine.settings import MOSAIC, SGD, STATIC
from tests.support.marks import GPU

CALL_COUNTER = count(1)


class ScaledLoss(nn.Module):
    def __init__(self, get_factor):
        super().__init__()
        self.get_factor, self.call_count = get_factor, 0

    def forward(self, deltas, targets, avg_factor):
        return self.get_factor(self, deltas) * (deltas - targets).abs().sum() / avg_factor


def count_calls(loss, deltas):
    loss.call_count += 1
    return 1


def train_and_list_reasons(runner, capsys):
    runner.train()
    text = " ".join(capsys.readouterr().out.split())
    return [tail.partition(". ")[0] for tail in text.split("without a CUDA graph, because ")[1:]]


@pytest.mark.parametrize(
    ("get_factor", "reason"),
    [
        (lambda loss, x: 2, None),
        (lambda loss, x: x.sum().item() * 0 + 1, "reads a value back"),
        (lambda loss, x: x[x > 0].sum() * 0 + 1, "reads a value back"),
        (lambda loss, x: x.new_tensor([1.0]).sum(), "makes a tensor from Python values"),
        (lambda loss, x: 1 + (run_progress() > 0.9), "calls run_progress()"),
        (lambda loss, x: 1 + (np.random.random() > 2), "draws random numbers on the host"),
        (lambda loss, x: 1 / next(CALL_COUNTER), "the call of mul changes"),
        (count_calls, "loss_extra.call_count changes in each step"),
    ],
)
def test_user_loss_is_captured_or_reported(make_runner, capsys, graph_device, get_factor, reason):
    runner = make_runner(STATIC)
    runner.model.bbox_head.odm.loss_extra = ScaledLoss(get_factor)
    reasons = train_and_list_reasons(runner, capsys)
    assert len(reasons) == bool(reason) and all(reason in line for line in reasons)
    assert runner.step_hook.step.graphs.is_enabled == (reason is None)


def test_user_assigner_gets_each_image_without_padding(make_runner, capsys, graph_device):
    class CheckedAssigner(MaxIoUAssigner):
        def assign(self, anchors, objects, valid):
            assert anchors.dim() == objects.dim() == 2 and (objects[:, 2:4] > 0).all()
            return super().assign(anchors, objects, valid)

    runner = make_runner(STATIC | MOSAIC)
    runner.model.bbox_head.odm.assigner = CheckedAssigner()
    assert train_and_list_reasons(runner, capsys) == [
        "CheckedAssigner.assign is not decorated with accept_batches"
    ]


def test_user_head_loss_gets_data_samples(make_runner, capsys, graph_device):
    class CountingHead(S2ANetHead):
        def loss(self, features, samples):
            image_ids.extend(sample.img_id for sample in samples)
            return super().loss(features, samples)

    runner, image_ids = make_runner(STATIC), []
    runner.model.bbox_head.__class__ = CountingHead
    assert train_and_list_reasons(runner, capsys) == ["CountingHead has its own loss method"]
    assert sorted(image_ids) == list(range(8))


def test_user_hook_may_edit_batch(make_runner, capsys, graph_device):
    class DropBoxesHook(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            for sample in data_batch["data_samples"]:
                sample.gt_instances = sample.gt_instances[:0]

    runner = make_runner(STATIC | MOSAIC)
    runner.register_hook(DropBoxesHook())
    (reason,) = train_and_list_reasons(runner, capsys)
    assert reason.startswith("DropBoxesHook.before_train_iter may change the batch")
    assert not runner.message_hub.get_scalar("train/loss_odm_bbox").data[0].any()


def test_user_hook_after_step_may_edit_model_and_read_batch(make_runner, capsys, graph_device):
    class ZeroLossHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            assert data_batch["inputs"][0].shape == (3, 120, 120)
            runner.model.bbox_head.odm.loss_cls.loss_weight = int(runner.iter < 9)

    runner = make_runner(STATIC | MOSAIC | {"train_cfg.max_epochs": 3})
    runner.register_hook(ZeroLossHook())
    (reason,) = train_and_list_reasons(runner, capsys)
    assert reason.startswith("ZeroLossHook.after_train_iter may change the model")
    losses = runner.message_hub.get_scalar("train/loss_odm_cls").data[0]
    assert losses[:10].all() and not losses[10:].any()


@pytest.mark.parametrize("is_marked", [False, True])
def test_change_between_epochs_reaches_captured_step(make_runner, capsys, graph_device, is_marked):
    class FreezeNeckHook(StepReader):
        capturable = is_marked

        def after_steps(self, runner, steps):
            pass

        def before_train_epoch(self, runner):
            if runner.epoch == 2:
                runner.model.neck.requires_grad_(False)
                self.weights = [weight.clone() for weight in runner.model.neck.parameters()]

    runner, hook = make_runner(STATIC | {"train_cfg.max_epochs": 4}), FreezeNeckHook()
    runner.register_hook(hook)
    assert train_and_list_reasons(runner, capsys) == []
    assert runner.step_hook._has_user_code
    assert all(map(torch.equal, hook.weights, runner.model.neck.parameters()))


def test_momentum_schedule_leaves_only_optimizer_eager(make_runner, capsys, graph_device):
    schedule = [{"type": "LinearMomentum", "start_factor": 0.5, "by_epoch": False}]
    runner = make_runner(STATIC | SGD | {"param_scheduler": schedule})
    assert train_and_list_reasons(runner, capsys) == [
        "a setting of the optimizer besides lr changes during the run"
    ]
    assert runner.step_hook.step.graphs.is_verified


def test_switched_pipeline_replaces_device_mosaic(make_runner, graph_device):
    class ShapeRecorder(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            sides.append(data_batch["inputs"][0].shape[1])

    steps = MOSAIC["train_dataloader.dataset.pipeline"]
    switch = {"switch_epoch": 1, "switch_pipeline": [*steps[:2], steps[3]]}
    options = {
        "custom_hooks": [{"type": "PipelineSwitchHook", **switch}],
        "train_cfg.max_epochs": 2,
    }
    runner, sides = make_runner(STATIC | MOSAIC | options), []
    runner.register_hook(ShapeRecorder())
    runner.train()
    assert sides[:4] == [120] * 4 and len(sides) == 8 and 120 not in sides[4:]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_failed_capture_runs_eagerly_and_leaves_device_usable(device):
    def add_noise(values):
        noise = torch.rand_like(values)
        torch.cuda.current_stream().synchronize()  # invisible to the trace
        return values + noise

    messages, values = [], torch.ones(8, device=device)
    failing, working = (
        GraphCache(nn.Linear(1, 1, device=device), x, messages.append) for x in "ab"
    )
    for _ in range(6):
        assert ((failing.run(add_noise, values) - 1.5).abs() <= 0.5).all()
    for factor in range(6):
        assert (working.run(torch.neg, values * factor) == -factor).all()
    assert len(messages) == 1 and "its capture failed" in messages[0] and working._graphs


@pytest.mark.parametrize("name", ["RotatedIoULoss", "KLDLoss", "ProbIoULoss", "KFIoULoss"])
def test_box_losses_read_nothing_back_in_backward_pass(name):
    """A trace cannot show this, because autograd takes another path under a dispatch mode."""
    boxes = (torch.rand(9, 5) + 1).requires_grad_()
    with torch.profiler.profile() as profile:
        getattr(models, name)()(boxes, boxes.detach() + 0.1).backward()
    assert boxes.grad.any() and "aten::item" not in {event.name for event in profile.events()}
