"""Tests of the shipped model configs, with fewer channels."""

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from s2anet.apis.export.graph import DenseDetector, ExportWrapper
from s2anet.compat.config_bases import get_shipped_configs
from s2anet.engine import Runner, load_config
from s2anet.engine.checkpoints.model_loading import simplify_for_inference
from s2anet.engine.config.training import set_input_size
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.models.detectors.rotated_detector import adapt_model_config
from s2anet.utils.nested import iter_nested
from tests.models.head_inputs import make_sample
from tests.support.engine_fixtures import fast_runs as fast_runs
from tests.support.engine_fixtures import skip_config_formatting
from tests.support.models import NARROW_CSPNEXT, NARROW_HEAD
from tests.support.scenes import write_scenes

CONFIG_NAMES = [
    name
    for name, path in get_shipped_configs().items()
    if path.parent.name in ("s2anet", "ablations", "cascade", "retinanet")
    and not name.endswith(("tiny", "demo"))
]
NARROW_RESNET = {"backbone.base_channels": 2, "neck.in_channels": [8, 16, 32, 64]}
NARROW_CONVNEXT = {"name": "convnext_atto", "pretrained": False}


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for labels in ("labelTxt", "labelTxt-v1.5", "labelTxt-v2.0"):
        write_scenes(root, 2, labels=labels)
    return root


def load_narrow_config(name, **options):
    """Load the shipped config `name` with fewer channels and no pretrained weights."""
    sizes = (NARROW_CSPNEXT if "cspnext" in name else NARROW_RESNET) | NARROW_HEAD
    sizes |= {"backbone.base_channels": 8} if "r18" in name else {}
    sizes |= {"neck.in_channels": [8, 16, 32]} if "plus_ssdd" in name else {}
    sizes = NARROW_HEAD if name.endswith(("small", "nano")) else sizes
    if name.endswith(("medium", "large")):
        pytest.importorskip("timm")
        sizes = NARROW_HEAD | {"backbone": NARROW_CONVNEXT, "neck.in_channels": [40, 80, 160]}
    model = {f"model.{key}": value for key, value in (sizes | {"backbone.init_cfg": None}).items()}
    return load_config(name, model | options)


def build_model(cfg):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(adapt_model_config(cfg.model))


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_config_training_step_reaches_every_parameter(name, data_root, tmp_path, fast_runs):
    paths = {"data_root": str(data_root), "work_dir": str(tmp_path)}
    cfg = load_narrow_config(
        name, **paths, **{"train_dataloader.num_workers": 0, "splits.holdout": 0}
    )
    set_input_size(cfg, 160)
    for transform in iter_nested(cfg.train_dataloader):
        if isinstance(transform, dict) and transform.get("type") == "s2anet.PatchMosaic":
            transform.update(size=160, min_patch=64)
    runner = Runner.from_cfg(skip_config_formatting(cfg))
    model, optimizer = runner.model, runner.build_optim_wrapper(runner.optim_wrapper)
    trainable = {key: value for key, value in model.named_parameters() if value.requires_grad}
    initial, gradients = {key: value.clone() for key, value in trainable.items()}, {}
    for key, value in trainable.items():
        value.register_hook(lambda grad, key=key: gradients.update({key: grad}))

    losses = model.train().train_step(next(iter(runner.train_dataloader)), optimizer)
    assert all(0 < loss < 100 for loss in losses.values()), losses
    assert gradients.keys() == trainable.keys()  # or distributed training would fail
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    outputs = [key for key in trainable if ".output." in key]
    assert outputs and not any(torch.equal(initial[key], trainable[key]) for key in outputs)


@pytest.mark.parametrize(
    ("backbone", "channels"),
    [
        (dict(type="SwinTransformer", embed_dims=12, depths=[1, 2, 1, 1]), [12, 24, 48, 96]),
        (dict(type="MobileNetV2", widen_factor=0.25, out_indices=(1, 2, 4, 6)), [8, 8, 24, 80]),
        (dict(type="Res2Net", depth=50, base_channels=16, stem_channels=16), [64, 128, 256, 512]),
    ],
    ids=["Swin", "MobileNetV2", "Res2Net"],
)
def test_other_backbone_has_gradients_and_same_output_after_simplification(backbone, channels):
    cfg = load_narrow_config("s2anet_r50_fpn_1x_dota")
    cfg.model.backbone, cfg.model.neck.in_channels = backbone, channels
    model = build_model(cfg)
    images = 255 * torch.rand(2, 3, 96, 128)
    sum(model.loss(images / 99, [make_sample(2), make_sample(1)]).values()).backward()
    assert next(model.backbone.parameters()).grad.any()
    expected = model.eval().forward_last_stage(model.data_preprocessor.preprocess_rgb(images))
    simplify_for_inference(model)
    actual = model.forward_last_stage(model.data_preprocessor.preprocess_rgb(images))
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_frozen_norm_folding_keeps_gradients_and_saves_fewer_tensors():
    cfg = load_narrow_config(
        "s2anet_r50_fpn_1x_dota", **{"model.backbone.zero_init_residual": False}
    )
    model = build_model(cfg).double()
    model.train()
    images, results = torch.randn(1, 3, 256, 256).double(), []
    for is_folded in (False, True):
        if is_folded:
            optimize_for_cpu(model, "frozen_norms")
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.update({x.data_ptr(): x}) or x, lambda x: x
        ):
            total = sum(level.square().sum() for level in model.backbone(images))
        trainable = [value for value in model.backbone.parameters() if value.requires_grad]
        results.append(
            (torch.autograd.grad(total, trainable), sum(x.numel() for x in saved.values()))
        )
    (plain_gradients, plain_size), (folded_gradients, folded_size) = results
    assert_close(folded_gradients, plain_gradients)
    assert folded_size < 0.9 * plain_size


def count_multiply_adds(name):
    """Extrapolate from 256 x 256 to 1024 x 1024 pixels. The export graph exposes AlignConv."""
    cfg = load_config(name, {"model.backbone.init_cfg": None})
    model = build_model(cfg).eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        ExportWrapper(DenseDetector(model))(torch.zeros(1, 3, 256, 256))
    return 16 * counter.get_total_flops() / 2


def test_nano_multiply_adds_are_within_budget():
    assert 4e9 < count_multiply_adds("s2anet_nano") <= 8e9
