"""Tests that a config key is rejected if, and only if, it has no effect."""

import re
import shutil
from pathlib import Path

import mmdet
import pytest

from s2anet.compat.config_bases import get_shipped_configs
from s2anet.engine import load_config
from s2anet.engine.config.validation import check_settings
from s2anet.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::s2anet.errors.IgnoredSettingWarning")

MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim/configs"
S2ANET_BASE = "s2anet::s2anet_r18_fpn_tiny"
MMDET_BASE = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"


@pytest.fixture
def check_config(tmp_path):
    def write_and_check(text="", options=None, base=S2ANET_BASE):
        (path := tmp_path / "custom.py").write_text(f"_base_ = {base!r}\n{text}\n")
        check_settings(load_config(path, options))

    return write_and_check


@pytest.mark.parametrize(
    ("key", "value", "suggestion"),
    [
        ("test_cfg.score_thr", 0.3, "model.test_cfg.score_thr?"),
        ("auto_scale_lr.enabled", True, "enable?"),
        ("auto_scale_lr.enable", "ture", "True or False"),
        ("train_cfg.val_intervall", 2, "val_interval?"),
        ("default_hooks.checkpoint.max_keep", 1, "max_keep_ckpts?"),
        ("default_hooks.checkpoint.intervall", 1, "interval?"),
        ("default_hooks.checkpoints.interval", 1, "checkpoint?"),
        ("default_hooks.logger.interval", "ten", "a number"),
        ("custom_hooks", [{"type": "EmaHook"}], "EMAHook?"),
        ("optim_wrapper.optimizer.weight_decai", 0.1, "weight_decay?"),
        ("optim_wrapper.accumulative_count", 2, "accumulative_counts?"),
        ("optim_wrapper.clip_grad.maxnorm", 1, "max_norm?"),
        ("optim_wrapper.paramwise_cfg.norm_decay", 0, "norm_decay_mult?"),
        ("optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mul", 0.1, "lr_mult?"),
        ("param_scheduler.0.start_facter", 0.1, "start_factor?"),
        ("val_dataloader.num_worker", 1, "num_workers?"),
        ("train_dataloader.sampler.shufle", True, "shuffle?"),
        ("test_dataloader.dataset.pipeline.0.type", "LoadImage", "s2anet.LoadImage?"),
        ("tta_pipeline.1.transforms", [[{"type": "s2anet.Zoom", "facter": 2}]], "factor?"),
        ("test_evaluator.merge_iou_thr", "high", "a number"),
        ("env_cfg.cudnn_benchmarks", True, "cudnn_benchmark?"),
        ("randomness.sead", 1, "seed?"),
    ],
)
def test_invalid_section_key_error_suggests_valid_key(check_config, key, value, suggestion):
    with pytest.raises(UserError, match=rf"{key.split('.')[0]}.*{re.escape(suggestion)}"):
        check_config(options={key: value})


@pytest.mark.parametrize(
    ("base", "line", "suggestion"),
    [
        (S2ANET_BASE, "load_form = 'x.pth'", "load_from"),
        (S2ANET_BASE, "tilling = dict(size=32)", "tiling"),
        (S2ANET_BASE, "max_epochs = 9", "train_cfg.max_epochs"),
        (S2ANET_BASE, "optimizer = dict(type='SGD')", "optim_wrapper.optimizer"),
        (S2ANET_BASE, "metainfo = dict(classes=('plane',))", "classes"),
        # The base has already used these variables, so a new value has no effect.
        (MMDET_BASE, "train_pipeline = []", "train_dataloader.dataset.pipeline"),
        (MMDET_BASE, "data_root = 'custom/'", "train_dataloader.dataset.data_root"),
    ],
)
def test_unused_field_error_names_file_and_valid_key(check_config, base, line, suggestion):
    with pytest.raises(UserError, match=rf"{line.split()[0]} in \S+custom.py .* Set {suggestion},"):
        check_config(line, base=base)


def test_helper_variable_is_valid_in_file_but_not_as_option(check_config, tmp_path):
    (tmp_path / "base.py").write_text(f"_base_ = {S2ANET_BASE!r}\nside = 256\nrate = 0.1")
    text = (
        "max_epochs = 9\nbackend_args = None\ntrain_cfg = dict(max_epochs=max_epochs)\n"
        "tiling = dict(size={{_base_.side}})\n_base_.optim_wrapper.optimizer.lr = _base_.rate"
    )
    check_config(text, base="base.py")
    with pytest.raises(UserError, match="the option max_epochs has no effect"):
        check_config(text, {"max_epochs": 3}, "base.py")


def test_field_read_by_custom_hook_is_valid(check_config, tmp_path, monkeypatch):
    (tmp_path / "custom_hook.py").write_text(
        "from mmengine.hooks import Hook\nfrom mmengine.registry import HOOKS\n"
        "@HOOKS.register_module(force=True)\nclass CustomHook(Hook):\n"
        "    def __init__(self, **extra): self.extra = extra\n"
        "    def before_run(self, runner): print(runner.cfg.greeting, self.extra)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    check_config(
        "custom_imports = dict(imports=['s2anet.registry', 'custom_hook'])\ngreeting = 'hello'\n"
        "custom_hooks = [dict(type='CustomHook', anything=1, priority='LOW')]"
    )


def test_shipped_configs_are_valid():
    for path in get_shipped_configs().values():
        check_settings(load_config(path))


def test_saved_config_keeps_helper_variables_and_rejects_new_ones(tmp_path):
    cfg = load_config("s2anet_r18_fpn_2e_ssdd", {"work_dir": "run"})
    cfg.dump(str(saved := tmp_path / "saved.py"))
    assert "\nresize = " in saved.read_text()
    check_settings(load_config(saved))
    saved.write_text(saved.read_text() + "\nmax_epochs = 3\n")
    with pytest.raises(UserError, match="max_epochs in"):
        load_config(saved)


@pytest.mark.parametrize(
    "name",
    [
        "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        "yolox/yolox_s_8xb8-300e_coco.py",
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        "albu_example/mask-rcnn_r50_fpn_albu-1x_coco.py",
        "pascal_voc/faster-rcnn_r50_fpn_1x_voc0712-cocofmt.py",
    ],
)
def test_mmdet_configs_and_their_copies_are_valid(name, check_config, tmp_path):
    check_config(base=f"mmdet::{name}")
    for directory in ("_base_", Path(name).parent, "mask_rcnn"):
        shutil.copytree(MMDET_CONFIG_DIRECTORY / directory, tmp_path / directory)
    check_settings(load_config(tmp_path / name))


def test_mmdet_config_modified_copy_is_checked(tmp_path):
    original = MMDET_CONFIG_DIRECTORY / "_base_/schedules/schedule_1x.py"
    (path := tmp_path / original.name).write_text(original.read_text() + "max_epochs = 3\n")
    with pytest.raises(UserError, match="max_epochs in"):
        load_config(path)
