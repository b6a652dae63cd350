"""Tests of `s2anet train` and `s2anet test`."""

import json
import os
import pickle
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from s2anet.ops import reference
from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenes import write_scenes

pytestmark = pytest.mark.usefixtures("no_curve_plots")

TOOLS = REPOSITORY_ROOT / "tools"


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def test_help_does_not_import_torch():
    code = (
        "import sys, s2anet.cli\n"
        "try: s2anet.cli.main(['train', '--help'])\n"
        "finally: print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_train_console_is_brief_and_log_is_complete(dota, config, tmp_path):
    command = [sys.executable, TOOLS / "train.py", config, "--data", dota]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    lines = result.stdout.splitlines()
    assert next(k for k, line in enumerate(lines) if " loss " in line) < 12 and len(lines) < 20
    assert "validation mAP" in result.stdout and "WARNING" not in result.stdout
    assert not result.stderr
    (log,) = tmp_path.glob("work_dirs/quick/*/*.log")
    assert "System environment" in log.read_text() and "train: 5 scenes" in log.read_text()


def test_checkpoint_is_plain_data_with_config_classes_and_format(checkpoint):
    meta = load_checkpoint(checkpoint)["meta"]
    assert meta["dataset_meta"]["classes"] == ("plane", "ship")
    assert "num_classes=2" in meta["cfg"] and meta["s2anet"]["format"] == 2


def test_train_uses_compiled_kernels(s2anet, dota, config, monkeypatch, run_device):
    for name in set(reference.__all__) - {"tap_points"}:  # it has no CPU kernel
        monkeypatch.delattr(reference, name)
    assert s2anet("train", config, "--data", dota)[0] == 0


def test_train_reference_ops_match_compiled_kernels(s2anet, dota, config, checkpoint, monkeypatch):
    monkeypatch.setenv("S2ANET_KERNELS", "reference")
    assert s2anet("train", config, "--data", dota, "--work-dir", "run")[0] == 0
    assert_close(
        load_checkpoint("run/epoch_1.pth")["state_dict"],
        load_checkpoint(checkpoint)["state_dict"],
        atol=2e-3,
        rtol=0,
    )


def test_train_paper_config_writes_loadable_checkpoint(s2anet, dota):
    options = "model.backbone.init_cfg=None", "train_cfg.max_epochs=1", "tiling.size=208"
    status, _ = s2anet(
        *(
            "train",
            "s2anet_r50_fpn_1x_dota",
            "--data",
            dota,
            "--work-dir",
            "run",
            "--auto-scale-lr",
        ),
        *("--cfg-options", *options, "tiling.overlap=8", "train_dataloader.batch_size=4"),
    )
    assert status == 0
    assert load_checkpoint("run/epoch_1.pth")["optimizer"]["param_groups"][0]["initial_lr"] == 0.005


def test_train_amp_gives_finite_weights(s2anet, dota, config, checkpoint, monkeypatch, run_device):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    status, output = s2anet("train", config, "--data", dota, "--work-dir", "run", "--amp")
    assert status == 0 and "Mixed precision: " in output
    mixed, full = (load_checkpoint(path)["state_dict"] for path in ("run/epoch_1.pth", checkpoint))
    assert all(value.isfinite().all() for value in mixed.values())
    assert not torch.equal(mixed["backbone.conv1.weight"], full["backbone.conv1.weight"])


def test_resume_with_more_epochs_follows_extended_schedule(s2anet, dota, config):
    def train(directory, epochs, *flags):
        options = f"train_cfg.max_epochs={epochs}", "default_hooks.checkpoint.max_keep_ckpts=9"
        arguments = "--data", dota, "--work-dir", directory, *flags, "--cfg-options", *options
        status, output = s2anet("train", config, *arguments)
        assert status == 0
        return output

    def load_learning_rate(directory):
        return load_checkpoint(f"{directory}/epoch_2.pth")["optimizer"]["param_groups"][0]["lr"]

    assert "Nothing to resume" in train("reference", 3, "--resume")
    train("extended", 1)
    assert "epoch 1/3  step" not in train("extended", 3, "--resume")
    train("same", 3, "--resume", "reference/epoch_1.pth")
    assert load_learning_rate("reference") > 1e-5
    expected = pytest.approx(load_learning_rate("reference"))
    assert load_learning_rate("extended") == expected == load_learning_rate("same")


def test_resume_moved_run_accepts_new_batch_size(s2anet, dota, config):
    s2anet("train", config, "--data", dota, "--work-dir", "old")
    Path("old").rename("new")
    options = "--cfg-options", "train_cfg.max_epochs=2", "train_dataloader.batch_size=9"
    status, output = s2anet(
        "train", config, "--data", dota, "--work-dir", "new", "--resume", *options
    )
    assert status == 0 and "epoch 2/2  step 2/2" in output

    saved_config = Path("new/quick.py").read_text()
    assert "resume = False" in saved_config and "load_from = None" in saved_config
    assert s2anet("test", "new/quick.py", "new/epoch_2.pth", "--tta")[0] == 0
    assert Path("new/quick.py").read_text() == saved_config


def test_evaluation_writes_metrics_detections_and_images(s2anet, dota, config, checkpoint):
    status, output = s2anet(
        *("test", config, checkpoint, "--data", dota / "val", "--work-dir", "run"),
        *("--show-dir", "previews", "--out", "raw.pkl", "--tta"),
    )
    assert status == 0 and "no objects to score: plane" in output
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["mAP"] == metrics["classes"]["ship"]["AP50_voc07"]
    lines = Path("run/detections/Task1_ship.txt").read_text().splitlines()
    assert len(lines) == metrics["classes"]["ship"]["detections"] > 0
    assert len(list(Path("previews").iterdir())) == 3
    assert len(pickle.loads(Path("raw.pkl").read_bytes())) == 3


def test_evaluation_unlabeled_split_writes_submission_zip(s2anet, dota, config, checkpoint):
    status, output = s2anet("test", config, checkpoint, "--data", dota, "--work-dir", "run")
    assert status == 0 and "Task1.zip" in output
    with zipfile.ZipFile("run/Task1.zip") as archive:
        assert archive.read("Task1_ship.txt").startswith(b"test0 ")


def test_two_ranks_train_and_match_single_process_evaluation(s2anet, dota, config, run_device):
    """NCCL needs a GPU for each rank, so a single GPU is a group of one."""
    world_size = "1" if run_device == "cuda" and torch.cuda.device_count() == 1 else "2"

    def launch(script, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            settings = {"PYTHON": sys.executable, "PORT": str(server.getsockname()[1])}
        command = [TOOLS / script, config, *arguments]
        return subprocess.check_output(
            command, env=os.environ | settings, stderr=subprocess.STDOUT, text=True, timeout=300
        )

    # With batch size 1, one rank's batch has no objects. The 3 test scenes divide unevenly.
    # The ranks must agree on the time limit, or one would block on the other.
    flags = "--batch-size", "1", "--minutes", "0.2"
    output = launch("dist_train.sh", world_size, "--data", dota, "--work-dir", "two", *flags)
    assert output.count(f"Total batch {world_size}") == output.count("validation mAP") == 1
    assert "Grad strides" not in output
    launch("dist_test.sh", "two/last.pth", world_size, "--data", dota / "val", "--work-dir", "two")
    s2anet("test", config, "two/last.pth", "--data", dota / "val", "--work-dir", "one")
    one, two = (json.loads(Path(run, "metrics.json").read_text()) for run in ("one", "two"))
    assert one["scenes"] == two["scenes"] == 3 and one["classes"] == two["classes"]


def test_class_name_with_joiner_trains_and_is_scored(s2anet, config):
    name = "ship\u200cs"
    write_scenes(Path("data"), 3, name)
    assert s2anet("train", config, "--data", "data", "--work-dir", "run")[0] == 0
    assert s2anet("test", "run/last.pth", "--data", "data", "--work-dir", "run")[0] == 0
    results = "--detections", "run/detections", "--json", "scores.json"
    assert s2anet("eval", "--labels", "data/labelTxt", *results)[0] == 0
    assert list(json.loads(Path("scores.json").read_text())["classes"]) == [name]
