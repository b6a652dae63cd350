"""Runs that are killed, fill the disk or diverge, and the files in the work directory."""

import csv
import errno
import io
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.optim import OptimWrapper
from rich.console import Console
from torch.testing import assert_close

from s2anet.datasets.images.io import read_image
from s2anet.engine import Runner, load_config
from s2anet.models import S2ANetHead
from s2anet.utils import console
from tests.support.engine_fixtures import fast_runs as fast_runs

pytestmark = pytest.mark.usefixtures("fast_runs")

# Kills itself halfway through writing the second checkpoint.
KILL_WHILE_SAVING_SCRIPT = """
import os, signal, sys
from mmengine.fileio import LocalBackend
from s2anet.cli import main
put = LocalBackend.put
def put_and_kill(self, data, path):
    put(self, data[: len(data) // 2] if "epoch_2" in path else data, path)
    if "epoch_2" in path:
        os.kill(os.getpid(), signal.SIGKILL)
LocalBackend.put = put_and_kill
main(sys.argv[1:])
"""


@pytest.fixture
def train(dota, config):
    def build_arguments(work_dir, *flags, epochs=2):
        arguments = (
            "train",
            config,
            "--data",
            dota,
            "--work-dir",
            work_dir,
            "--epochs",
            epochs,
            *flags,
        )
        return list(map(str, arguments))

    return build_arguments


def load_weights(path):
    return torch.load(path)["state_dict"]


def read_curves(work_dir):
    rows = csv.DictReader(Path(work_dir, "curves.csv").read_text().splitlines())
    return [{name: float(text) for name, text in row.items() if text} for row in rows]


@pytest.mark.parametrize("workers", [0, 1])
def test_run_killed_while_saving_resumes_to_same_weights(s2anet, train, workers, run_device):
    options = "--cfg-options", f"train_dataloader.num_workers={workers}"
    assert s2anet(*train("uninterrupted", *options))[0] == 0
    if workers:  # simulates the kill, which saves the start-up time of a new process
        assert (
            s2anet(*train("killed", *options, "default_hooks.checkpoint.max_keep_ckpts=2"))[0] == 0
        )
        Path("killed/last_checkpoint").write_text("killed/epoch_1.pth")
    else:
        command = [sys.executable, "-c", KILL_WHILE_SAVING_SCRIPT, *train("killed", *options)]
        assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
        assert not Path("killed/epoch_2.pth").exists() and Path("killed/epoch_1.pth").exists()
        Path("killed/last_checkpoint").write_text("")  # the state after a kill while it is written

    status, output = s2anet(*train("killed", "--resume", *options))
    assert status == 0 and "epoch 1/2  step" not in output and "epoch 2/2  step" in output
    tolerance = 0 if run_device == "cpu" else 2e-3  # GPU reductions are not deterministic
    assert_close(
        load_weights("killed/last.pth"),
        load_weights("uninterrupted/last.pth"),
        atol=tolerance,
        rtol=tolerance,
    )
    assert_close(read_curves("killed"), read_curves("uninterrupted"), atol=0, rtol=10 * tolerance)
    assert not list(Path("killed").glob(".partial*"))


def test_full_disk_preserves_last_checkpoint(s2anet, train, monkeypatch):
    def put_until_full(self, data, path, put=LocalBackend.put):
        put(self, data[:99] if "epoch_2" in path else data, path)
        if "epoch_2" in path:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "put", put_until_full)
        status, output = s2anet(*train("run"))
    assert status == 1 and "No space left" in output
    assert sorted(p.name for p in Path("run").glob("*.pth")) == [
        "best.pth",
        "epoch_1.pth",
        "last.pth",
    ]
    assert s2anet(*train("run", "--resume"))[0] == 0
    assert sorted(p.name for p in Path("run").glob("*.pth")) == [
        "best.pth",
        "epoch_2.pth",
        "last.pth",
    ]


@pytest.fixture
def modify_losses(monkeypatch):
    """A function that makes `modify(head, losses)` replace the losses from `step` on."""

    def patch_losses(step, modify):
        calls, loss = iter(range(1, 999)), S2ANetHead.loss

        def compute_modified_losses(head, *batch):
            losses = loss(head, *batch)
            return modify(head, losses) if next(calls) >= step else losses

        monkeypatch.setattr(S2ANetHead, "loss", compute_modified_losses)

    return patch_losses


def test_non_finite_loss_stops_run(s2anet, train, modify_losses, run_device):
    modify_losses(
        5, lambda head, losses: losses | {"loss_odm_bbox": losses["loss_odm_bbox"] * torch.nan}
    )
    status, output = s2anet(*train("run"))
    error = output.splitlines()[-1]
    assert status == 1 and "nan at step 5 (loss_odm_bbox)" in error and "learning rate" in error
    assert "train/images/" in error and "tiles-v" not in error
    assert all(value.isfinite().all() for value in load_weights("run/last.pth").values())


