"""Tests of the components of the GPU bundle. Building a full bundle takes minutes."""

import importlib
import os
import sys
import time
import zipfile
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenes import write_scenes


@pytest.fixture
def import_tool(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "tools")
    return lambda name: importlib.import_module(f"gpu_bundle.{name}")


def write_wheel(directory, name, *requirements):
    directory.mkdir(exist_ok=True)
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: 1"]
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        lines = [*metadata, *(f"Requires-Dist: {requirement}" for requirement in requirements), ""]
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return Path(wheel.filename)


@pytest.mark.parametrize(
    "listing",
    [
        "Package  Version\n-------  -------\nTorch    2.11\nopencv_python_headless 4.9\n",
        "\ufefftorch==2.11+cu130\r\n\r\n# a comment\r\nopencv-contrib-python @ file:///x.whl\r\n",
    ],
)
def test_download_missing_skips_installed_packages(import_tool, tmp_path, monkeypatch, listing):
    index, wheels = tmp_path / "index", tmp_path / "wheels"
    write_wheel(index, "direct", "indirect", "old; python_version < '3.12'", "more; extra == 'a'")
    write_wheel(index, "indirect", "direct", "opencv-python")
    write_wheel(index, "tester")
    project_wheel = write_wheel(wheels, "project", "torch>=2", "direct>=1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    (tmp_path / "pip.txt").write_bytes(listing.encode())
    installed = import_tool("wheels").read_installed_packages(tmp_path / "pip.txt")
    import_tool("wheels").download_missing(project_wheel, ["tester"], installed, "3.12")
    names = sorted(path.name.partition("-")[0] for path in wheels.iterdir())
    assert names == ["direct", "indirect", "project", "tester"]


def test_copy_subset_fills_budget_and_keeps_labels(import_tool, tmp_path):
    prepare, data, copy = import_tool("prepare"), tmp_path / "data", tmp_path / "copy"
    write_scenes(data / "train", 20)
    write_scenes(data / "val", 10)
    max_bytes = prepare._measure_size(data) // 2
    prepare._copy_subset(prepare._list_labeled_images(data), data, copy, max_bytes)
    assert 0.8 * max_bytes < prepare._measure_size(copy) <= max_bytes
    for split in ("train", "val"):
        images, labels = (sorted((copy / split / k).iterdir()) for k in ("images", "labelTxt"))
        assert len(images) > 3 and [path.stem for path in images] == [path.stem for path in labels]


def test_prepare_bundle_invalid_arguments_exit_before_building(import_tool, tmp_path):
    prepare = import_tool("prepare").prepare_bundle
    with pytest.raises(SystemExit, match="already exists"):
        prepare(tmp_path, tmp_path, None, "3.12")
    write_scenes(tmp_path / "train", 1)
    with pytest.raises(SystemExit, match="val must contain images/ and labelTxt/"):
        prepare(tmp_path / "new", tmp_path, None, "3.12")
    write_scenes(tmp_path / "val", 1)
    (tmp_path / "pip.txt").write_text("numpy 2")
    with pytest.raises(SystemExit, match=r"pip\.txt does not list torch"):
        prepare(tmp_path / "new", tmp_path, tmp_path / "pip.txt", "3.12")


def test_report_distinguishes_passed_failed_and_timed_out_steps(import_tool, tmp_path):
    check = import_tool("check")
    programs = "print('fine')", "raise SystemExit('broken')", "import time; time.sleep(600)"
    steps = [check.Step(f"Step {k}", [sys.executable, "-c", p]) for k, p in enumerate(programs)]
    for step, seconds in zip(steps, (600, 600, 0), strict=True):
        step.run(dict(os.environ), time.monotonic() + seconds)
    check.write_report(tmp_path / "report.md", "a GPU", steps, [])
    report = (tmp_path / "report.md").read_text()
    rows = "| Step 0 | passed |", "| Step 1 | FAILED |", "| Step 2 | TIMED OUT |"
    assert all(row in report for row in rows) and "\n    broken\n" in report
