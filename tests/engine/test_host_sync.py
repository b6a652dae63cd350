"""The host synchronizes with the device only in the steps that log.

On every device the tests look for synchronizing operators. On a GPU they also use torch's detector.
"""

import traceback
import warnings
from collections import defaultdict
from itertools import count

import pytest
import torch
from mmengine.hooks import Hook
from torch.utils._python_dispatch import TorchDispatchMode

from s2anet.engine import load_config
from s2anet.engine.hooks.step_log import StepReader
from s2anet.engine.step.trace import READ_OPERATORS
from s2anet.errors import UserError
from s2anet.models import S2ANetHead
from tests.engine.settings import ADAMW, AMP, FLOAT16, SGD
from tests.support.marks import GPU

LAZY = {"default_hooks.runtime_info": {"type": "s2anet.StepLogHook", "lazy": True}}


def get_paper_head_options():
    head = load_config("s2anet_r50_fpn_1x_dota").model.bbox_head
    return {f"model.bbox_head.{name}": {**head[name], "_delete_": True} for name in ("fam", "odm")}


class SyncRecorder(TorchDispatchMode):
    """Records each step's synchronizing operators, from its first hook to its last."""

    def __init__(self, runner):
        super().__init__()
        self.by_step, self.runner = defaultdict(list), runner
        run_iter = runner.train_loop.run_iter

        def run_recorded_iter(*batch):
            with self:
                run_iter(*batch)

        runner.train_loop.run_iter = run_recorded_iter

    def record_sync(self, description):
        stack = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_stack()]
        callers = [line for line in stack if "/torch/" not in line and __file__ not in line]
        self.by_step[self.runner.iter + 1].append((description, callers[-2:]))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        has_mask = name in ("index", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_upload = name == "lift_fresh" and args[0].ndim > 0  # a list that became a tensor
        if name in READ_OPERATORS or has_mask or is_upload:
            self.record_sync(name)
        return func(*args, **(kwargs or {}))


class CudaSyncRecorder(SyncRecorder):
    """Records the synchronizations that torch reports."""

    def __enter__(self):
        self.warning_context = warnings.catch_warnings()
        self.warning_context.__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        warnings.showwarning = lambda text, *_: (
            "called a synchron" in str(text) and self.record_sync(text)
        )

    def __exit__(self, *error):
        torch.cuda.set_sync_debug_mode("default")
        self.warning_context.__exit__(*error)


class ReadLossOnceHook(Hook):
    capturable = True

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == 5:
            outputs["loss"].item()


def assert_no_syncs(make_runner, recorder_class, options):
    """The first epoch fills the caches. In the second, only the last step logs."""
    runner = make_runner(LAZY | options | {"train_cfg.max_epochs": 2})
    runner.register_hook(ReadLossOnceHook())  # proves that the recorder detects a synchronization
    syncs = recorder_class(runner)
    runner.train()
    assert len(syncs.by_step[5]) == 1, syncs.by_step[5]
    assert syncs.by_step[6] == syncs.by_step[7] == []


@pytest.mark.parametrize("recipe", ["plus", "paper"])
def test_train_step_has_no_synchronizing_operator(make_runner, recipe, run_device):
    assert_no_syncs(
        make_runner, SyncRecorder, get_paper_head_options() | SGD if recipe == "paper" else {}
    )


def test_distillation_step_has_no_synchronizing_operator(
    make_runner, teacher, run_device, monkeypatch
):
    monkeypatch.setattr("s2anet.ops.cpu.winograd.has_cpu_kernels", lambda x: False)  # as on a GPU
    hook = {"type": "s2anet.DistillationHook", "teacher": str(teacher)}
    assert_no_syncs(make_runner, SyncRecorder, {"default_hooks.distillation": hook})


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(options, marks=GPU, id=name)
        for name, options in {
            "muon": {},
            "muon-amp": AMP,
            "sgd": SGD,
            "sgd-float16": SGD | FLOAT16,
            "adamw-amp": ADAMW | AMP,
            "adamw-float16": ADAMW | FLOAT16,
        }.items()
    ],
)
def test_train_step_on_gpu_does_not_synchronize(make_runner, options):
    head = get_paper_head_options() if options.get("optim_wrapper.optimizer") else {}
    assert_no_syncs(make_runner, CudaSyncRecorder, head | options)


def test_lazy_step_log_reports_every_step(make_runner, run_device):
    class Recorder(StepReader):
        def __init__(self):
            self.losses, self.reads = [], []

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.losses.append({name: value.item() for name, value in outputs.items()})

        def after_steps(self, runner, steps):
            self.reads.append(steps)

    runner, recorder = make_runner(LAZY | {"default_hooks.logger.interval": 3}), Recorder()
    runner.register_hook(recorder)
    runner.train()
    assert [[step.number for step in steps] for steps in recorder.reads] == [[1], [2, 3], [4]]
    assert [step.losses for steps in recorder.reads for step in steps] == recorder.losses
    logged = {k: list(v.data[0]) for k, v in runner.message_hub.log_scalars.items()}
    assert logged["train/loss"] == [losses["loss"] for losses in recorder.losses]
    assert logged["train/lr"] == [step.rate for steps in recorder.reads for step in steps]
    assert len(logged["train/grad_norm"]) == 4 and min(logged["train/grad_norm"]) > 0


@pytest.mark.parametrize("hook", [LAZY, {"default_hooks.runtime_info.type": "RuntimeInfoHook"}])
def test_divergence_error_names_failing_step_and_images(make_runner, ships, monkeypatch, hook):
    calls, loss, expected_paths = count(1), S2ANetHead.loss, []

    def compute_nan_loss(head, features, samples):
        losses = loss(head, features, samples)
        if next(calls) == 2:
            expected_paths.extend(sample.img_path for sample in samples)
            losses["loss_odm_bbox"] = losses["loss_odm_bbox"].detach() * torch.nan
        return losses

    monkeypatch.setattr(S2ANetHead, "loss", compute_nan_loss)
    with pytest.raises(UserError, match=r"nan at step 2 \(loss_odm_bbox\)") as raised:
        make_runner(hook).train()
    reported_paths = {
        str(path) for path in ships.glob("train/images/*") if str(path) in str(raised.value)
    }
    assert reported_paths == set(expected_paths)
