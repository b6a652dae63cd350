"""Assignment of splits and scenes to training, validation and testing."""

import shutil

import pytest

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.errors import UserError
from tests.support.scenes import write_scene, write_scenes


def get_scene_names(index, role):
    return [scene.name for scene in index.get_scenes(role)]


@pytest.fixture
def dota(tmp_path):
    write_scenes(tmp_path / "train", 3)
    write_scenes(tmp_path / "val", 2, "plane")
    write_scenes(tmp_path / "test", 1, labels=None)
    return tmp_path


def test_get_scenes_standard_splits_match_roles(dota):
    index = DatasetIndex(dota)
    assert get_scene_names(index, "train") == ["train0", "train1", "train2"]
    assert get_scene_names(index, "val") == ["val0", "val1"]
    assert get_scene_names(index, "test") == ["test0"]
    assert index.discover_classes() == ("plane", "ship")
    shutil.rmtree(dota / "test")
    assert get_scene_names(DatasetIndex(dota), "test") == ["val0", "val1"]


def test_holdout_selection_is_independent_of_directory(tmp_path):
    write_scenes(tmp_path / "a", 20)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    index = DatasetIndex(tmp_path / "a")
    train, val = get_scene_names(index, "train"), get_scene_names(index, "val")
    assert len(val) == 2 and sorted(train + val) == get_scene_names(index, "test")
    assert val == get_scene_names(DatasetIndex(tmp_path / "b"), "val")
    assert "holding out 2 of 20 scenes" in index.notes[1]


def test_holdout_last_scene_of_class_stays_in_training(tmp_path):
    for name in ("ship", "plane", "harbor"):
        write_scene(tmp_path, name, objects=[((30, 30, 20, 8, 0), name)])
    index = DatasetIndex(tmp_path, dict(holdout=0.5))
    assert get_scene_names(index, "val") == [] and "without validation" in index.notes[1]


def test_validation_overlaps_training_only_when_configured(dota):
    splits = dict(train=["train", "val"])
    index = DatasetIndex(dota, splits)
    assert len(get_scene_names(index, "val")) == 1
    assert not set(get_scene_names(index, "val")) & set(get_scene_names(index, "train"))
    assert get_scene_names(DatasetIndex(dota, splits | dict(holdout=0)), "val") == []
    configured = DatasetIndex(dota, splits | dict(val="val"))
    assert len(get_scene_names(configured, "train")) == 5 and get_scene_names(
        configured, "val"
    ) == ["val0", "val1"]


def test_validation_copy_of_training_image_is_removed(dota):
    shutil.copy(dota / "train/images/train1.png", dota / "val/images/val0.png")
    assert get_scene_names(DatasetIndex(dota), "val") == ["val1"]


def test_get_scenes_without_training_data_raises(dota):
    with pytest.raises(UserError, match=r"no label files .* in .*test"):
        DatasetIndex(dota / "test").get_scenes("train")
    write_scene(dota / "empty", "a")
    with pytest.raises(UserError, match="empty contain no objects"):
        DatasetIndex(dota / "empty").get_scenes("train")
    with pytest.raises(UserError, match=r"splits\.train: there is no .*trian"):
        DatasetIndex(dota, dict(train="trian")).get_scenes("train")
    shutil.rmtree(dota / "train")
    with pytest.raises(UserError, match="no train/ directory"):
        DatasetIndex(dota).get_scenes("train")


def test_validation_pretiled_duplicates_are_matched_by_name(tmp_path):
    ship = [((30, 30, 20, 8, 0), "ship")]
    for split, name in (
        ("trainval_split", "A"),
        ("trainval_split", "B"),
        ("val", "B"),
        ("val", "C"),
    ):
        write_scene(tmp_path / split, f"{name}__1__0___0", objects=ship)
    empty = tmp_path / "trainval_split/images/A__1__0___0.png"
    shutil.copy(empty, tmp_path / "val/images/C__1__0___0.png")
    index = DatasetIndex(tmp_path)
    assert get_scene_names(index, "val") == ["C"] and "rebuilt" in index.notes[-1]
    shutil.rmtree(tmp_path / "val")
    for name in "BC":
        write_scene(tmp_path / "val", name, objects=ship)
    assert get_scene_names(DatasetIndex(tmp_path), "val") == ["C"]


def test_get_scenes_packed_archives_are_reported(dota):
    for name in ("test/images", "val/labelTxt"):
        shutil.rmtree(dota / name)
        (dota / name).mkdir()
        (dota / name / "part1.zip").touch()
    index = DatasetIndex(dota)
    assert index.discover_classes() == ("ship",)
    assert f"unpack {dota}/val/labelTxt/part1.zip" in index.notes[0]
    with pytest.raises(UserError, match=r"unpack .*test/images/part1\.zip"):
        index.get_scenes("test")


def test_get_scenes_mixed_label_versions_raises(tmp_path):
    write_scenes(tmp_path / "train", 1, labels="labelTxt-v1.0")
    write_scenes(tmp_path / "val", 1, labels="labelTxt-v1.5")
    with pytest.raises(UserError, match="different versions"):
        DatasetIndex(tmp_path).get_scenes("train")


def test_validation_untrained_class_is_reported(dota):
    index = DatasetIndex(dota)
    index.classes = (*index.discover_classes(), "ships")
    index.get_scenes("val")
    assert "class not trained" in index.notes[-1] and "'ships'" in index.notes[-1]
