"""The formats of labeling tools and public datasets, with the variants that real files have."""

import json
import shutil

import numpy as np
import pytest
import shapely

from s2anet.cli import main
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.errors import UserError
from tests.support.label_files import (
    OBJECTS,
    assert_objects_match,
    format_coco,
    format_hrsc,
    format_yolo,
    make_voc_formatter,
    read_single_scene,
    write_file,
    write_random_image,
)

SUPPORTED_CASES = (
    *("rsdd", "cvat-xml", "label-studio", "geojson", "soda-a", "fair1m", "dronevehicle"),
    *("yolo-polygon", "voc-corners", "ucas-aod"),
)
SQUARE = "0 .1 .1 .5 .1 .5 .5 .1 .5"
BOX = '<box label="{}" xtl="10" ytl="20" xbr="30" ybr="26" {}/>'


def read_splits(root, **options):
    index = DatasetIndex(root, **options)
    return {name: index.get_split_scenes([name]) for name in index.sources}


def list_scene_names(root):
    return {name: [scene.name for scene in scenes] for name, scenes in read_splits(root).items()}


@pytest.mark.parametrize("case", SUPPORTED_CASES)
def test_public_format_sample_matches_expected_objects(shared, case):
    cases = shared / "data/label_cases"
    expected = json.loads((cases / f"{case}.expected.json").read_text())
    scenes = [scene for split in read_splits(cases / case).values() for scene in split]
    assert {scene.name for scene in scenes} == set(expected)
    for scene in scenes:
        assert scene.objects.names.tolist() == [item["class"] for item in expected[scene.name]]
        actual = shapely.polygons(scene.objects.polygons)
        corners = [np.reshape(item["polygon"], (4, 2)) for item in expected[scene.name]]
        assert shapely.hausdorff_distance(actual, shapely.polygons(corners)).max() < 0.01


@pytest.mark.parametrize("case", ["vedai", "airbus-rle", "icdar15", "coco-bbox5"])
def test_unsupported_format_fails_convert_and_check(shared, case, tmp_path):
    data = str(shared / "data/label_cases" / case)
    assert main(["convert", data, str(tmp_path / "out"), "--to=dota"]) == main(["check", data]) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", ["a.json", "all.json", "a.xml", "labels.csv"])
def test_convert_unrecognized_label_file_reports_its_name(tmp_path, file, capsys):
    write_random_image(tmp_path / "data/a.png")
    write_file(tmp_path / "data" / file, "<boxes/>" if file.endswith("xml") else '{"boxes": [1]}')
    assert main(["convert", str(tmp_path / "data"), str(tmp_path / "out"), "--to=yolo"]) == 1
    assert f"{file}: it may contain labels" in capsys.readouterr().err


def test_robndbox_ambiguous_convention_requires_label_format(tmp_path):
    write_random_image(tmp_path / "a.png")
    format_objects = make_voc_formatter("robndbox", ("cx", "cy", "h", "w", "angle"), tuple)
    write_file(tmp_path / "a.xml", format_objects(OBJECTS))
    with pytest.raises(UserError, match=r"a\.xml: .*--label-format voc or --label-format rsdd"):
        read_single_scene(tmp_path)
    assert_objects_match(read_splits(tmp_path, label_format="rsdd")["."][0].objects, OBJECTS)
    swapped = [((x, y, h, w, angle), name) for (x, y, w, h, angle), name in OBJECTS]
    assert_objects_match(read_splits(tmp_path, label_format="voc")["."][0].objects, swapped)


