"""Time `s2anet eval`, with startup and report, on data of the size of DOTA's val split."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.datasets.annotations.formats.dota import write_labels
from s2anet.evaluation.results.dota_results import write_task1
from s2anet.structures.boxes import boxes_to_polygons
from s2anet.structures.records import Detections, GroundTruth

SCENE_COUNT, OBJECT_COUNT, DETECTIONS_PER_OBJECT = 500, 30_000, 10
CLASSES = DOTA_CLASSES[:15]


def make_box_rows(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` slanted boxes in rows, so that each overlaps the bounds of several others."""
    rows, columns = np.divmod(np.arange(count), 60)
    sides = rng.uniform((30, 10), (50, 14), (count, 2))
    return np.column_stack([50 + 20 * columns, 50 + 45 * rows, sides, rng.normal(0.8, 0.05, count)])


def write_dataset(directory: Path) -> None:
    """Write random labels and detections to `directory`."""
    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 1.5, SCENE_COUNT)  # as in DOTA, a few scenes contain most objects
    (directory / "labelTxt").mkdir()
    detections = {}
    for index, count in enumerate(rng.multinomial(OBJECT_COUNT, weights / weights.sum())):
        boxes = make_box_rows(count, rng)
        names = rng.choice(rng.choice(CLASSES, 3), count)
        objects = GroundTruth(
            boxes_to_polygons(boxes), names, (rng.random(count) < 0.1).astype(int)
        )
        write_labels(directory / f"labelTxt/P{index:04}.txt", objects)

        source = rng.integers(max(count, 1), size=count * DETECTIONS_PER_OBJECT)
        error = rng.exponential(1, len(source))
        pred_boxes = boxes[source] + error[:, None] * rng.normal(
            0, (4, 4, 2, 1, 0.1), (len(source), 5)
        )
        confused = rng.random(len(source)) < 0.2
        pred_names = np.where(confused, rng.choice(CLASSES, len(source)), names[source])
        scores = rng.random(len(source)) / (1 + error)
        labels = np.array([CLASSES.index(name) for name in pred_names], dtype=int)
        detections[f"P{index:04}"] = Detections(pred_boxes, scores, labels, CLASSES)
    write_task1(directory / "Task1", detections, CLASSES)


def time_eval(title: str, directory: Path, *options: str) -> None:
    """Print the wall and CPU time of `s2anet eval` on `directory`, with `options`."""

    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    inputs = "--labels", directory / "labelTxt", "--detections", directory / "Task1"
    command = sys.executable, "-m", "s2anet", "eval", *inputs, "--json", directory / "scores.json"
    wall, cpu = time.perf_counter(), get_cpu_seconds()
    subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
    print(f"{title}: {time.perf_counter() - wall:.1f} s, {get_cpu_seconds() - cpu:.1f} s of CPU")


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a directory of real scenes for the gallery")
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_dataset(directory)
        print(
            f"{SCENE_COUNT} scenes, {OBJECT_COUNT:,} objects, "
            f"{OBJECT_COUNT * DETECTIONS_PER_OBJECT:,} detections"
        )
        time_eval("Task 1", directory)
        time_eval("Task 2", directory, "--task", "2")
        if images:
            (directory / "images").mkdir()
            for index, image in zip(range(SCENE_COUNT), cycle(sorted(images.iterdir()))):
                (directory / f"images/P{index:04}{image.suffix}").symlink_to(image.resolve())
            time_eval("Task 1, with images for the gallery", directory)


if __name__ == "__main__":
    main()
