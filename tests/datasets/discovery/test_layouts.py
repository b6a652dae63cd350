"""Recognition of directory layouts.

A layout is a list of files. A .png file is an image, NAME=CONTENT is a list file or a COCO file,
and any other file has labels.
"""

import unicodedata

import pytest

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.discovery.evaluation_labels import read_scenes
from s2anet.errors import UserError
from tests.support import label_files
from tests.support.label_files import (
    FORMATS,
    OBJECTS,
    assert_objects_match,
    write_file,
    write_random_image,
)

UNSPLIT, SPLIT = {".": ["a", "b"]}, {"train": ["a"], "val": ["b"]}
LAYOUTS = {
    "beside": ("a.png a.xml b.png b.xml", UNSPLIT),
    "beside, in images/": ("images/a.png images/a.json images/b.png images/b.json", UNSPLIT),
    "beside, in subdirectories": ("x/a.png x/a.xml y/b.png y/b.xml", UNSPLIT),
    "siblings": ("photos/a.png photos/b.png xml/a.xml xml/b.xml", UNSPLIT),
    "siblings, one unusual": ("images/a.png images/b.png gt/a.txt gt/b.txt", UNSPLIT),
    "labels above": ("images/a.png images/b.png a.txt b.txt", UNSPLIT),
    "double suffix": ("a.png a.png.txt b.png b.PNG.TXT", UNSPLIT),
    "masks beside": ("JPEGImages/a.png JPEGImages/b.png Masks/a.png Annotations/a.xml "
                     "Annotations/b.xml", UNSPLIT),
    "unpacked": ("set/images/a.png set/images/b.png set/labels/a.txt set/labels/b.txt", UNSPLIT),
    "split directories": ("train/a.png train/a.xml val/b.png val/b.xml", SPLIT),
    "split directories, unpacked": ("x/train/a.png x/train/a.xml x/val/b.png x/val/b.xml", SPLIT),
    "yolo": ("images/train/a.png images/val/b.png labels/train/a.txt labels/val/b.txt "
             "labels/train_original/a.txt", SPLIT),
    "common labels": ("train/a.png val/b.png Annotations/a.xml Annotations/b.xml", SPLIT),
    "voc": ("JPEGImages/a.png JPEGImages/b.png Annotations/a.xml Annotations/b.xml "
            "ImageSets/Main/train.txt=a ImageSets/Main/val.txt=b", SPLIT),
    "lists of paths": ("images/a.png images/b.png labels/a.txt labels/b.txt "
                       "train.txt=./images/a.png val.txt=C:\\images\\b.png", SPLIT),
    "dior": ("JPEGImages-trainval/a.png JPEGImages-test/b.png Annotations/Oriented/a.xml "
             "Annotations/Oriented/b.xml Annotations/HorizontalBoundingBoxes/a.xml "
             "ImageSets/Main/train.txt=a ImageSets/Main/test.txt=b",
             {"test": ["b"], "train": ["a"]}),
    "hrsc, lists": ("FullDataSet/AllImages/a.png FullDataSet/AllImages/b.png "
                    "FullDataSet/LandMask/a.png FullDataSet/Annotations/a.xml "
                    "FullDataSet/Annotations/b.xml Train/AllImages/a.png "
                    "ImageSets/trainval.txt=a ImageSets/test.txt=b",
                    {"test": ["b"], "trainval": ["a"]}),
    "hrsc, split": ("Train/AllImages/a.png Train/Annotations/a.xml Test/AllImages/b.png "
                    "Test/Annotations/b.xml Test/Segmentations/b.png",
                    {"Test": ["b"], "Train": ["a"]}),
    "coco": ("train2017/a.png val2017/b.png annotations/instances_train2017.json=a "
             "annotations/instances_val2017.json=b", {"train2017": ["a"], "val2017": ["b"]}),
    "coco, one directory": ("images/a.png images/b.png annotations/train.json=a "
                         "annotations/val.json=b", SPLIT),
    "coco, splits in images/": ("images/train/a.png images/val/b.png train.json=a val.json=b",
                                SPLIT),
    "coco, roboflow": ("train/a.png train/_annotations.coco.json=a val/b.png "
                       "val/_annotations.coco.json=b", SPLIT),
    "coco, and no labels/": ("images/a.png labels/README.txt=none all.json=a", {".": ["a"]}),
    "labelme, named like coco": ("train/train_1.png train/train_2.png labels/train_1.json "
                                 "labels/train_2.json", {"train": ["train_1", "train_2"]}),
    "numbered tasks": ("images/task1/a.png images/task2/b.png labels/task1/a.txt "
                       "labels/task2/b.txt", UNSPLIT),
    "val and valid": ("images/train/a.png images/val/a.png labels/train/a.txt labels/Valid/a.txt",
                      {"train": ["a"], "val": ["a"]}),
    "labels of trainval": ("train/a.png val/b.png labels/trainval/a.txt labels/trainval/b.txt",
                           SPLIT),
    "lists of pairs": ("images/a.png images/b.png labels/a.xml labels/b.xml "
                       "labels/classes.txt=ship train.txt=images/a.png+labels/a.xml val.txt=b+1",
                       SPLIT),
    "prefixes": ("train_images/a.png train_gt/a.txt val_images/b.png val_gt/b.txt", SPLIT),
    "suffixes": ("images-train/a.png labels-train/a.txt images-val/a.png labels-val/a.txt",
                 {"train": ["a"], "val": ["a"]}),
    "labels with suffixes": ("train/a.png val/b.png labels_train/a.txt labels_val/b.txt", SPLIT),
    "an image called test": ("test.png test.json train.png train.txt", {".": ["test", "train"]}),
}  # fmt: skip
FORMAT_BY_SUFFIX = {".txt": "dota", ".xml": "hrsc", ".json": "labelme"}