def test_cvat_project_subsets_become_splits(tmp_path):
    shapes = {
        "Train": BOX.format("ship", 'rotation="90"') + '<tag label="fog"/><points label="x"/>',
        "Validation": '<ellipse label="tank" cx="40" cy="30" rx="8" ry="5"/>',
    }
    images = [f'<image name="a.png" subset="{name}">{xml}</image>' for name, xml in shapes.items()]
    write_file(tmp_path / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    for subset in shapes:
        write_random_image(tmp_path / "images" / subset / "a.png")
    index = DatasetIndex(tmp_path)
    (train,), (val,) = index.get_scenes("train"), index.get_scenes("val")
    assert_objects_match(train.objects, [((20, 23, 20, 6, np.pi / 2), "ship")])
    assert_objects_match(val.objects, [((40, 30, 16, 10, 0), "tank")])
    assert train.objects.headings == pytest.approx([0], abs=1e-9)
    assert train.dropped == {"no area": 1}
    assert not any("in no split" in note for note in index.notes)


def test_cvat_video_tracks_are_rejected(tmp_path):
    write_random_image(tmp_path / "images/a.png")
    write_file(tmp_path / "annotations.xml", "<annotations>\n<track/></annotations>")
    with pytest.raises(UserError, match="line 2: video tracks are not supported"):
        read_single_scene(tmp_path)


def test_label_studio_task_variants_are_parsed(tmp_path):
    def make_result(result_type, key="a", **value):
        return {
            "id": key,
            "type": result_type,
            "value": value,
            "original_width": 96,
            "original_height": 64,
        }

    def make_task(link, *annotations):
        return {"data": {"note": "hello", "photo": link}, "annotations": list(annotations)}

    box = {"x": 25, "y": 25, "width": 25, "height": 25, "rotation": 90}
    outline = {"points": [[0, 0], [50, 0], [50, 50], [0, 50]], "polygonlabels": ["pier"]}
    results = [
        make_result("rectangle", **box),
        make_result("labels", labels=["ship"], **box),
        make_result("polygonlabels", "b", **outline),
        make_result("choices", "c", choices=["fog"]),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    tasks = [
        make_task("/data/upload/1/0123abcd-a.png", {"result": results}, {"was_cancelled": True}),
        make_task("/data/local-files/?d=day%201/b%20c.png", {"result": []}),
        make_task("s3://bucket/d.png", {"was_cancelled": True, "result": []}),
    ]
    write_file(tmp_path / "export.json", json.dumps(tasks))
    for name in "a", "b c", "d":
        write_random_image(tmp_path / f"images/{name}.png")
    a, b, d = DatasetIndex(tmp_path).get_split(".").files
    assert_objects_match(
        a.objects, [((16, 28, 24, 16, np.pi / 2), "ship"), ((24, 16, 48, 32, 0), "pier")]
    )
    assert (len(b.objects), d.objects) == (0, None)


def test_dronevehicle_infrared_split_drops_points_and_corrects_names(shared, tmp_path):
    root = shutil.copytree(shared / "data/label_cases/dronevehicle", tmp_path / "data")
    shutil.copytree(root / "train/trainimg", root / "train/trainimgr")
    text = (root / "train/trainlabel/00017.xml").read_text().replace(">car<", ">feright_car<")
    point = "<object><name>car</name><point><x>1</x><y>2</y></point></object></annotation>"
    write_file(root / "train/trainlabelr/00017.xml", text.replace("</annotation>", point))
    splits = read_splits(root)
    assert splits["train"][0].objects.names.tolist() == ["car", "truck", "bus"]
    (infrared,) = splits["train-infrared"]
    assert infrared.objects.names.tolist() == ["freight car", "truck", "bus"]
    assert infrared.image.parent.name == "trainimgr" and infrared.dropped == {"no area": 1}


def test_ucas_aod_duplicate_names_get_directory_prefix(tmp_path):
    for directory in "CAR", "PLANE":
        write_random_image(tmp_path / "data" / directory / "P1.png")
        write_file(
            tmp_path / "data" / directory / "P1.txt", "10 10 30 10 30 20 10 20 0 10 10 20 10"
        )
    assert main(["convert", str(tmp_path / "data"), str(tmp_path / "out"), "--to=dota"]) == 0
    names = {
        scene.name: scene.objects.names.tolist() for scene in read_splits(tmp_path / "out")["."]
    }
    assert names == {"CAR_P1": ["CAR"], "PLANE_P1": ["PLANE"]}


def test_soda_a_ignore_region_is_dropped(tmp_path):
    write_random_image(tmp_path / "a.png")
    items = [{"poly": [1, 1, 9, 1, 9, 5, 1, 5], "category_id": k} for k in (4, 9)]
    write_file(tmp_path / "a.json", json.dumps({"images": {}, "annotations": items}))
    scene = read_single_scene(tmp_path)
    assert (scene.objects.names.tolist(), scene.dropped) == (["ship"], {"ignore region": 1})


@pytest.mark.parametrize("side", range(4))
def test_hrsc_bow_point_sets_heading(tmp_path, side):
    write_random_image(tmp_path / "a.png")
    heading = 0.4 + side * np.pi / 2
    x, y = 40 + 5 * np.cos(heading + 0.2), 30 + 5 * np.sin(heading + 0.2)
    bow = f"<header_x>{x}</header_x><header_y>{y}</header_y></HRSC_Object>"
    write_file(tmp_path / "a.xml", format_hrsc(OBJECTS).replace("</HRSC_Object>", bow, 1))
    objects = read_single_scene(tmp_path).objects
    assert_objects_match(objects, OBJECTS)
    assert objects.headings == pytest.approx([heading, np.nan], nan_ok=True)


def test_coco_multiple_files_in_split_are_merged(tmp_path):
    for name in "ab":
        write_random_image(tmp_path / f"train/{name}.png")
    cars = [(OBJECTS[0][0], "car")]
    write_file(
        tmp_path / "annotations/cars_train.json", format_coco(cars, images=["a.png", "b.png"])
    )
    write_file(tmp_path / "annotations/ships_train.json", format_coco(OBJECTS, images=["a.png"]))
    a, b = read_splits(tmp_path)["train"]
    assert_objects_match(a.objects, cars + OBJECTS)
    assert_objects_match(b.objects, cars)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("train: images/x\nval: images/y", {"train": ["a", "b"], "val": ["c"]}),
        ("train: [images/y, images/x/deep]\nval: images/y", {"train": ["b", "c"], "val": ["c"]}),
        ("train: lists/some.txt\nvalidation: ../images/y", {"train": ["a", "c"], "val": ["c"]}),
    ],
)
def test_data_yaml_entries_define_splits(tmp_path, entries, expected):
    for name in "x/a", "x/deep/b", "y/c":
        write_random_image(tmp_path / f"set/images/{name}.png")
        write_file(tmp_path / f"set/labels/{name}.txt", SQUARE)
    write_file(
        tmp_path / "set/lists/some.txt", f"./../images/x/a.png\n{tmp_path}/set/images/y/c.png\n"
    )
    file = write_file(
        tmp_path / "configs/custom.yaml", f"path: {tmp_path / 'set'}\n{entries}\nnames: [ship]"
    )
    assert list_scene_names(file) == expected
    assert DatasetIndex(file).discover_classes() == ("ship",)


def test_yolo_image_without_label_file_is_background(tmp_path):
    for name in "train/a", "train/empty/a", "test/c":
        write_random_image(tmp_path / f"images/{name}.png")
    write_file(tmp_path / "labels/train/a.txt", format_yolo(OBJECTS))
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/train\nnames: [ship]")
    splits = read_splits(tmp_path)
    assert {scene.name: len(scene.objects) for scene in splits["train"]} == {
        "train_a": 2,
        "empty_a": 0,
    }
    assert splits["test"][0].objects is None


def test_yolo_polygon_becomes_min_area_rectangle(tmp_path):
    write_random_image(tmp_path / "a.png", (100, 100))
    write_file(tmp_path / "a.txt", "0 .1 .1 .3 .1 .5 .1 .5 .3 .3 .3 .1 .3")
    (polygon,) = read_single_scene(tmp_path).objects.polygons
    assert shapely.Polygon(polygon).hausdorff_distance(shapely.box(10, 10, 50, 30)) < 1e-6
