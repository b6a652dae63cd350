"""`optimize_for_cpu` and the modules that it installs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch import fx, nn
from torch.testing import assert_close

from s2anet.layers import ORConv2d
from s2anet.layers.cpu import banded_stem
from s2anet.layers.cpu.winograd_conv import WinogradConv2d
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.models.detectors.rotated_detector import adapt_model_config
from tests.support.models import PAPER_CONFIG, load_shallow_config


def build_optimized_copy(mode, *layers):
    model = nn.Sequential(*copy.deepcopy(layers))
    optimize_for_cpu(model, mode)
    return model


@pytest.mark.parametrize("mode", ["channels_last", "training", "frozen_norms", "inference"])
def test_optimize_for_cpu_any_mode_preserves_parameters_and_rng(mode):
    model_config = load_shallow_config(PAPER_CONFIG, 1).model
    model_config.backbone.stem_channels = 8  # which makes the first shortcut narrow
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(adapt_model_config(model_config))
    keys, parameter_ids = list(model.state_dict()), list(map(id, model.parameters()))
    rng_state = torch.get_rng_state()
    optimize_for_cpu(model, mode)
    assert list(model.state_dict()) == keys and list(map(id, model.parameters())) == parameter_ids
    assert torch.get_rng_state().equal(rng_state)


def test_optimize_for_cpu_shared_module_stays_shared():
    conv = nn.Conv2d(4, 4, 3, padding=1)
    model = build_optimized_copy("training", conv, conv)
    assert model[0] is model[1] and type(model[0]) is not nn.Conv2d


def test_training_convs_fx_trace_records_module_calls():
    model = build_optimized_copy("training", nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, 2))
    operations = [node.op for node in fx.symbolic_trace(model).graph.nodes]
    assert operations == ["placeholder", "call_module", "call_module", "output"]


@pytest.mark.parametrize("size", [(3, 1, 1), (5, 12, 13), (2, 30, 41), (1, 2, 600)])
@pytest.mark.parametrize("bias", [True, False])
def test_training_conv_on_avx2_gradients_match_torch(size, bias, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    reference = nn.Conv2d(128, 6, 3, padding=1, bias=bias, dtype=torch.float64)
    optimized = build_optimized_copy("training", reference).to(memory_format=torch.channels_last)
    x = torch.randn(size[0], 128, *size[1:], dtype=torch.float64, requires_grad=True)
    assert type(optimized(x).grad_fn) is not type(reference(x).grad_fn)
    actual, expected = (
        torch.autograd.grad(layer(x).relu_().square().sum(), (x, *layer.parameters()))
        for layer in (optimized, reference)
    )
    assert_close(actual, expected)


def test_training_conv_large_input_uses_winograd_only_with_grad():
    reference = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), ORConv2d(64, 64))
    optimized, x = build_optimized_copy("training", *reference), torch.randn(2, 64, 41, 38)
    assert all("Winograd" in layer(x).grad_fn.name() for layer in optimized)
    gradients = (
        torch.autograd.grad(model(x).square().sum(), model.parameters())
        for model in (optimized, reference)
    )
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()
    with torch.no_grad():
        assert optimized(x).equal(reference(x))


@pytest.mark.parametrize(("channels", "groups", "stride"), [(4, 1, 2), (15, 1, (2, 3)), (16, 2, 2)])
def test_narrow_shortcut_channels_last_gradients_match_float64(channels, groups, stride):
    reference = nn.Conv2d(channels, 16, 1, stride, groups=groups).double()  # bypasses oneDNN
    (optimized,) = build_optimized_copy("channels_last", reference)
    optimized.float().to(memory_format=torch.channels_last)
    images, results = torch.randn(2, channels, 128, 128), []
    for layer in (reference, optimized):
        input = images.to(layer.weight.dtype, memory_format=torch.channels_last).requires_grad_()
        (output := layer(input)).square().mean().backward()
        results.append([output, input.grad * images.numel(), layer.weight.grad, layer.bias.grad])
    assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


def test_winograd_conv_after_weight_update_matches_differentiable_path():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, 2, 1))
    optimize_for_cpu(model, "inference")
    assert [type(layer) for layer in model] == [WinogradConv2d, nn.Conv2d]
    x = torch.randn(1, 64, 16, 17)
    for _ in range(2):
        expected = model(x)
        with torch.no_grad():
            assert_close(model(x), expected, atol=1e-4, rtol=0)
            model[0].weight.mul_(2)
    assert expected.requires_grad and model[0]._filter_cache is not None


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 8), (23, 5), (40, 18), (42, 9)])
@pytest.mark.parametrize("values_per_thread", [1, 200, 10**6])
@pytest.mark.parametrize("geometry", [(7, 2, 3), (3, 1, 1)])
def test_banded_stem_any_band_height_matches_torch(size, values_per_thread, geometry, monkeypatch):
    monkeypatch.setattr(banded_stem, "VALUES_PER_THREAD", values_per_thread)
    x, stem = torch.randn(2, 3, *size), banded_stem.BandedStem(3, 4, *geometry)
    expected = F.max_pool2d(F.conv2d(x, stem.weight, stem.bias, *geometry[1:]).relu(), 3, 2, 1)
    assert stem(x).equal(expected)
    with torch.no_grad():
        assert_close(stem(x), expected)
