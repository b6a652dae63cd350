"""Distributed runs: launcher detection, learning rate scaling and synchronization."""

import os
import socket
import subprocess
import sys
from argparse import ArgumentParser

import pytest
import torch

from s2anet.cli.arguments import add_run_arguments, get_run_kwargs
from s2anet.engine import Runner
from s2anet.engine.config.flags import build_config_options
from s2anet.errors import UserError
from s2anet.utils.distributed import select_gpu

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
SBATCH = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "2"}

# Runs as a task of srun. Scoring takes longer than the default group's timeout.
SLOW_METRIC_SCRIPT = """
import time
from datetime import timedelta
from torch import distributed
from s2anet.engine import DOTAMetric, Runner
from s2anet.utils.distributed import leave_group, synchronize_ranks
runner = Runner.__new__(Runner)
runner._launcher, runner._distributed = "slurm", True
runner.setup_env({"dist_cfg": {"backend": "nccl"}})
synchronize_ranks()
distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
metric = DOTAMetric()
metric.results = [["a", "c"], ["b", "padding"]][runner.rank]
metric.compute_metrics = lambda results: time.sleep(1) or {"results": results}
print(metric.evaluate(3))
leave_group()
"""
# Saves each run's weight change on this rank. The timed run's fake clock advances 1 s per step.
TRAINING_SCRIPT = """
import gc, sys, torch
from s2anet.engine import Runner, load_config, timed_loop
from s2anet.utils.distributed import leave_group
from tests.engine.settings import MOSAIC, SGD
from tests.engine.recording import Recorder, get_weights
from tests.support.engine_fixtures import skip_config_formatting
gc.freeze()  # mmengine calls gc.collect for each dataset
results, readings, broadcast = {}, [], timed_loop.broadcast_from_rank_zero
timed_loop.broadcast_from_rank_zero = lambda value: readings.append(value) or broadcast(value)
timed_loop.TimedTrainLoop.get_elapsed_seconds = lambda loop: loop.iter + 0.3 * loop.runner.rank
timed_loop.get_setup_seconds = lambda runner: 0
for name, options in {
    "ddp": {"static_step": False, "train_cfg.max_epochs": 5},
    "static": {"static_step": True, "train_cfg.max_epochs": 5},
    "timed": {"static_step": True, "train_cfg.max_epochs": 1, "train_cfg.max_minutes": 1} | MOSAIC,
}.items():
    options |= SGD | {"data_root": sys.argv[1], "work_dir": f"{sys.argv[2]}/{name}"}
    cfg = load_config("s2anet_r18_fpn_demo", options | {"launcher": "slurm"})
    cfg.env_cfg.dist_cfg.backend = "gloo"
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    del cfg.default_hooks["history"]
    runner, recorder = Runner.from_cfg(skip_config_formatting(cfg)), Recorder()
    runner.register_hook(recorder)
    runner.train()
    assert recorder.is_replayed == (name != "ddp" and torch.cuda.is_available())
    results[name] = get_weights(runner) - recorder.initial_weights
results |= {"steps": runner.iter, "clock_readings": len(readings)}
torch.save(results, f"{sys.argv[2]}/{runner.rank}.pt")
leave_group()
"""


@pytest.mark.parametrize(
    ("variables", "flags", "launcher"),
    [
        ({}, [], "none"),
        (TORCHRUN, [], "pytorch"),
        (TORCHRUN, ["--launcher", "none"], "none"),
        (SBATCH, [], "none"),
        (SRUN, [], "slurm"),
        (SRUN | TORCHRUN, [], "pytorch"),
        ({}, ["--launcher", "pytorch"], None),
    ],
)
def test_launcher_is_detected_from_environment(monkeypatch, variables, flags, launcher):
    monkeypatch.setattr(os, "environ", dict(variables))
    add_run_arguments(parser := ArgumentParser())
    arguments = get_run_kwargs(parser.parse_args(flags))
    if launcher:
        assert build_config_options(**arguments)["launcher"] == launcher
    else:
        with pytest.raises(UserError, match="--launcher pytorch needs RANK"):
            build_config_options(**arguments)


@pytest.mark.parametrize(
    ("optimizer", "enable", "factor", "expected_note"),
    [
        ("SGD", True, 4, "0.008, scaled from 0.002 for a batch of 2."),
        ("AdamW", True, 2, "0.004, scaled from 0.002 for a batch of 2."),
        ("s2anet.Muon", True, 2, "0.004, scaled from 0.002 for a batch of 2."),
        (
            "SGD",
            False,
            1,
            "0.002, which is set for a batch of 2; --auto-scale-lr makes it 0.008.",
        ),
    ],
)
def test_scale_lr_uses_total_batch_size(
    make_runner, monkeypatch, capsys, optimizer, enable, factor, expected_note
):
    paramwise_cfg = {"custom_keys": {"backbone": {"lr_mult": 0.1}}}
    settings = {"paramwise_cfg": paramwise_cfg}
    settings["optimizer"] = {"_delete_": True, "type": optimizer, "lr": 2e-3}
    runner = make_runner({"optim_wrapper": settings, "auto_scale_lr.enable": enable})
    monkeypatch.setattr(Runner, "world_size", 4)
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    rates = sorted({group["lr"] for group in wrapper.optimizer.param_groups})
    assert rates == pytest.approx([2e-4 * factor, 2e-3 * factor])
    line = f"Total batch 8 (2 in each of 4 processes); learning rate {expected_note}"
    assert line in capsys.readouterr().out


def run_slurm_tasks(script, *arguments, **variables):
    """Run `script` as two tasks on one node, and return their outputs."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = SRUN | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    job |= {"SLURM_NODELIST": "localhost", **variables}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            env=os.environ | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        return [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_slurm_ranks_do_not_time_out_during_slow_metric():
    for output in run_slurm_tasks(SLOW_METRIC_SCRIPT, CUDA_VISIBLE_DEVICES=""):
        assert output.endswith("{'dota/results': ['a', 'b', 'c']}\n")


def test_static_step_on_two_ranks_matches_ddp(ships, tmp_path, run_device):
    """On a GPU both tasks see only device 0, as under --gpus-per-task=1, so gloo is used."""
    variables = {"CUDA_VISIBLE_DEVICES": "0"} if run_device == "cuda" else {}
    run_slurm_tasks(TRAINING_SCRIPT, ships, tmp_path, OMP_NUM_THREADS="1", **variables)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name in ("static", "timed"):
        assert torch.equal(*(result[name] for result in results))
    actual, expected = results[0]["static"], results[0]["ddp"]
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert results[0]["steps"] == results[1]["steps"] > 2 * results[0]["clock_readings"]


@pytest.mark.parametrize(
    ("gpu_count", "task_index", "expected"), [(1, 0, 0), (1, 3, 0), (4, 3, 3), (2, 2, None)]
)
def test_select_gpu_maps_task_to_visible_device(monkeypatch, gpu_count, task_index, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    if expected is None:
        with pytest.raises(UserError, match="task 2 of this node needs a GPU"):
            select_gpu(task_index)
    else:
        assert select_gpu(task_index) == expected
