"""Fixtures that several test directories share."""

import gc
import os
from pathlib import Path

import pytest
import torch

from s2anet.cli import main
from s2anet.ops import reference
from s2anet.ops.backend import get_backend
from tests.support.devices import run_device as run_device
from tests.support.scenes import write_scene, write_scenes


def pytest_collection_finish():
    """Exclude the imported modules from the `gc.collect()` that mmengine runs for each dataset."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    if "S2ANET_SHARED" not in os.environ:
        pytest.skip("S2ANET_SHARED does not name the directory of real data and reference outputs")
    return Path(os.environ["S2ANET_SHARED"])


@pytest.fixture(params=["compiled", "reference"])
def backend(request, monkeypatch):
    monkeypatch.delenv("S2ANET_KERNELS", raising=False)
    if request.param == "reference":
        monkeypatch.setenv("S2ANET_KERNELS", "reference")
    assert (get_backend(torch.device("cpu")) is reference) == (request.param == "reference")


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def full_float32():
    """TF32 rounds to three digits, which is too coarse for the comparisons with exact values."""
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def tile_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("S2ANET_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def dota(tmp_path_factory):
    root = tmp_path_factory.mktemp("DOTA")
    write_scenes(root / "train", 3)
    write_scene(root / "train", "large", (400, 200), [((300, 90, 50, 20, 1), "plane")])
    write_scene(root / "train", "nothing")
    write_scenes(root / "val", 3)
    write_scenes(root / "test", 1, labels=None)
    return root


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "quick.py"
    path.write_text(
        "_base_ = 's2anet::s2anet_r18_fpn_demo'\n"
        "model = dict(test_cfg=dict(score_thr=0.005, max_per_img=20))\n"
        "train_cfg = dict(max_epochs=1)\n"
    )
    return path


@pytest.fixture
def s2anet(capsys, monkeypatch, tmp_path):
    """Run a command in this process, and return its exit status and its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def checkpoint(dota, config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S2ANET_CACHE", str(directory / "cache"))
        assert main(["train", str(config), "--data", str(dota), "--work-dir", str(directory)]) == 0
    return directory / "epoch_1.pth"
