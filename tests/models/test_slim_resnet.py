"""Tests of SlimResNet and its pruning."""

import pytest
import torch
from mmdet.models import ResNet

from s2anet.errors import UserError
from s2anet.models import SlimResNet
from s2anet.models.backbones import pruning


@pytest.fixture(autouse=True)
def small_calibration_set(monkeypatch):
    monkeypatch.setattr(pruning, "IMAGE_COUNT", 4)
    monkeypatch.setattr(pruning, "IMAGE_SIZE", 64)


def prune_resnet(full, path, **sizes):
    torch.save(full.state_dict(), path / "full.pth")
    slim = SlimResNet(**sizes, init_cfg=dict(type="Pretrained", checkpoint=str(path / "full.pth")))
    slim.init_weights()
    slim.eval()
    full.eval()
    return slim


def test_slim_resnet_unpruned_equals_full_network(tmp_path):
    full, x = ResNet(18), torch.randn(1, 3, 64, 64)
    slim = prune_resnet(full, tmp_path, widths=(64, 128), blocks=(2, 2))
    for actual, expected in zip(slim(x), full(x)[:2], strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_slim_resnet_pruning_duplicate_channels_preserves_output(tmp_path):
    """Duplicates are adjacent, so keeping the first half of the channels would fail."""
    full, x = ResNet(18), torch.randn(1, 3, 64, 64)
    for conv in full.modules():
        if isinstance(conv, torch.nn.Conv2d):
            conv.weight.data[1::2] = conv.weight.data[::2]
    slim = prune_resnet(full, tmp_path, widths=(32, 64), blocks=(2, 2))
    actual, expected = slim(x)[1], full(x)[1][:, ::2]
    assert (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("widths", "blocks"), [((32, 64), (1,)), ((96,), (1,)), ((32,), (3,))])
def test_slim_resnet_invalid_sizes_raise(widths, blocks):
    with pytest.raises(UserError, match="as many widths as blocks"):
        SlimResNet(widths, blocks)
