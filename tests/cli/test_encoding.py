"""The --encoding and --detections-encoding flags."""

import json
from pathlib import Path

import pytest

from tests.support.label_files import write_labeled_image
from tests.support.scenes import write_scenes

CHINESE_NAME = "飞机"


@pytest.fixture
def gbk_dataset(s2anet):
    write_scenes(Path("data"), 2)
    for file in Path("data/labelTxt").iterdir():
        file.write_bytes(file.read_text().replace("ship", CHINESE_NAME).encode("gbk"))


def test_convert_and_check_gbk_labels_require_encoding_flag(s2anet, gbk_dataset):
    status, output = s2anet("convert", "data", "yolo", "--to", "yolo")
    assert status == 1 and "line 1" in output and "--encoding" in output
    assert "unknown text encoding 'gkb'" in s2anet("check", "data", "--encoding", "gkb")[1]
    assert s2anet("convert", "data", "yolo", "--to", "yolo", "--encoding", "gbk")[0] == 0
    data_yaml = Path("yolo/data.yaml")
    data_yaml.write_bytes(data_yaml.read_text().encode("gbk"))
    for directory in ("data", "yolo"):
        status, output = s2anet("check", directory, "--encoding", "gbk")
        assert status == 0 and CHINESE_NAME in output


def test_train_with_encoding_flag_stores_it_and_writes_utf8(s2anet, gbk_dataset, config):
    flags = "--data", "data", "--encoding", "gbk", "--work-dir", "run"
    assert s2anet("train", config, *flags)[0] == 0
    assert s2anet("test", "run/last.pth", "--work-dir", "t")[0] == 0
    paths = "--labels", "data", "--detections", "t/detections", "--json", "s.json"
    assert s2anet("eval", *paths, "--encoding", "gbk")[0] == 0
    assert list(json.loads(Path("s.json").read_text())["classes"]) == [CHINESE_NAME]


def test_check_undeclared_gbk_xml_requires_encoding_flag(s2anet):
    path = write_labeled_image(Path("data"), "rolabelimg", [((40, 30, 30, 10, 0), CHINESE_NAME)])
    path.write_bytes(path.read_bytes().decode().encode("gbk"))
    status, output = s2anet("check", "data")
    assert status == 1 and "a.xml, line 2" in output and "--encoding" in output
    status, output = s2anet("check", "data", "--encoding", "gbk")
    assert status == 0 and CHINESE_NAME in output


def test_eval_gbk_detections_require_detections_encoding_flag(s2anet):
    write_scenes(Path("data"), 1)
    (labels,) = Path("data/labelTxt").iterdir()
    labels = labels.rename(labels.with_stem(CHINESE_NAME))
    corners = " ".join(labels.read_text().split()[:8])
    Path("Task1_ship.txt").write_bytes(f"{CHINESE_NAME} 0.9 {corners}\n".encode("gbk"))
    command = "eval", "--labels", "data/labelTxt", "--detections", "Task1_ship.txt"
    assert "--detections-encoding" in s2anet(*command)[1]
    status, output = s2anet(*command, "--detections-encoding", "gbk")
    assert status == 0 and "1.0000" in output
