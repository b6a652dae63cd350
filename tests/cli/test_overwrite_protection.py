"""Tests that no command overwrites an input or another run, and that resuming is consistent."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from s2anet.engine import Runner, load_config, work_dir
from s2anet.errors import UserError
from s2anet.utils.filesystem import stage_directory
from tests.support.scenes import write_scenes

pytestmark = pytest.mark.usefixtures("no_curve_plots")

LOCK_HOLDER_SCRIPT = """
import filelock, sys
with filelock.FileLock(sys.argv[1]):
    print("held", flush=True)
    sys.stdin.read()
"""


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def read_checkpoints(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("*.pth")}


def make_failing_function(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.fixture
def train(s2anet, dota, config, checkpoint):
    """A function that trains in the directory `run`, which has a finished run of one epoch."""
    shutil.copytree(checkpoint.parent, "run", ignore=shutil.ignore_patterns("cache"))

    def run(*flags, config=config):
        return s2anet("train", config, "--data", dota, "--work-dir", "run", *flags)

    return run


def test_train_finetuning_in_same_work_dir_archives_previous_run(train):
    for log in Path("run").glob("2*"):  # backdate the log, so that its timestamp differs
        (log / f"{log.name}.log").rename(log / "20200101_000000.log")
        log.rename("run/20200101_000000")
    before = read_files("run")
    Path("run/notes.txt").write_text("user data")
    status, output = train("--finetune", "run/best.pth")
    assert status == 0 and f"now in {Path('run/earlier/1').resolve()}" in output
    archived = read_files("run/earlier/1")
    assert archived["last_checkpoint"] == b"epoch_1.pth"
    assert {name for name in before if before[name] != archived.get(name)} <= {
        "last_checkpoint",
        work_dir.LOCK_FILE_NAME,
    }
    assert Path("run/best.pth").read_bytes() != before["best.pth"]
    assert Path("run/notes.txt").exists()
    assert Path(load_config("run/quick.py").load_from).samefile("run/earlier/1/best.pth")


def test_train_saved_config_in_its_work_dir_is_preserved(train):
    saved = Path("run/quick.py").read_text()
    assert train("--batch-size", 4, config="run/quick.py")[0] == 0
    assert Path("run/quick.py").read_text() == Path("run/earlier/1/quick.py").read_text() == saved
    assert load_config("run/quick_as_run.py").train_dataloader.batch_size == 4


def test_train_rejected_run_archives_nothing_and_interrupted_run_restarts(train, monkeypatch):
    before = read_checkpoints("run")
    incompatible_options = "load_from=run/best.pth", "model.bbox_head.feat_channels=8"
    assert "does not match" in train("--cfg-options", *incompatible_options)[1]
    assert "Loaded run/epoch_1.pth" in train("--resume")[1] and not Path("run/earlier").exists()

    with monkeypatch.context() as patch:
        patch.setattr(
            "s2anet.datasets.SceneDataset.load_data_list", make_failing_function(KeyboardInterrupt)
        )
        status, output = train()
        assert status == 130 and "--resume" not in output and read_checkpoints("run") == before
    status, output = train("--resume")
    assert status == 0 and "Nothing to resume" in output and "epoch 1/1  step" in output
    assert read_checkpoints("run/earlier/1") == before and "pass --resume run/last.pth" in output


def test_train_archived_checkpoint_error_names_new_path(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("s2anet.models.S2ANetHead.loss", make_failing_function(KeyboardInterrupt))
        assert train("--finetune", "run/best.pth")[0] == 130
    status, output = train("--finetune", "run/best.pth", "--resume")
    assert status == 1 and "it is now run/earlier/1/best.pth" in output


def test_runner_resume_does_not_archive_run(train, dota, config):
    cfg = load_config(config, {"data_root": str(dota), "work_dir": "run"})
    runner, before = Runner.from_cfg(cfg), read_checkpoints("run")
    runner.resume("run/last.pth")
    for _ in range(2):
        runner.train()
    assert read_checkpoints("run") == before and not Path("run/earlier").exists()


def test_settings_for_other_prefixes_flags_and_backbones_are_accepted(train, s2anet, dota, config):
    swin_option = "optim_wrapper.paramwise_cfg.custom_keys.absolute_pos_embed.decay_mult=0"
    assert train("--cfg-options", "val_evaluator.prefix=val", swin_option)[0] == 0
    amp_options = "--cfg-options", "optim_wrapper.loss_scale=dynamic"
    assert s2anet("test", config, "run/best.pth", "--data", dota, *amp_options)[0] == 0
    assert "loss_scale" in train(*amp_options)[1]


def test_predict_preview_on_sibling_image_is_rejected(s2anet):
    Path("photos").mkdir()
    for name in ("a.jpg", "a.png"):
        Path("photos", name).write_text("user data")
    arguments = "model.pth", "photos/a.jpg", "--out", "a.json", "--show-dir", "photos"
    status, output = s2anet("predict", *arguments)
    assert status == 1 and "photos/a.png would be overwritten" in output


def test_resume_from_other_work_dir_preserves_both_runs(train, dota, config, s2anet):
    best_options = "--cfg-options", "default_hooks.checkpoint.save_best=dota/mAP_area"
    assert s2anet("train", config, "--data", dota, "--work-dir", "other", *best_options)[0] == 0
    run_files, other_files = read_checkpoints("run"), read_checkpoints("other")
    assert train("--resume", "other/last.pth", "--epochs", 2, *best_options)[0] == 0
    assert read_checkpoints("run/earlier/1") == run_files
    assert read_checkpoints("other") == other_files
    assert list(Path("run").glob("best_dota*"))


def test_work_dir_lock_blocks_commands_until_holder_exits(train, s2anet, dota, monkeypatch):
    monkeypatch.setattr(work_dir, "LOCK_SECONDS", 0)
    test = "test", "run/best.pth", "--data", dota, "--work-dir", "link"
    Path("link").symlink_to("run")
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, Path("run", work_dir.LOCK_FILE_NAME)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for status, output in (train(), s2anet(*test)):
            assert status == 1 and "another command is writing" in output
        holder.kill()
    assert s2anet(*test)[0] == 0 and not Path("run/earlier").exists()


def test_resume_changed_settings_are_applied_or_rejected(train):
    def train_param_group(*flags):
        status, output = train(*flags, "--epochs", 2, "--cfg-options", *options)
        assert status == 0
        return torch.load("run/last.pth")["optimizer"]["param_groups"][0], output

    options = ["optim_wrapper.optimizer.lr=1e-6"]
    status, output = train("--resume", "--cfg-options", *options)
    assert status == 1 and "no steps left in which to change optim_wrapper.optimizer.lr" in output
    assert load_config("run/quick.py").optim_wrapper.optimizer.lr == 2e-3
    paramwise_options = "--cfg-options", "optim_wrapper.paramwise_cfg.norm_decay_mult=0"
    assert "paramwise_cfg have changed" in train("--resume", "--epochs", 2, *paramwise_options)[1]

    options = ["default_hooks.checkpoint.max_keep_ckpts=2", "param_scheduler.0.end=4"]
    old_group, _ = train_param_group()
    options += ["optim_wrapper.optimizer.lr=1e-6", "optim_wrapper.optimizer.weight_decay=0.5"]
    options += ["randomness.seed=7"]
    new_group, output = train_param_group("--resume", "run/epoch_1.pth")
    assert "optimizer.lr from 0.002 to 1e-06" in output
    assert new_group["lr"] == pytest.approx(old_group["lr"] * 1e-6 / 2e-3) and old_group["lr"] > 0
    assert new_group["weight_decay"] == 0.5 and torch.load("run/last.pth")["meta"]["seed"] == 7
    assert Path("run/earlier/2/epoch_2.pth").exists()  # which the resumed run would have replaced


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_output_linked_to_input_is_rejected(s2anet, checkpoint, link):
    write_scenes(Path("data/val"), 2)
    shutil.copy(checkpoint, "data/model.pth")
    Path("data/Task1_ship.txt").write_text("val0 0.9 1 1 9 1 9 9 1 9\n")
    Path("out").mkdir()
    image, label = "val/images/val0.png", "val/labelTxt/val0.txt"
    links = {"val0.png": image, "a.json": label, "a.html": "Task1_ship.txt"}
    for name, target in (links | dict.fromkeys(["a.pkl", "a.onnx", "a.csv"], "model.pth")).items():
        link(Path("data", target).absolute(), f"out/{name}")
    before = read_files("data")
    test, predict = "test data/model.pth --data data/val", "predict data/model.pth data/val/images"
    evaluate = "eval --labels data/val/labelTxt --detections data"
    for command in (
        f"{test} --show-dir out/../data/val/images",
        f"{test} --show-dir out",
        f"{test} --out out/a.pkl",
        f"{predict} --out predicted.csv --show-dir out",
        f"{predict} --out out/a.csv",
        f"{evaluate} --json out/a.json",
        f"{evaluate} --report out/a.html",
        "export data/model.pth out/a.onnx",
    ):
        status, output = s2anet(*command.split())
        assert status == 1 and "; choose another" in output, command
    assert read_files("data") == before


def test_show_dir_inside_dataset_is_not_read_as_data(s2anet, checkpoint):
    write_scenes(Path("data"), 2)
    for _ in range(2):
        status, output = s2anet("test", checkpoint, "--data", "data", "--show-dir", "data/images/x")
        assert status == 0 and "2 scenes" in output
    status, output = s2anet(
        "predict", checkpoint, "data", "--out", "a", "--show-dir", "data/images"
    )
    assert status == 1 and "data/images contains input data" in output


def test_demo_existing_user_data_is_not_overwritten(s2anet, monkeypatch):
    monkeypatch.setattr("s2anet.cli.demo.SCENE_COUNTS", {"train": 1})
    write_scenes(Path("data/train"), 1)
    before = read_files("data")
    assert "not generated by the demo" in s2anet("demo", "--out", ".")[1]
    assert read_files("data") == before


def test_evaluation_write_failure_keeps_previous_results(s2anet, dota, checkpoint, monkeypatch):
    def read_results():
        return {name: data for name, data in read_files("run").items() if not name.startswith("2")}

    assert s2anet("test", checkpoint, "--data", dota, "--work-dir", "run")[0] == 0
    before = read_results()
    labeled_command = "test", checkpoint, "--data", dota / "val", "--work-dir", "run"
    with monkeypatch.context() as patch:
        disk_full = OSError(errno.ENOSPC, "No space left on device")
        patch.setattr("s2anet.engine.metrics.write_report", make_failing_function(disk_full))
        assert "No space left" in s2anet(*labeled_command)[1] and read_results() == before
    assert s2anet(*labeled_command)[0] == 0
    assert read_results().keys() ^ before == {"Task1.zip", "report.html", "earlier/Task1-1.zip"}
    assert read_results()["earlier/Task1-1.zip"] == before["Task1.zip"]


def test_stage_directory_commits_on_success_and_removes_only_stale_files(tmp_path):
    def write(text, error=None):
        with stage_directory(tmp_path, stale_patterns=["a/*.txt"]) as staging_directory:
            (staging_directory / "a").mkdir()
            (staging_directory / "a" / f"{text}.txt").write_text(text)
            assert not (tmp_path / "a" / f"{text}.txt").exists()
            if error:
                raise error

    write("first")
    (tmp_path / "a/notes.md").write_text("user data")
    with pytest.raises(UserError, match="cannot write in"):
        write("lost", OSError(errno.ENOSPC, "full"))
    assert read_files(tmp_path) == {"a/first.txt": b"first", "a/notes.md": b"user data"}
    write("second")
    assert read_files(tmp_path) == {"a/second.txt": b"second", "a/notes.md": b"user data"}