def test_non_finite_weights_are_not_saved(s2anet, train, modify_losses):
    def add_nan_gradient(head, losses):
        return losses | {"loss_zero": (head.or_conv.bias[0] * 0).sqrt()}

    modify_losses(3, add_nan_gradient)  # the first epoch's last step
    status, output = s2anet(*train("run"))
    assert status == 1 and "were not saved" in output and not list(Path("run").glob("*.pth"))


def test_step_skipped_by_loss_scaler_does_not_stop_run(
    dota, config, modify_losses, tmp_path, run_device
):
    class ScaledOptimWrapper(OptimWrapper):
        loss_scaler = torch.amp.GradScaler(run_device)

        def update_params(self, loss):
            self.loss_scaler.scale(loss).backward()
            self.loss_scaler.step(self.optimizer)
            self.loss_scaler.update()
            self.zero_grad()

    factors = iter([torch.inf, 1, 1])
    modify_losses(1, lambda head, losses: {"loss_all": sum(losses.values()) * next(factors)})
    runner = Runner.from_cfg(
        load_config(config, {"data_root": str(dota), "work_dir": str(tmp_path)})
    )
    runner.optim_wrapper = ScaledOptimWrapper(torch.optim.SGD(runner.model.parameters(), 1e-3))
    runner.train()
    assert (
        ScaledOptimWrapper.loss_scaler.get_scale() == 2**15 and (tmp_path / "epoch_1.pth").exists()
    )


@pytest.fixture
def send_sigint():
    """A shell starts its background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


def test_interrupt_prints_resume_hint(s2anet, train, modify_losses, send_sigint):
    modify_losses(2, send_sigint)
    status, output = s2anet(*train("run"))
    assert status == 130 and "Add --resume" in output


def test_work_dir_holds_checkpoints_curves_and_first_batch(checkpoint):
    work_dir = checkpoint.parent
    assert (work_dir / "last.pth").read_bytes() == checkpoint.read_bytes()
    (row,) = csv.DictReader((work_dir / "curves.csv").read_text().splitlines())
    terms = [float(value) for name, value in row.items() if name.startswith("loss_")]
    assert len(terms) == 4 and sum(terms) == pytest.approx(float(row["loss"]), rel=1e-4)
    best = torch.load(work_dir / "best.pth")
    assert best["meta"]["score"] == pytest.approx(float(row["mAP"])) and "optimizer" not in best
    assert read_image(work_dir / "curves.png").std() > 10
    assert read_image(work_dir / "first_batch.png").shape[1] > 2 * 96


def test_best_checkpoint_is_preserved_across_resume(s2anet, train, monkeypatch):
    scores = iter([0.2, 0.6, 0.4, 0.4, 0.5])  # the resumed run validates epoch 3 again
    monkeypatch.setattr(
        "s2anet.engine.DOTAMetric.compute_metrics", lambda *_: {"mAP": next(scores)}
    )
    s2anet(*train("run", epochs=3))
    s2anet(*train("run", "--resume", epochs=4))
    best, last = (torch.load(f"run/{name}.pth")["meta"] for name in ("best", "last"))
    assert (best["epoch"], best["score"], last["epoch"]) == (2, 0.6, 4)


def test_epoch_interrupted_in_validation_can_become_best(s2anet, train, monkeypatch, send_sigint):
    metrics = "s2anet.engine.DOTAMetric.compute_metrics"
    monkeypatch.setattr(metrics, send_sigint)
    assert s2anet(*train("run"))[0] == 130 and not Path("run/best.pth").exists()
    scores = iter([0.6, 0.2])
    monkeypatch.setattr(metrics, lambda *_: {"mAP": next(scores)})
    assert s2anet(*train("run", "--resume"))[0] == 0
    assert torch.load("run/best.pth")["meta"]["epoch"] == 1
    rows = csv.DictReader(Path("run/curves.csv").read_text().splitlines())
    assert [row["mAP"] for row in rows] == ["0.6", "0.2"]


def test_workers_draw_new_augmentations_per_epoch(dota, config, tmp_path):
    options = {"data_root": str(dota), "work_dir": str(tmp_path), "train_dataloader.num_workers": 1}
    runner = Runner.from_cfg(load_config(config, options))
    flips = {
        tuple(sample.flip for batch in runner.train_dataloader for sample in batch["data_samples"])
        for _ in range(3)
    }
    assert len(flips) > 1


def test_status_row_on_terminal_overwrites_one_line(monkeypatch):
    screen = io.StringIO()
    terminal = Console(
        file=screen, force_terminal=True, force_interactive=True, _environ={}, width=9
    )
    monkeypatch.setattr(console, "_create_console", lambda: terminal)
    row = console.StatusRow(seconds=20)
    row.show("a long row of text")
    row.show("next")
    console.print_message("done")
    rows = [
        re.sub(r"\x1b\[[\d?]*\w", "", segment).strip()
        for segment in screen.getvalue().split("\x1b[2K")
    ]
    assert [row for row in dict.fromkeys(rows) if row] == ["a long ro", "next", "done"]
    assert "\n" not in screen.getvalue().partition("next")[0] and console.StatusRow.live is None
