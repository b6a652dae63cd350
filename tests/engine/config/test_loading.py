"""Tests of `load_config`."""

import pytest

from s2anet.engine import load_config
from s2anet.errors import UserError


def test_load_config_inherits_from_shipped_config(tmp_path):
    (tmp_path / "custom.py").write_text("_base_ = 's2anet::s2anet_r18_fpn_tiny'\ndata_root = 'x'")
    cfg = load_config(tmp_path / "custom.py", {"tiling.size": 300})
    assert (cfg.data_root, cfg.tiling.size, cfg.model.backbone.depth) == ("x", 300, 18)


def test_load_config_inherits_from_mmdet_with_scope(tmp_path):
    (tmp_path / "custom.py").write_text("_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'")
    model = load_config(tmp_path / "custom.py").model
    assert (model.type, model._scope_) == ("RetinaNet", "mmdet")


@pytest.mark.parametrize(
    "base, expected", [("mmdet::a/b.py", "b.py"), ("mmpose::a/b.py", "mmpose")]
)
def test_load_config_missing_base_is_named(base, expected, tmp_path):
    (tmp_path / "custom.py").write_text(f"_base_ = {base!r}")
    with pytest.raises(UserError, match=rf"custom\.py.*{expected}"):
        load_config(tmp_path / "custom.py")


def test_load_config_invalid_name_file_or_option_is_named(tmp_path):
    with pytest.raises(UserError, match="Did you mean s2anet_r18_fpn_tiny"):
        load_config("s2anet_r18_tiny")
    (tmp_path / "custom.py").write_text("a = 1\nb = (")
    with pytest.raises(UserError, match=r"custom\.py.*line 2"):
        load_config(tmp_path / "custom.py")
    with pytest.raises(UserError, match=r"option data_root\.x"):
        load_config("s2anet_r18_fpn_tiny", {"data_root.x": 1})


def test_load_config_unknown_field_only_warns():
    with pytest.warns(UserWarning, match="no field 'epochs'"):
        assert load_config("s2anet_r18_fpn_tiny", {"epochs": 1}).epochs == 1


def test_load_config_delete_option_keeps_sibling_options():
    loss = "model.bbox_head.odm.loss_bbox"
    options = {f"{loss}.type": "s2anet.KLDLoss", f"{loss}._delete_": True}
    head = load_config("s2anet_r18_fpn_demo", options).model.bbox_head
    assert head.odm.loss_bbox == {"type": "s2anet.KLDLoss"}
