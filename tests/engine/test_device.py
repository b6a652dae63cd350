"""The runner's choice of memory format, precision and fused optimizer, and its log files."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from s2anet.engine.optimizers import precision
from tests.engine.settings import SGD
from tests.support.devices import DEVICES


def test_channels_last_training_saving_and_resuming_match_contiguous(
    make_runner, tmp_path, run_device
):
    stored = {}
    for name, options in {"contiguous": {"channels_last": False}, "last": {}}.items():
        runner = make_runner(SGD | options, ("history", "val"), name)
        runner.train()
        assert runner.model.backbone.layer1[0].conv1.weight.is_contiguous() == (
            name == "contiguous"
        )
        stored[name] = torch.load(tmp_path / name / "last.pth")
    contiguous_moments, moments = (
        [state["momentum_buffer"] for state in checkpoint["optimizer"]["state"].values()]
        for checkpoint in stored.values()
    )
    expected, actual = (
        torch.cat([x.flatten() for x in tensors]) for tensors in (contiguous_moments, moments)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()  # the sum of four steps' gradients
    assert all(x.is_contiguous() for x in [*moments, *stored["last"]["state_dict"].values()])

    resume_options = {"resume": True, "load_from": str(tmp_path / "contiguous/last.pth")}
    runner = make_runner(SGD | resume_options | {"train_cfg.max_epochs": 2})
    runner.train()
    weight = runner.model.backbone.layer1[0].conv1.weight
    moment = runner.optim_wrapper.optimizer.state[weight]["momentum_buffer"]
    assert not weight.is_contiguous() and moment.stride() == weight.stride()


@pytest.mark.parametrize(
    ("device", "is_native", "options", "expected_note", "fused"),
    [
        ("cuda", True, {}, "bfloat16.", None),
        ("cuda", False, {}, "float16, with a loss scaler.", True),
        ("cuda", True, {"dtype": "float16"}, " float16, with a loss scaler.", True),
        ("cuda", True, {"loss_scale": 512.0}, " float16, with a loss scaler.", True),
        ("cuda", False, {"dtype": "bfloat16"}, "bfloat16, emulated.", None),
        ("cpu", True, {"loss_scale": "dynamic"}, "bfloat16.", None),
        ("cpu", False, {}, "stays in float32.", None),
        ("cpu", False, {"dtype": "bfloat16"}, "bfloat16, emulated.", None),
    ],
)
def test_select_precision_matches_device_support(
    monkeypatch, device, is_native, options, expected_note, fused
):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: is_native)
    settings = {"type": "AmpOptimWrapper", "optimizer": {"type": "SGD"}, **options}
    wrapper_cfg, note = precision.select_precision(settings, device)
    assert note.endswith(expected_note) and wrapper_cfg["optimizer"].get("fused") == fused
    assert (wrapper_cfg["type"] == "AmpOptimWrapper") == ("scaler" in expected_note)
    assert (wrapper_cfg["type"] is precision.BFloat16OptimWrapper) == expected_note.startswith(
        "bfloat16"
    )


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("is_requested", [True, False])
def test_cpu_bfloat16_applies_only_with_native_support(
    make_runner, monkeypatch, is_native, is_requested
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr("s2anet.engine.optimizers.wrappers.get_device", lambda: "cpu")
    runner = make_runner({"cpu_bfloat16": is_requested})
    wrapper = runner.build_optim_wrapper(runner.cfg.optim_wrapper)
    assert isinstance(wrapper, precision.BFloat16OptimWrapper) == (is_native and is_requested)
    assert wrapper.optimizer.defaults["bfloat16"] == (is_native and is_requested)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_sgd_after_skipped_step_and_resume_matches_unfused(device):
    def run_steps(fused, stored=None):
        weight = torch.ones(64, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, fused=fused)
        precision.prepare_fused_optimizer(optimizer)
        if stored:
            optimizer.load_state_dict(copy.deepcopy(stored))
        scaler = torch.amp.GradScaler(device)
        for factor in (torch.inf, 1, 2):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, optimizer.state_dict()

    expected, stored = run_steps(None)
    assert_close(run_steps(True)[0], expected)
    assert_close(run_steps(True, stored)[0], run_steps(None, stored)[0])


def test_runners_with_same_timestamp_have_separate_logs(make_runner, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *arguments: "20200101_000000")
    first, second = (make_runner({}, ("history", "val"), name) for name in ("first", "second"))
    second.logger.info("from the second run")
    logs = [Path(run.log_dir, "20200101_000000.log").read_text() for run in (first, second)]
    assert ["from the second run" in log for log in logs] == [False, True]
    assert first.message_hub is not second.message_hub