def write_layout(root, files):
    for entry in files.split():
        name, _, content = entry.partition("=")
        path = root / name
        if path.suffix == ".png":
            write_random_image(path)
        elif content and path.suffix == ".txt":
            write_file(path, content.replace("+", " "))
        elif content:
            write_file(path, label_files.format_coco(OBJECTS, images=[f"{content}.png"]))
        else:
            write_file(path, FORMATS[FORMAT_BY_SUFFIX[path.suffix.lower()]][1](OBJECTS))


def write_unrelated_files(root):
    for directory in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._a.png", "._a.txt", "._a.xml", "Thumbs.db", "__MACOSX/a.png"):
            write_file(directory / name, b"\0\5\x16\7\xff")
    write_file(root / "README.txt", "Ships at sea, 2 images.\nLabeled in 2024.")
    write_file(root / "notes.json", '{"year": 2024}')


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dataset_index_common_layout_finds_splits(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    write_layout(tmp_path, files)
    write_unrelated_files(tmp_path)
    index = DatasetIndex(tmp_path)
    assert {
        name: [s.name for s in index.get_split_scenes([name])] for name in index.sources
    } == expected
    for scene in index.get_split_scenes(index.sources):
        assert_objects_match(scene.objects, OBJECTS)
    assert not any(index.get_split(name).issues for name in index.sources)
    assert index.get_scenes("train")


def test_dataset_index_unusual_file_names_are_paired(tmp_path):
    names = ["my scene", "été", "a.b.c", "x__y__1", "船", "[1]*"]
    for name, suffix in zip(names, (".PNG", ".Jpeg", ".tif", ".bmp", ".webp", ".png"), strict=True):
        write_random_image(
            tmp_path / f"{unicodedata.normalize('NFD', name)}{suffix}", format="JPEG"
        )
        write_file(tmp_path / f"{name}.txt", label_files.format_yolo(OBJECTS))
    scenes = DatasetIndex(tmp_path).get_split_scenes(["."])
    assert len(scenes) == len(names)
    for scene in scenes:
        assert_objects_match(scene.objects, [(box, "0") for box, _ in OBJECTS])


def test_dataset_index_skipped_files_are_reported(tmp_path):
    write_layout(
        tmp_path, "train/a.png train/a.xml train/a.txt train/b.png train/b.xml train/c.png"
    )
    write_layout(tmp_path, "train/orphan.xml train/d.png more/images/e.png more/labels/e.txt")
    write_file(tmp_path / "train/d.xml", "<metadata/>")
    index = DatasetIndex(tmp_path)
    index.get_scenes("train")
    kinds = [(issue.kind, issue.file.name) for issue in index.get_issues("train")]
    assert sorted(kinds) == [
        *(("image without label", "c.png"), ("image without label", "d.png")),
        *(("label without image", "orphan.xml"), ("second label file", "a.txt")),
        ("unknown format", "d.xml"),
    ]
    assert f"Not using {tmp_path / 'more'}" in " ".join(index.notes)


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        ("voc", "JPEGImages/c.png"),
        ("coco, one directory", "images/c.png"),
        ("common labels", "Annotations/c.xml"),
        ("split directories", "day2/c.png"),
        ("yolo", "labels/test/c.txt"),
        ("yolo", "images/cover.png"),
        ("split directories", "test_images/c.png"),
    ],
)
def test_dataset_index_files_outside_splits_are_reported(tmp_path, layout, extra):
    write_layout(tmp_path, f"{LAYOUTS[layout][0]} {extra}")
    index = DatasetIndex(tmp_path)
    index.get_scenes("train")
    assert f"in no split (1): {tmp_path / extra}" in index.notes[0]


