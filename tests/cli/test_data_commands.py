"""Tests of `s2anet check`, `convert` and `split`."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from s2anet.datasets.discovery.dataset_index import DatasetIndex
from tests.support import label_files
from tests.support.label_files import write_file, write_random_image
from tests.support.scenes import (
    compute_pixel_iou,
    format_label_line,
    get_corners,
    write_scene,
    write_scenes,
)

NAMES = ["ship", "Small Car", "船", "Boeing 737", "no", "7", "a: b"]


def run_check(s2anet, *arguments):
    status, output = s2anet("check", *arguments, "--json", "report.json")
    return status, output, json.loads(Path("report.json").read_text())


def get_issue_locations(report):
    return {(p["kind"], p["file"] and Path(p["file"]).name, p["line"]) for p in report["problems"]}


def test_check_reports_counts_and_draws_labels(s2anet, dota):
    status, output, report = run_check(s2anet, dota, "--draw", "drawn")
    assert status == 0 and "can be trained on" in output
    assert (report["format"], report["images"], report["objects"]) == ("dota", 9, 7)
    assert report["classes"] == {"plane": 1, "ship": 6} and report["problems"] == []
    histograms = {
        key: {k: n for k, n in bins.items() if n} for key, bins in report["histograms"].items()
    }
    assert histograms == {
        "size": {"16-32": 7},
        "aspect": {"2-3": 7},
        "angle": {"0-15": 2, "15-30": 2, "30-45": 2, "45-60": 1},
    }
    assert len(list(Path("drawn").glob("*/*"))) == 9
    assert "median 96 x 64, largest 400 x 200" in output and "tiling.max_whole=400" in output
    assert report["sizes"]["objects"]["smallest"] == 40


def test_check_draw_neither_overwrites_nor_adds_images(s2anet):
    label_files.write_labeled_image(Path("data"), "hrsc")
    for _ in range(2):
        assert s2anet("check", "data", "--draw", "data/drawn")[0] == 0
    assert Path("data/drawn/a.png").exists()
    assert "choose a new directory" in s2anet("check", "data", "--draw", "data")[1]


@pytest.mark.parametrize("label_format", ["yolo", "coco", "labelme"])
def test_check_output_on_input_file_is_rejected(s2anet, label_format):
    label_files.write_labeled_image(Path("data"), label_format)
    Path("store").mkdir()
    Path("data/a.png").symlink_to(Path("data/a.png").rename("store/a.png").absolute())
    before = {path: path.read_bytes() for path in Path("data").iterdir()}
    for arguments in (["--draw", "store"], *(["--json", path] for path in before)):
        status, output = s2anet("check", "data", *arguments)
        assert status == 1 and "would be overwritten" in output
    assert before == {path: path.read_bytes() for path in before}
    assert [s2anet("check", "data", "--json", "data/report.json")[0] for _ in "12"] == [0, 0]


def test_check_warnings_are_reported_with_status_zero(s2anet):
    data, box = Path("data"), (40, 30, 40, 14, 0)
    write_scenes(data / "train", 2)
    write_scenes(data / "val", 1)
    (data / "test/images").mkdir(parents=True)
    lines = [
        "gsd:1",
        format_label_line(box),
        "1 1 5 1 9 1 7 1 ship",
        "10 10 40 30 40 10 10 30 Ship",
    ]
    lines += [format_label_line((500, 30, 40, 14, 0)), format_label_line(box)]
    write_file(data / "train/labelTxt/train0.txt", "\n".join(lines))
    write_file(data / "train/labelTxt/lost.txt", format_label_line(box))
    write_file(data / "val/images/copy.png", (data / "train/images/train1.png").read_bytes())
    status, output, report = run_check(s2anet, data)
    assert status == 0 and report["classes"] == {"ship": 5}
    assert "7 objects read, 4 kept, 3 dropped" in output
    assert get_issue_locations(report) == {
        *(("no area", "train0.txt", 3), ("bow tie", "train0.txt", 4)),
        *(("outside the image", "train0.txt", 5), ("repeated label", "train0.txt", 6)),
        *(("label without image", "lost.txt", None), ("image without label", "copy.png", None)),
        *(("shared between splits", "copy.png", None), ("class spelling", None, None)),
    }


def test_check_unscorable_data_warns(s2anet):
    exif = Image.Exif()
    exif[0x0112] = 3
    write_random_image(Path("data/train/a__0__0___0.jpg"), exif=exif)
    write_file(Path("data/train/a__0__0___0.txt"), label_files.format_dota(label_files.OBJECTS))
    label_files.write_labeled_image(Path("data/val"), "dota", [((40, 30, 30, 10, 0), "ships")])
    status, output, report = run_check(s2anet, "data")
    assert status == 0 and "for 'ships'" in output
    assert get_issue_locations(report) == {
        ("turned image", "a__0__0___0.jpg", None),
        ("class not trained", None, None),
        ("similar classes", None, None),
    }


def test_check_errors_are_all_reported(s2anet):
    data = Path("data")
    write_scenes(data, 3)
    write_file(data / "labelTxt/data0.txt", "1 2 3\n\n[red]4 5 6\n")
    write_file(data / "images/data1.png", (data / "images/data1.png").read_bytes()[:100])
    write_random_image(data / "images/data2.jpg")
    status, output, report = run_check(s2anet, data, "--draw", "drawn")
    assert status == 1 and "cannot be trained on: 4 errors" in output and "[red]4" in output
    assert get_issue_locations(report) == {
        *(("unreadable label", "data0.txt", 1), ("unreadable label", "data0.txt", 3)),
        *(("unreadable image", "data1.png", None), ("same name", "data2.png", None)),
    }


@pytest.mark.parametrize(
    ("objects", "cause"),
    [([], "contain no objects"), ([((9, 9, 9, 5, 0), "ship", 1)], "difficult")],
)
def test_check_no_trainable_objects_fails(s2anet, objects, cause):
    write_scene(Path("data"), "a", objects=objects)
    status, output, _ = run_check(s2anet, "data")
    assert status == 1 and cause in output


@pytest.mark.parametrize(
    ("sides", "hint"), [((8, 5), "tiling.scales=[4]"), ((90, 5), "CenterAssigner")]
)
def test_check_small_or_thin_objects_suggests_settings(s2anet, sides, hint):
    write_scene(Path("data"), "a", objects=[((48, 30, *sides, 0.2), "ship")])
    status, _, report = run_check(s2anet, "data")
    (issue,) = report["problems"]
    assert status == 0 and "100% of ship" in issue["message"] and hint in issue["message"]


def test_check_damaged_jpeg_fails_and_padded_jpeg_warns(s2anet):
    for name, start, zeros in (("short", 1000, 10), ("padded", -2, 500)):
        content = write_random_image(image := Path(f"data/{name}.jpg")).read_bytes()
        write_file(image, content[:start] + bytes(zeros) + content[-2:])
        write_file(image.with_suffix(".txt"), format_label_line((40, 30, 40, 14, 0)))
    status, _, report = run_check(s2anet, "data")
    assert status == 1 and report["objects"] == 1
    assert get_issue_locations(report) == {
        ("unreadable image", "short.jpg", None),
        ("doubtful image", "padded.jpg", None),
    }


def test_data_commands_video_input_is_identified(s2anet):
    write_file(Path("data/images/flight.MP4"), b"\0\0\0\x18ftypmp42")
    for arguments in (
        ["check", "data"],
        ["check", "data/images/flight.MP4"],
        ["split", "data", "b"],
    ):
        status, output = s2anet(*arguments)
        assert status == 1 and "flight.MP4 is a video; save its frames" in output


def test_data_commands_do_not_import_torch(dota, tmp_path):
    runs = [
        ["check", dota, "--draw", "a"],
        ["convert", dota, "b", "--to=coco"],
        ["split", dota, "c"],
    ]
    script = (
        "import sys; from s2anet.cli import main\n"
        f"assert not any(map(main, {[list(map(str, run)) for run in runs]}))\n"
        "assert not {'torch', 'mmengine'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize("seed", range(4))
def test_convert_round_trip_preserves_labels(s2anet, seed):
    rng = np.random.default_rng(seed)
    splits = ["train", "val"] if seed else ["."]
    for split in splits:
        for name in ("a b.JPG", "é.1.png", "empty.bmp", "bare.png"):
            image = write_random_image(
                Path("0", split, "images", name), rng.integers(60, 99, 2).tolist()
            )
            objects = (
                label_files.make_random_objects(rng, NAMES)
                if "." in image.stem or " " in name
                else []
            )
            lines = "".join(f"{format_label_line(*item, rng.integers(3))}\n" for item in objects)
            if name != "bare.png":
                write_file(Path("0", split, "labelTxt", f"{image.stem}.txt"), lines)
    original = DatasetIndex("0").get_split_scenes(splits)
    for step, label_format in enumerate(rng.permutation(["dota", "yolo", "coco"]), start=1):
        assert s2anet("convert", step - 1, step, "--to", label_format)[0] == 0
        dataset = DatasetIndex(str(step))
        assert list(dataset.sources) == splits and list(dataset.get_split(splits[0]).formats) == [
            label_format
        ]
        for before, after in zip(original, dataset.get_split_scenes(splits), strict=True):
            assert before.image.read_bytes() == after.image.read_bytes()
            assert (before.objects is None) == (after.objects is None)
            if before.objects is not None:
                assert after.objects.names.tolist() == before.objects.names.tolist()
                assert after.objects.difficulty.tolist() == before.objects.difficulty.tolist()
                np.testing.assert_allclose(
                    after.objects.polygons, before.objects.polygons, atol=1e-6
                )


@pytest.mark.parametrize("names", [["zebra", "unused", "car", "spare"], None])
def test_convert_preserves_class_indices(s2anet, names):
    write_random_image(Path("a/images/a.png"))
    lines = "2 0 0 0.5 0 0.5 0.5 0 0.5\n0 0 0 1 0 1 1 0 1\n"
    write_file(Path("a/labels/a.txt"), lines)
    if names:
        write_file(Path("a/data.yaml"), f"names: {names}")
    assert s2anet("convert", "a", "b", "--to", "coco")[0] == 0
    assert s2anet("convert", "b", "c", "--to", "yolo")[0] == 0
    assert Path("c/labels/a.txt").read_text() == lines
    output_names = yaml.safe_load(Path("c/data.yaml").read_text())["names"]
    assert output_names == dict(enumerate(names or "012"))


def test_convert_output_matches_yolo_and_coco_formats(s2anet):
    write_scene(
        Path("data"), "a", objects=[((48, 32, 48, 16, 0), "ship"), ((9, 9, 9, 9, 0), "car")]
    )
    _, output = s2anet("convert", "data", "yolo", "--to", "yolo", "--classes", "SHIP")
    assert "2 objects read, 1 kept, 1 dropped (class not selected: 1)" in output
    assert (
        Path("yolo/labels/a.txt").read_text() == "0 0.75 0.375 0.75 0.625 0.25 0.625 0.25 0.375\n"
    )
    assert Path("yolo/data.yaml").read_text() == "train: images\nval: images\nnames:\n  0: ship\n"
    s2anet("convert", "yolo/data.yaml", "coco", "--to", "coco")
    coco = COCO("coco/annotations.json")
    (ship,) = coco.loadAnns(coco.getAnnIds())
    assert ship["bbox"] == [24, 24, 48, 16] and coco.annToMask(ship).sum() == ship["area"] == 768
    assert Path("coco", coco.imgs[ship["image_id"]]["file_name"]).exists()


@pytest.mark.parametrize("command", [["convert", "--to", "dota"], ["split"]])
def test_rewriting_commands_existing_output_is_rejected(s2anet, command):
    write_scenes(Path("all/data"), 1)
    Path("link").symlink_to("all/data")
    before = sorted(Path("all").rglob("*"))
    for out in ("all/data", "all/data/new", "link", "all", "all/data/images/data0.png"):
        status, output = s2anet(*command, "all/data", out)
        assert status == 1 and "refusing" in output
    assert sorted(Path("all").rglob("*")) == before


def test_convert_to_dota_class_name_with_comma_is_rejected(s2anet):
    label_files.write_labeled_image(Path("data"), "labelme", [((9, 9, 9, 9, 0), "car, red")])
    status, output = s2anet("convert", "data", "out", "--to", "dota")
    assert status == 1 and "'car, red'" in output


def test_split_colliding_class_names_are_rejected(s2anet):
    label_files.write_labeled_image(
        Path("data"), "dota", [((9, 9, 9, 9, 0), name) for name in ("a b", "a-b")]
    )
    status, output = s2anet("split", "data", "out")
    assert status == 1 and "both be written as 'a-b'" in output


def test_split_failure_leaves_no_partial_output(s2anet):
    write_scenes(Path("data"), 2)
    write_file(Path("data/images/data1.png"), Path("data/images/data1.png").read_bytes()[:100])
    assert s2anet("split", "data", "out")[0] == 1 and not list(Path("out").iterdir())


def test_split_output_matches_mmrotate_tiles(s2anet):
    complete, truncated = (30, 20, 30, 12, 0.5), (56, 40, 24, 8, 0)
    write_scene(Path("data"), "P", (112, 50), [(complete, "storage tank"), (truncated, "ship")])
    assert s2anet("split", "data", "out", "--size", 64, "--overlap", 16, "--scales", 1, 0.5)[0] == 0
    expected = {"P__64__0___0": ["storage-tank 0", "ship 2"], "P__64__48___0": ["ship 2"]}
    expected["P__128__0___0"] = ["storage-tank 0", "ship 0"]
    assert {path.stem for path in Path("out/images").iterdir()} == set(expected)
    for name, objects in expected.items():
        side, x = map(int, name.split("__")[1:3])
        lines = Path(f"out/annfiles/{name}.txt").read_text().splitlines()
        rows = [line.split(" ", 8) for line in lines]
        assert [row[8] for row in rows] == objects
        np.testing.assert_allclose(
            np.float64(rows[-1][:8]), (get_corners(truncated) - (x, 0)).ravel()
        )
        tile = cv2.imread(f"out/images/{name}.png")
        assert tile.shape == (side, side, 3) and tile[-1, 0].tolist() == [104, 116, 124]
        assert (
            compute_pixel_iou(tile, [(box[0] - x, *box[1:]) for box in (complete, truncated)]) == 1
        )
    (scene,) = DatasetIndex("out").get_scenes("test")
    assert sorted(scene.objects.names) == ["ship", "storage-tank"]
