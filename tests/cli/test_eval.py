"""Tests of `s2anet eval`."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.scenes import get_corners, write_scene

SHIP, PLANE, BACKGROUND_BOX = (30, 30, 40, 14, 0.5), (75, 40, 20, 20, 0), (10, 55, 10, 6, 0)
INPUT_FLAGS = "--labels", "val/labelTxt", "--detections", "results"


def write_results(name, rows, task=1):
    Path("results").mkdir(exist_ok=True)
    lines = []
    for scene, score, box in rows:
        points = get_corners(box)
        numbers = points.ravel() if task == 1 else [*points.min(axis=0), *points.max(axis=0)]
        lines.append(" ".join(map(str, (scene, score, *numbers))) + "\n")
    Path(f"results/Task{task}_{name}.txt").write_text("".join(lines), encoding="utf-8")


@pytest.fixture
def evaluate(s2anet):
    write_scene(Path("val"), "port 1.a", objects=[(SHIP, "ship"), (PLANE, "plane")])
    write_results("ship", [("port 1.a", 0.9, BACKGROUND_BOX), ("port 1.a", 0.8, SHIP)])

    def run(*options):
        status, output = s2anet("eval", *INPUT_FLAGS, "--json", "out/scores.json", *options)
        assert status == 0, output
        return json.loads(Path("out/scores.json").read_text()), output

    return run


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize(
    ("name", "labels"), [("dota", "evaluation/dota/labelTxt"), ("ssdd", "ssdd/test/labelTxt")]
)
def test_eval_real_results_match_dota_devkit(s2anet, shared, name, labels):
    directory = shared / "data/evaluation" / name
    archive = shutil.make_archive("run", "zip", directory, "Task1")
    inputs = "--labels", shared / "data" / labels, "--detections", archive
    assert s2anet("eval", *inputs, "--json", "scores.json")[0] == 0
    actual = json.loads(Path("scores.json").read_text())["classes"]
    for class_name, values in json.loads((directory / "expected.json").read_text()).items():
        assert {key: actual[class_name][key] for key in values} == pytest.approx(values, abs=1e-6)


def test_eval_console_json_and_html_agree(evaluate):
    scores, output = evaluate()
    assert scores["mAP"] == 0.25 and scores["classes"]["ship"]["AP50_area"] == 0.5
    assert "mAP 0.2500 (DOTA Task 1: polygon IoU > 0.5, VOC07" in output
    assert "missed 0.5000, background 0.2500" in output
    page = ReportParser("out/scores.html")
    assert {"0.2500", "+0.5000", "+0.2500"} <= set(page.texts)
    assert sum(link.startswith("data:image/jpeg") for link in page.links) == 2
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_eval_mismatched_inputs_are_noted_in_all_outputs(evaluate):
    write_scene(Path("val"), "quiet", objects=[(SHIP, "bridge")])
    write_results("bridge", [])
    write_results("harbor", [("port 1.a", 0.9, SHIP), ("elsewhere", 0.9, SHIP)])
    scores, output = evaluate()
    assert scores["mAP"] == pytest.approx(0.5 / 3)
    assert scores["classes_without_objects"] == ["harbor"] and "to score: harbor" in output
    assert scores["notes"] == [
        "Not scored: 1 detection in 1 unknown image, without labels: 'elsewhere'",
        "No detections in 1 image with objects: quiet",
        "No result file, so no detections, for: plane",
        "Empty result file, so no detections, for: bridge",
    ]
    assert all(
        note in output and note in ReportParser("out/scores.html").texts for note in scores["notes"]
    )


def test_eval_empty_result_files_score_zero(evaluate):
    write_results("ship", [])
    assert evaluate()[0]["mAP"] == 0


def test_eval_names_are_normalized(evaluate):
    write_scene(Path("val"), "port 1.a", objects=[(SHIP, "v\u00e9hicule")])
    write_results("Ve\u0301hicule", [("images/port 1.a.png", 0.8, SHIP)])
    Path("results/Task1_ship.txt").unlink()
    assert evaluate()[0]["classes"]["v\u00e9hicule"]["AP50_voc07"] == 1


def test_eval_reads_yolo_dataset_directory(evaluate):
    shutil.copytree("val/images", "yolo/images/val")
    Path("yolo/labels/val").mkdir(parents=True)
    normalized = (get_corners(SHIP) / (96, 64)).ravel()
    Path("yolo/labels/val/port 1.a.txt").write_text(" ".join(map(str, (0, *normalized))))
    Path("yolo/data.yaml").write_text("names: [ship]")
    assert evaluate("--labels", "yolo")[0]["mAP"] == 0.5
    assert "img" in ReportParser("out/scores.html").tags


def test_eval_degenerate_polygons_are_scored_unchanged(evaluate):
    # A bow tie, a line and a dart.
    polygons = "0 0 4 0 1 6 3 6", "20 20 24 24 22 22 21 21", "40 0 44 0 41 1 40 4"
    Path("val/labelTxt/port 1.a.txt").write_text("".join(f"{row} ship 0\n" for row in polygons))
    predicted = "0 0 4 0 4 4 0 4", *polygons[1:]  # the square's IoU with the bow tie is 4/7
    Path("results/Task1_ship.txt").write_text("".join(f"port 1.a 1 {row}\n" for row in predicted))
    ship = evaluate()[0]["classes"]["ship"]
    assert ship["objects"] == 3
    assert (ship["AP50_area"], ship["AP75_area"]) == pytest.approx((1 / 3 + 2 / 9, 1 / 9))


def test_eval_names_are_escaped_in_reports(evaluate):
    scene, names = '"><img src=x>&amp;', ["<script>", "{{7*7}}[bold]", "سفينة", "船"]
    write_scene(Path("val"), scene, objects=[(SHIP, name) for name in names])
    write_results(names[0], [(scene, 1, BACKGROUND_BOX), ("<iframe>", 1, SHIP)])
    scores, output = evaluate()
    page = ReportParser("out/scores.html")
    assert not page.tags & {"script", "iframe"} and "x" not in page.links
    assert {scene, *names} <= set(page.texts)
    assert all(name in output and name in scores["classes"] for name in names)


def test_eval_task_2_accepts_task_1_and_task_2_files(evaluate):
    mirrored = (*SHIP[:4], -SHIP[4])  # another box with the same bounds
    write_results("ship", [("port 1.a", 0.8, mirrored)])
    assert evaluate()[0]["mAP"] == 0
    scores, output = evaluate("--task", 2)
    assert scores["mAP"] == 0.5 and "horizontal boxes around Task1's" in output
    write_results("plane", [("port 1.a", 0.8, PLANE)], task=2)
    assert "--task 2 scores" in evaluate()[1]
    Path("results/Task1_ship.txt").unlink()
    scores, output = evaluate()
    assert scores["classes"]["plane"]["AP75_voc07"] == 1 and "DOTA Task 2: horizontal" in output


def test_eval_count_difficult_includes_difficult_objects(evaluate):
    write_scene(Path("val"), "port 1.a", objects=[(SHIP, "ship"), (PLANE, "ship", 1)])
    assert evaluate()[0]["classes"]["ship"]["AP50_area"] == 0.5
    scores, output = evaluate("--count-difficult")
    assert scores["classes"]["ship"]["AP50_area"] == 0.25 and "objects counted" in output


def test_eval_missing_images_draws_outlines_with_note(evaluate):
    Path("val/images").rename("elsewhere")
    assert "only outlines for 1 scene with no image" in evaluate()[1]
    assert "img" not in ReportParser("out/scores.html").tags
    assert "only outlines" not in evaluate("--images", "elsewhere")[1]
    assert "img" in ReportParser("out/scores.html").tags
    Path("elsewhere/port 1.a.png").write_bytes(b"cut short")
    assert "only outlines for port 1.a: cannot read" in evaluate("--images", "elsewhere")[1]


def test_eval_default_report_is_outside_input_directories(s2anet, evaluate, tmp_path, monkeypatch):
    assert s2anet("eval", *INPUT_FLAGS)[0] == 0 and Path("work_dirs/eval/report.html").exists()
    evaluate("--report", "new/page.html")
    assert Path("new/page.html").exists() and not Path("out/scores.html").exists()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "new"))
    monkeypatch.chdir("results")
    output = s2anet("eval", "--labels", "../val/labelTxt", "--detections", ".")[1]
    assert [path.name for path in Path().iterdir()] == ["Task1_ship.txt"]
    assert Path(output.rpartition("Report: ")[2].strip()).is_file()


def test_eval_invalid_inputs_are_rejected(s2anet, evaluate):
    def assert_rejected(message, *options):
        status, output = s2anet("eval", *INPUT_FLAGS, *options)
        assert status == 1 and message in output

    assert_rejected("absent", "--labels", "absent")
    assert_rejected("--images: absent", "--images", "absent")
    write_scene(Path("val"), "port 1.a", objects=[(SHIP, "ship", 1)])
    assert_rejected("all are difficult, see --count-difficult")
    write_results("ship", [("port 1.a", 0.8, SHIP), ("port 1.a.png", 0.8, SHIP)])
    assert_rejected("in two ways")
    write_results("ship", [("P7__1__0___0", 0.8, SHIP)])
    assert_rejected("It names 'P7__1__0___0'; the labels are of 'port 1.a'")
    Path("results/Task1_ship.txt").rename("results/Task2_ship.txt")
    assert_rejected("contains only Task2 files", "--task", 1)


def test_eval_does_not_import_torch(evaluate):
    script = (
        "import sys; from s2anet.cli import main\n"
        "assert main(sys.argv[1:]) == 0 and not {'torch', 'mmengine'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "eval", *INPUT_FLAGS], check=True)
