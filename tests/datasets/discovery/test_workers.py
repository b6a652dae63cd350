"""Reading a dataset in worker processes."""

import json
import os

import pytest

from s2anet.cli import main
from s2anet.utils import parallel
from tests.support.label_files import write_file, write_random_image

VALID_LINE = "5 5 25 5 25 15 5 15 ship 0\n"
INVALID_LINES = {
    "bow tie": "5 5 25 15 25 5 5 15 ship 0\n",
    "no area": "5 5 25 5 25 5 5 5 ship 0\n",
    "outside the image": "-9 -1 -1 -9 -8 -20 -20 -8 ship 0\n",
    "repeated label": VALID_LINE,
    "unreadable label": "5 5 25 5 25 x 5 15 ship 0\n",
}
ENCLOSING_LINE = "-5 -5 90 -5 90 90 -5 90 ship 0\n"


@pytest.fixture(autouse=True)
def low_parallel_threshold(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_PARALLEL_ITEMS", 2)
    monkeypatch.setattr(parallel, "CHUNK_SIZE", 2)


def attach_pid(item):
    return item, os.getpid()


def test_map_in_workers_returns_ordered_results_from_other_processes():
    items, pids = zip(*parallel.map_in_workers(attach_pid, range(9), 2), strict=True)
    assert items == tuple(range(9))
    assert os.getpid() not in pids


def test_check_with_workers_matches_single_process(tmp_path, capsys):
    data = tmp_path / "data"
    for index, line in enumerate([*INVALID_LINES.values(), ENCLOSING_LINE, "", ""]):
        write_random_image(data / f"train/images/{index}.png", (40, 30))
        write_file(data / f"train/labelTxt/{index}.txt", VALID_LINE + line)
    write_file(data / "train/images/6.png", b"no image")
    write_file(data / "train/labelTxt/7.xml", "<annotation>")
    reports, outputs = [], []
    for worker_count in (1, 3):
        file = tmp_path / f"{worker_count}.json"
        assert main(["check", str(data), f"--workers={worker_count}", f"--json={file}"])
        reports.append(json.loads(file.read_text()))
        lines = capsys.readouterr().out.splitlines()
        outputs.append([line for line in lines if not line.startswith("Reading")])
    assert reports[0] == reports[1]
    assert outputs[0] == outputs[1]
    kinds = [issue["kind"] for issue in reports[1]["problems"] if issue["file"]]
    assert sorted(kinds) == sorted([*INVALID_LINES, "unreadable image", "second label file"])
