"""Tests of the loaders that s2anet registers with mmengine's `CheckpointLoader`."""

import pytest
import torch
from mmengine.runner import CheckpointLoader
from mmengine.runner.checkpoint import load_from_http, load_from_local
from safetensors.torch import save_file
from torch.testing import assert_close

from s2anet.compat import checkpoint_loaders
from s2anet.compat.legacy_format import repack_as_zip
from s2anet.errors import UserError


def test_load_from_hub_excludes_classifier(tmp_path, monkeypatch):
    keys = "conv1.weight", "fc.weight", "layer1.weight", "layer10.weight"
    save_file({key: torch.ones(2) for key in keys}, tmp_path / "weights")

    def download_file(repository, filename):
        if (repository, filename) != ("timm/known", "model.safetensors"):
            raise OSError("404 Not Found\nwith a long explanation")
        return tmp_path / "weights"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    assert set(checkpoint_loaders.load_from_hub("hf://timm/known")) == set(keys) - {"fc.weight"}
    truncated = checkpoint_loaders.load_from_hub("hf://timm/known?without=conv1,layer1")
    assert list(truncated) == ["layer10.weight"]
    with pytest.raises(UserError, match=r"hf://timm/other \(404 Not Found\)\. Set model\.backbone"):
        checkpoint_loaders.load_from_hub("hf://timm/other")


def test_torchvision_scheme_without_torchvision_uses_hub(monkeypatch):
    def download_file(repository, filename):
        raise OSError(f"requested {repository}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.setattr(CheckpointLoader, "_schemes", {"hf://": checkpoint_loaders.load_from_hub})
    monkeypatch.setattr(checkpoint_loaders, "find_spec", lambda name: None)
    checkpoint_loaders.register_torchvision_fallback()
    with pytest.raises(ValueError, match=r"requested timm/resnet50\.tv_in1k"):
        CheckpointLoader.load_checkpoint("torchvision://resnet50")


@pytest.mark.parametrize(
    ("version", "file_loader"),
    [("0.10.7", checkpoint_loaders.load_checkpoint_file), ("0.11.0rc0", load_from_local)],
)
def test_patch_loaders_keeps_fixed_and_user_loaders(monkeypatch, version, file_loader):
    def load_custom(filename, map_location):
        return {}

    schemes = {"": load_from_local, "http://": load_custom, "https://": load_from_http}
    expected = {
        "": file_loader,
        "http://": load_custom,
        "https://": checkpoint_loaders.load_checkpoint_url,
    }
    monkeypatch.setattr("mmengine.__version__", version)
    monkeypatch.setattr(CheckpointLoader, "_schemes", schemes)
    checkpoint_loaders.patch_checkpoint_loaders()
    assert CheckpointLoader._schemes == expected
    monkeypatch.delattr(CheckpointLoader, "_schemes")
    checkpoint_loaders.patch_checkpoint_loaders()


def test_legacy_checkpoint_repacked_or_downloaded_keeps_tensors(tmp_path, monkeypatch):
    weight = torch.randn(300, 3)
    dtypes = torch.bool, torch.uint8, torch.half, torch.int32, torch.int64, torch.float64
    expected = {str(dtype): weight.abs().to(dtype) for dtype in dtypes}
    expected |= {f"view{i}": weight[i] for i in range(300)} | {"empty": torch.ones(0), "n": None}
    torch.save(expected, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert_close(torch.load(repack_as_zip(path.read_bytes())), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="truncated"):
        repack_as_zip(path.read_bytes()[:-20])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    assert_close(checkpoint_loaders.load_checkpoint_url(path.as_uri()), expected, rtol=0, atol=0)
