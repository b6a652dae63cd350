"""Runs the tutorial and the contributing guide's example as they are written."""

import json
import re
import shlex
from pathlib import Path
from types import ModuleType

import pytest

from s2anet.cli import main
from s2anet.datasets.annotations import formats
from tests.support.label_files import read_single_scene, write_file, write_random_image
from tests.support.paths import REPOSITORY_ROOT


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.S)


def test_tutorial_commands_detect_the_scenes_objects(tmp_path, monkeypatch):
    pyogrio = pytest.importorskip("pyogrio")
    monkeypatch.chdir(tmp_path)
    # A fixed number of steps keeps the result deterministic, and no weights are downloaded.
    overrides = (
        "--epochs 12 --cfg-options model.backbone.init_cfg=None model.backbone.norm_eval=False"
    )
    for command in read_code_blocks("docs/tutorial.md", "sh"):
        assert main(shlex.split(command.replace("--minutes 3", overrides))[1:]) == 0, command
    (program,) = read_code_blocks("docs/tutorial.md", "python")
    exec(program, names := {})
    detections = names["detections"]
    assert pyogrio.read_info("detections.gpkg")["features"] == len(detections)
    # Each scene has about 280 objects of three classes.
    assert 100 < len(detections) < 600 and len(set(detections.names)) == 3
    assert json.loads(Path("scores/metrics.json").read_text())["mAP"] > 0.3
    for path in "overlays/west.png", "scores/report.html", "east.png", "prelabels/annotations.xml":
        assert Path(path).is_file()


def test_contributing_example_reads_its_format(tmp_path, monkeypatch):
    module = ModuleType("boxer")
    exec(read_code_blocks("CONTRIBUTING.md", "python")[0], vars(module))
    monkeypatch.setattr(formats, "READERS", [module, *formats.READERS])
    write_random_image(tmp_path / "a.png")
    (sample,) = read_code_blocks("CONTRIBUTING.md", "json")
    write_file(tmp_path / "a.json", sample)
    corners = json.loads(sample)["objects"][0]["corners"]
    assert read_single_scene(tmp_path).objects.polygons.ravel().tolist() == corners
