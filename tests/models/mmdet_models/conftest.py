"""Fixtures for tests that run mmdet's own models."""

import json
import os

import pytest

from tests.support.engine_fixtures import fast_runs as fast_runs
from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenes import write_scene


@pytest.fixture
def coco(tmp_path, monkeypatch, fast_runs):
    """A COCO dataset at data/mine in the working directory: two images with ships, one empty."""
    root = tmp_path / "data/mine"
    boxes = [[(10, 8, 40, 20), (50, 30, 16, 30)], [(4, 4, 88, 56)], []]
    images, annotations = [], []
    for image, ships in enumerate(boxes):
        scene_objects = [((x + w / 2, y + h / 2, w, h, 0), "ship") for x, y, w, h in ships]
        write_scene(root, str(image), objects=scene_objects, labels=None)
        images.append(dict(id=image, file_name=f"{image}.png", width=96, height=64))
        annotations += [dict(image_id=image, bbox=box, area=box[2] * box[3]) for box in ships]
    annotations = [
        item | dict(id=n + 1, category_id=1, iscrowd=0) for n, item in enumerate(annotations)
    ]
    content = dict(images=images, annotations=annotations, categories=[dict(id=1, name="ship")])
    for split in ("train", "val"):
        (root / f"{split}.json").write_text(json.dumps(content))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def startup_hook_env(tmp_path):
    """Environment variables under which Python runs this checkout's startup hook."""
    line = f"import site; site.addpackage({str(REPOSITORY_ROOT)!r}, 's2anet_mmcv.pth', None)"
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(line)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(REPOSITORY_ROOT)])
    }