def test_dataset_index_labels_of_other_split_are_not_used(tmp_path):
    write_layout(tmp_path, "images/train/1.png images/test/1.png labels/train/1.txt")
    (scene,) = DatasetIndex(tmp_path).get_split_scenes(["test"])
    assert scene.objects is None


def test_dataset_index_unread_coco_file_is_reported(tmp_path):
    write_layout(
        tmp_path, "train/a.png annotations/cars_train.json=a annotations/ships_train.json=a"
    )
    assert (
        "cars_train.json, not ships_train.json"
        in DatasetIndex(tmp_path).get_split("train").notes[0]
    )


def test_dataset_index_explicit_yaml_file_provides_class_names(tmp_path):
    label_files.write_labeled_image(tmp_path, "yolo")
    write_file(tmp_path / "data.yaml", "names: [car]")
    assert DatasetIndex(
        write_file(tmp_path / "custom.yaml", "names: [boat]")
    ).discover_classes() == ("boat",)


def test_dataset_index_class_list_search_stops_at_root(tmp_path):
    write_file(tmp_path / "data.yaml", "names: [unrelated]")
    write_random_image(tmp_path / "set/images/day/1/a.png")
    write_file(tmp_path / "set/labels/day/1/a.txt", label_files.format_yolo(OBJECTS))
    assert DatasetIndex(tmp_path / "set").discover_classes() == ("0",)
    write_file(tmp_path / "set/ships.yml", "names: [ship]")
    assert DatasetIndex(tmp_path / "set").discover_classes() == ("ship",)


def test_dataset_index_symlink_cycle_is_skipped_and_broken_link_raises(tmp_path):
    write_layout(tmp_path, "images/a.png labels/a.txt")
    (tmp_path / "images/again").symlink_to(tmp_path / "images")
    assert len(DatasetIndex(tmp_path).get_split_scenes(["."])) == 1
    (tmp_path / "labels/a.txt").unlink()
    (tmp_path / "labels/a.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=r"a\.txt: cannot read the file"):
        DatasetIndex(tmp_path).get_split_scenes(["."])


def test_read_scenes_without_images_reads_labels(tmp_path):
    write_layout(tmp_path, "train/labelTxt/a.txt val/labelTxt/b.txt val/labelTxt/c__1__0___0.txt")
    write_unrelated_files(tmp_path)
    for directory in (tmp_path, tmp_path / "val", tmp_path / "val/labelTxt"):
        scenes = read_scenes(directory)
        assert [(s.name, s.image) for s in scenes] == [("b", None), ("c__1__0___0", None)]
    write_file(tmp_path / "yolo/a.txt", label_files.format_yolo(OBJECTS))
    with pytest.raises(UserError, match="need the image"):
        read_scenes(tmp_path / "yolo")
