"""Reading DOTA directories and pre-tiled datasets."""

import numpy as np
import pytest

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.discovery.layouts import find_splits
from s2anet.datasets.discovery.pretiled import attach_scene_labels, stitch_tiles
from s2anet.errors import UserError
from s2anet.structures.windows import Window
from tests.support.scenes import (
    compute_pixel_iou,
    format_label_line,
    get_corners,
    write_scene,
    write_scenes,
)

BOX = (40, 30, 30, 10, 0.4)


def read_split(root, label_folder=None):
    index = DatasetIndex(root, label_folder=label_folder)
    index.get_split_scenes(["."])
    return index.get_split(".")


def test_read_split_unpacked_dota_archives_selects_label_version(tmp_path):
    versions = {
        "labelTxt-v1.0/labelTxt": "ship",
        "labelTxt-v1.0/Train_Task2_gt/trainset_reclabelTxt": "upright",
        "labelTxt-v1.5/DOTA-v1.5_train": "container-crane",
        "labelTxt-v1.5/DOTA-v1.5_train_hbb": "upright",
    }
    for labels, name in versions.items():
        write_scene(tmp_path, "P0", objects=[(BOX, name)], labels=labels)
    (tmp_path / "images/part1/images").mkdir(parents=True)
    (tmp_path / "images/P0.png").rename(tmp_path / "images/part1/images/P0.PNG")
    for name in ("images/._P0.png", "images/part1.zip", "labelTxt-v1.0/.DS_Store"):
        (tmp_path / name).touch()

    split = read_split(tmp_path)
    assert [scene.class_names for scene in split.scenes] == [{"ship"}]
    assert "not labelTxt-v1.5" in split.notes[0]
    assert read_split(tmp_path, "labelTxt-v1.5").scenes[0].class_names == {"container-crane"}
    with pytest.raises(UserError, match=r"labelTxt-v9 does not exist"):
        read_split(tmp_path, "labelTxt-v9")

    write_scene(tmp_path, "P1", labels="labelTxt-v2.0")  # only v2.0 labels this image
    (tmp_path / "labelTxt-v2.0/P0.txt").write_text(format_label_line(BOX, "helipad"))
    assert read_split(tmp_path).scenes[0].class_names == {"helipad"}


def test_read_split_unpaired_files_reports_issues(tmp_path):
    write_scenes(tmp_path, 1)
    write_scene(tmp_path, "unlabeled", labels=None)
    (tmp_path / "labelTxt/orphan.txt").touch()
    messages = " ".join(map(str, read_split(tmp_path).issues))
    assert "orphan.txt" in messages and "unlabeled.png" in messages


def test_read_split_unusable_directory_raises(tmp_path):
    with pytest.raises(UserError, match="nowhere does not exist"):
        find_splits(tmp_path / "nowhere")
    with pytest.raises(UserError, match=f"no data in {tmp_path}"):
        find_splits(tmp_path)
    write_scene(tmp_path, "a")
    (tmp_path / "images/a.png").unlink()
    with pytest.raises(UserError, match="no images"):
        read_split(tmp_path)
    write_scene(tmp_path, "a")
    (tmp_path / "labelTxt/a.txt").rename(tmp_path / "labelTxt/b.txt")
    with pytest.raises(UserError, match=r"no label file in .* has the name of an image"):
        read_split(tmp_path)
    (tmp_path / "labelTxt/a.txt").touch()
    (tmp_path / "images/a.jpg").touch()
    with pytest.raises(UserError, match=r"a\.png: it has the same name as .*a\.jpg"):
        read_split(tmp_path)


def test_join_tiles_devkit_names_rebuilds_scene(tmp_path):
    full_box, truncated_box = (50, 30, 20, 8, 0), (62, 50, 20, 8, 0)
    write_scene(
        tmp_path, "a__b__1__0___0", (64, 64), [(full_box, "ship"), ((58, 50, 12, 8, 0), "ship", 2)]
    )
    write_scene(
        tmp_path,
        "a__b__1__32___0",
        (64, 64),
        [((18, 30, 20, 8, 0), "ship"), ((30, 50, 20, 8, 0), "ship", 1)],
    )
    write_scene(tmp_path, "a__b__0.5__0___0", (48, 32), [((25, 15, 10, 4, 0), "ship")])
    (scene,) = attach_scene_labels(read_split(tmp_path).scenes, [])
    assert scene.name == "a__b"
    assert {tile.window for tile in scene.tiles} == {
        *(Window(0, 0, 64, 64), Window(32, 0, 64, 64), Window(0, 0, 48, 32, 0.5))
    }
    objects = scene.objects[scene.objects.difficulty.argsort()]
    np.testing.assert_allclose(
        objects.polygons, [get_corners(full_box), get_corners(truncated_box)]
    )
    assert objects.difficulty.tolist() == [0, 1]
    assert compute_pixel_iou(stitch_tiles(scene.tiles), [full_box, truncated_box]) == 1


def test_join_tiles_mmrotate_names_parses_window_size(tmp_path):
    for side in (32, 64, 128):
        write_scene(
            tmp_path, f"P__{side}__8___0", (side, side), [((16, 16, 20, 8, 0), "ship")], "annfiles"
        )
    (scene,) = attach_scene_labels(read_split(tmp_path).scenes, [])
    assert {(t.window.width, t.window.scale, t.zoom) for t in scene.tiles} == {
        *((32, 1, 2), (64, 1, 1), (128, 1, 0.5))
    }
    np.testing.assert_allclose(scene.objects.polygons, [get_corners((24, 16, 20, 8, 0))])


def test_attach_scene_labels_with_directory_replaces_tile_labels(tmp_path):
    write_scene(tmp_path / "tiles", "P__1__0___0", objects=[(BOX, "ship")])
    write_scene(tmp_path / "raw", "P", objects=[(BOX, "ship"), (BOX, "harbor")])
    (scene,) = attach_scene_labels(
        read_split(tmp_path / "tiles").scenes, [tmp_path / "raw/labelTxt"]
    )
    assert scene.class_names == {"ship", "harbor"}


def test_join_tiles_default_window_size_is_not_resized(tmp_path):
    for side in (682, 1024):
        write_scene(tmp_path, f"P__{side}__0___0")
    (scene,) = read_split(tmp_path).scenes
    assert {tile.zoom for tile in scene.tiles} == {1, 1024 / 682}


@pytest.mark.parametrize(("n", "expected"), [(1, [1, 2]), (1024, [1, 0])])
def test_join_tiles_truncated_objects_train_only_for_mmrotate(tmp_path, n, expected):
    write_scene(tmp_path, f"P__{n}__0___0", objects=[(BOX, "ship", 1), (BOX, "ship", 2)])
    (scene,) = read_split(tmp_path).scenes
    assert scene.tiles[0].objects.difficulty.tolist() == expected
    assert scene.objects.difficulty.tolist() == [1, 2]


def test_read_split_untiled_image_among_tiles_is_skipped_or_raises(tmp_path):
    write_scene(tmp_path, "P__1__0___0")
    write_scene(tmp_path, "preview", labels=None)
    assert [scene.name for scene in read_split(tmp_path).scenes] == ["P"]
    write_scene(tmp_path, "preview")
    with pytest.raises(UserError, match=r"preview\.png: not named"):
        read_split(tmp_path)


def test_find_splits_image_subdirectories_are_separate_splits(tmp_path):
    for name in ("train", "val"):
        (tmp_path / "images" / name).mkdir(parents=True)
    assert list(find_splits(tmp_path)) == ["train", "val"]
