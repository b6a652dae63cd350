"""Tests of `s2anet check --model`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats.dota import read_labels, write_labels
from tests.compatibility.shapes import write_split
from tests.support.paths import RELEASE_FIXTURES

MODEL = RELEASE_FIXTURES / "0.1.0/model.pth"


def test_check_model_ranks_injected_errors_first(s2anet, tmp_path):
    write_split(tmp_path / "<data>", [(96, 96)] * 12, seed=3)
    files = sorted(tmp_path.glob("<data>/labelTxt/*"))
    first, second, third = map(read_labels, files[:3])
    write_labels(files[0], first[1:])
    names = second.names.astype("U5")
    names[2] = "ship" if names[2] == "plane" else "plane"
    write_labels(files[1], replace(second, names=names))
    center = third.polygons[3].mean(axis=0)
    third.polygons[3] = center + (third.polygons[3] - center) @ np.array([[0, 1], [-1, 0]])
    write_labels(files[2], third)

    status, _ = s2anet("check", "<data>", "--model", MODEL, "--json=a.json", "--report=a.html")
    errors = json.loads(Path("a.json").read_text())["mistakes"]
    assert status == 0 and {item["kind"]: Path(item["label"]).name for item in errors[:3]} == {
        "missing": files[0].name,
        "wrong_class": f"{files[1].name}, line 3",
        "turned": f"{files[2].name}, line 4",
    }
    page = Path("a.html").read_text()
    assert page.count("<figure>") == len(errors) and "<data>" not in page
