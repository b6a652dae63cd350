"""Tests of reading third-party, stripped, renamed, corrupt and malicious checkpoints."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from s2anet.apis.backends.loading import load_backend
from s2anet.datasets.images.io import read_image
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.testing import build_test_config
from s2anet.engine.converters import LINEAGES
from s2anet.errors import UserError


@pytest.fixture
def edit_checkpoint(shared, tmp_path):
    def write_edited(lineage, edit):
        path = shared / "reference/lineages" / lineage / "checkpoint.pth"
        content = torch.load(path, weights_only=False)
        torch.save(edit(content) or content, tmp_path / "modified.pth")
        return tmp_path / "modified.pth"

    return write_edited


@pytest.fixture
def assert_matches_reference(shared):
    def assert_matches(backend, lineage):
        directory = shared / "reference/lineages"
        expected = json.loads((directory / lineage / "expected.json").read_text())["detections"]
        ((boxes, scores, labels),) = backend.detect([read_image(directory / "image.png")])
        assert labels.tolist() == expected["labels"]
        np.testing.assert_allclose(scores, expected["scores"], atol=5e-4, rtol=0)
        np.testing.assert_allclose(boxes, expected["boxes"], atol=0.02, rtol=0)

    return assert_matches


@pytest.mark.parametrize("lineage", LINEAGES)
def test_checkpoint_without_meta_matches_reference(
    edit_checkpoint, assert_matches_reference, lineage
):
    path = edit_checkpoint(
        lineage, lambda c: {f"module.{k}": v for k, v in c["state_dict"].items()}
    )
    backend = load_backend(path, lineage=lineage if lineage.endswith("le90") else None)
    assert_matches_reference(backend, lineage)
    assert backend.card.classes == ("class_0", "class_1", "class_2")
    assert "does not name its classes" in backend.notes[-1]


@pytest.mark.parametrize("config", ["s2anet_r18_fpn_demo", "cascade-s2anet-2s_r50_fpn_1x_dota"])
def test_third_party_checkpoint_overrides_config_model(shared, assert_matches_reference, config):
    path = shared / "reference/lineages/mmrotate1_le90/checkpoint.pth"
    assert_matches_reference(load_backend(path, config), "mmrotate1_le90")
    cfg, _ = build_test_config(path, config, {"model.test_cfg.clamp_centers": False})
    assert not cfg.model.test_cfg.clamp_centers


def test_lineage_of_renamed_authors_keys_is_resolved(edit_checkpoint, assert_matches_reference):
    def rename_keys(content):
        weights = content["state_dict"].items()
        content["state_dict"] = {k.replace("rbox_head", "bbox_head"): v for k, v in weights}

    path = edit_checkpoint("authors_original", rename_keys)
    assert_matches_reference(load_backend(path), "authors_original")
    assert "--lineage authors_master" in Checkpoint(path).notes[1]
    assert load_backend(path, lineage="authors_master").model.bbox_head.anchors.side_offset == 0
    with pytest.raises(UserError, match="not of mmrotate0"):
        Checkpoint(path, "mmrotate0")

    path = edit_checkpoint(
        "authors_original", lambda content: rename_keys(content) or content["state_dict"]
    )
    assert "--lineage authors_original" in Checkpoint(path).notes[1]
    assert_matches_reference(load_backend(path, lineage="authors_original"), "authors_original")


@pytest.mark.parametrize("lineage", ["authors_master", "mmrotate0", "mmrotate1_le135"])
def test_missing_head_weight_is_named(edit_checkpoint, lineage):
    weights = Checkpoint(edit_checkpoint(lineage, lambda content: None)).weights
    keys = [k for k in weights if not k.startswith(("backbone", "neck")) and k.endswith("weight")]
    for key in [*[k for k in keys if "or_pool" not in k][::2], "neck.fpn_convs.4.conv.bias"]:
        path = edit_checkpoint(
            lineage, lambda content, key=key: content["state_dict"].__delitem__(key)
        )
        with pytest.raises(UserError, match=f"missing: {key}|{key} is missing"):
            load_backend(path)


def test_unexpected_weight_is_named(edit_checkpoint):
    path = edit_checkpoint(
        "mmrotate0", lambda c: c["state_dict"].update({"odm_head.extra": torch.ones(1)})
    )
    with pytest.raises(UserError, match=r"1 weight unexpected: odm_head\.extra"):
        load_backend(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("angle_range='le135'", "angle_range='r360'", "range 'r360'"),
        ("depth=18", "depth=int('18')", "computes a part of model.backbone"),
        ("type='ResNet'", "type='os.system'", "uses os.system"),
        (
            "type='ResNet'",
            "type='ResNet', plugins=dict(type='CameraMotionCompensation')",
            "uses Cam",
        ),
        ("scales=[4]", "scales=4", "stored config has a value"),
    ],
)
def test_stored_config_unsupported_value_is_rejected(edit_checkpoint, old, new, message):
    def edit_content(content):
        content["meta"]["config"] = content["meta"]["config"].replace(old, new)

    with pytest.raises(UserError, match=message):
        load_backend(edit_checkpoint("mmrotate0", edit_content))


def test_normalization_comes_from_test_pipeline(edit_checkpoint):
    def edit_content(content):
        text = content["meta"]["config"].replace("123.675", "21.5")
        content["meta"]["config"] = f"{text}\nimg_norm_cfg = dict(mean=[0, 0, 0])"

    assert (
        load_backend(edit_checkpoint("mmrotate0", edit_content)).model.data_preprocessor.mean[0]
        == 21.5
    )


@pytest.mark.parametrize(("directory", "resize"), [("ssdd_dota/", (256, 256)), ("split_ss/", None)])
def test_input_mode_inferred_from_config_can_be_overridden(edit_checkpoint, directory, resize):
    def edit_content(content):
        text = content["meta"]["config"].replace("(320, 256)", "(256, 256)")
        content["meta"]["config"] = text.replace("data/", directory)

    path = edit_checkpoint("mmrotate0", edit_content)
    backend = load_backend(path)
    assert backend.card.tiling.resize == resize
    assert ("--tile" if resize else "--resize") in backend.notes[-1]
    assert load_backend(path, resize=400).card.tiling.resize == (400, 400)
    assert load_backend(path, "s2anet_r18_fpn_tiny").card.tiling.pad_value == (104, 116, 124)


def test_lineage_contradicting_stored_config_is_rejected(edit_checkpoint):
    with pytest.raises(UserError, match="has le135 angles"):
        Checkpoint(edit_checkpoint("mmrotate1_le135", lambda content: None), "mmrotate1_le90")


def test_nan_weights_are_rejected(edit_checkpoint):
    def edit_content(content):
        content["state_dict"]["odm_head.odm_cls.bias"][0] = torch.nan

    with pytest.raises(UserError, match=r"NaN in odm_head\.odm_cls\.bias"):
        load_backend(edit_checkpoint("mmrotate0", edit_content))


def test_detection_limit_of_minus_one_is_unlimited(edit_checkpoint, assert_matches_reference):
    def edit_content(content):
        content["meta"]["config"] = content["meta"]["config"].replace("=2000", "=-1")

    assert_matches_reference(load_backend(edit_checkpoint("mmrotate0", edit_content)), "mmrotate0")


def test_class_names_invalid_or_miscounted_are_not_used(edit_checkpoint):
    with pytest.raises(UserError, match="contains a slash"):
        Checkpoint(
            edit_checkpoint("mmrotate0", lambda c: c["meta"].update(CLASSES=("a", "b", "../c")))
        )
    two = Checkpoint(edit_checkpoint("mmrotate0", lambda c: c["meta"].update(CLASSES=("a", "b"))))
    assert two.classes == () and "but detects 3" in two.notes[-1]


def test_checkpoint_from_numpy_1_loads(shared, tmp_path):
    with (
        zipfile.ZipFile(shared / "reference/lineages/mmrotate1_le135/checkpoint.pth") as new,
        zipfile.ZipFile(tmp_path / "old.pth", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"cnumpy._core.", b"cnumpy.core."))
    assert b"cnumpy.core." in (tmp_path / "old.pth").read_bytes()
    assert Checkpoint(tmp_path / "old.pth").classes == ("plane", "ship", "small-vehicle")


class PickledCall:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
def test_unpickling_outside_allow_list_is_rejected(tmp_path, is_zip):
    for call, name in (
        ((os.mkdir, (str(tmp_path / "ran"),)), "mkdir"),
        ((getattr, ("", "join")), "getattr"),
    ):
        torch.save(
            {"state_dict": {"a": torch.ones(1)}, "meta": PickledCall(*call)},
            tmp_path / "a.pth",
            _use_new_zipfile_serialization=is_zip,
        )
        with pytest.raises(UserError, match=f"{name}.*only tensors and plain data"):
            Checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("lineage", ["authors_master", "mmrotate0"])
def test_truncated_checkpoint_is_rejected(shared, tmp_path, lineage):
    data = (shared / "reference/lineages" / lineage / "checkpoint.pth").read_bytes()
    for length in (0, 1, 20, 3000, len(data) // 2, len(data) - 30):
        (tmp_path / "truncated.pth").write_bytes(data[:length])
        with pytest.raises(UserError, match=r"truncated\.pth: it is corrupt, truncated"):
            Checkpoint(tmp_path / "truncated.pth")


def test_non_checkpoint_file_is_rejected(tmp_path):
    path = tmp_path / "other.pth"
    for content, message in (
        ([1], "expected a dict, got list"),
        ({"model": {"w": torch.ones(1)}, "epoch": 3}, "no state_dict"),
        ({"fc.weight": torch.ones(1)}, "neither the keys of a known S2A-Net.*fc.weight"),
    ):
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            load_backend(path)
    for raw in (b"<html>Not found</html>", pickle.dumps({"a": 1})):
        path.write_bytes(raw)
        with pytest.raises(UserError, match="not a PyTorch checkpoint"):
            load_backend(path)
