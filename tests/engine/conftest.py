"""Data, a teacher checkpoint and a runner factory for the engine's tests."""

import pytest

from s2anet import train
from s2anet.engine import Runner, load_config
from tests.emulation.graphs import emulate_graphs
from tests.support.engine_fixtures import fast_runs as fast_runs
from tests.support.engine_fixtures import skip_config_formatting
from tests.support.scenes import write_scene, write_scenes


@pytest.fixture(scope="session")
def ships(tmp_path_factory):
    root = tmp_path_factory.mktemp("ships")
    write_scenes(root / "train", 7)
    write_scene(root / "train", "nothing", (64, 64))
    write_scenes(root / "val", 2)
    return root


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """A checkpoint whose classes, widths, strides and preprocessing differ from the demo's."""
    root = tmp_path_factory.mktemp("teacher")
    write_scenes(root / "train", 2, "plane")
    options = {
        "splits.holdout": 0,
        "model.neck.out_channels": 48,
        "model.neck.start_level": 0,
        "model.neck.num_outs": 3,
        "model.bbox_head.in_channels": 48,
        "model.bbox_head.anchors.strides": [4, 8, 16],
        "model.data_preprocessor.mean": [90, 100, 110],
        "model.data_preprocessor.std": [40, 50, 60],
        "model.data_preprocessor.bgr_to_rgb": False,
        "model.data_preprocessor.pad_size_divisor": 48,
    }
    return train(
        "s2anet_r18_fpn_demo", data=root, work_dir=root / "run", epochs=1, options=options
    ).checkpoint


@pytest.fixture
def make_runner(ships, tmp_path, fast_runs):
    """A factory of runners for one epoch of four steps. `without` lists the disabled outputs."""

    def build_runner(options=(), without=("history", "checkpoint", "val"), run_name="run"):
        settings = {"data_root": str(ships), "work_dir": str(tmp_path / run_name)}
        cfg = load_config("s2anet_r18_fpn_demo", settings | {"train_cfg.max_epochs": 1})
        if "history" in without:
            del cfg.default_hooks["history"]
        if "checkpoint" in without:
            cfg.default_hooks.checkpoint = None
        if "val" in without:
            cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        cfg.merge_from_dict(dict(options))
        return Runner.from_cfg(skip_config_formatting(cfg))

    return build_runner


@pytest.fixture
def graph_device(run_device, monkeypatch):
    """`run_device`, with emulated CUDA graphs on the CPU."""
    if run_device == "cpu":
        emulate_graphs(monkeypatch)
    return run_device
