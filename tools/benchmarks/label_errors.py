"""Inject errors into a split's labels, and count those that `check --model` ranks at the top."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats.dota import read_labels, write_labels
from s2anet.structures.records import GroundTruth

KINDS = ("missing", "wrong_class", "turned")
ROTATION_RANGE = (25, 90)  # in degrees, in either direction
MIN_ASPECT_RATIO = 1.5  # rotating a square by 90 degrees does not change it


def inject_error(
    objects: GroundTruth, kind: str, classes: list[str], rng: np.random.Generator
) -> tuple[GroundTruth, np.ndarray] | None:
    """Return `objects` with one error of `kind` and its center, or None if no object qualifies."""
    sides = np.linalg.norm(np.diff(objects.polygons[:, :3], axis=1), axis=2)
    is_elongated = sides.max(axis=1) > MIN_ASPECT_RATIO * sides.min(axis=1)
    candidates = np.flatnonzero((objects.difficulty == 0) & (is_elongated | (kind != "turned")))
    if not len(candidates):
        return None
    index = rng.choice(candidates)
    center, names = objects.polygons[index].mean(axis=0), objects.names.astype(object)
    if kind == "missing":
        return objects[np.arange(len(objects)) != index], center
    if kind == "wrong_class":
        names[index] = rng.choice([name for name in classes if name != names[index]])
    else:
        angle = np.radians(rng.uniform(*ROTATION_RANGE)) * rng.choice([-1, 1])
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        objects.polygons[index] = center + (objects.polygons[index] - center) @ rotation
    return replace(objects, names=names), center


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("split", type=Path, help="with images/ and labelTxt/")
    parser.add_argument(
        "--mistakes", type=int, default=100, help="errors to inject, at most one per image"
    )
    parser.add_argument("--top", type=int, default=200)
    parser.add_argument("--report", type=Path, default=Path("work_dirs/label_errors.html"))
    args, rng = parser.parse_args(), np.random.default_rng(0)
    labels = {path.stem: read_labels(path) for path in sorted(args.split.glob("labelTxt/*.txt"))}
    classes = sorted({name for objects in labels.values() for name in objects.names.tolist()})
    injected: dict[str, tuple[str, np.ndarray]] = {}
    for name in rng.permutation(list(labels)).tolist():
        kind = KINDS[len(injected) % len(KINDS)]
        if len(injected) < args.mistakes and (
            result := inject_error(labels[name], kind, classes, rng)
        ):
            labels[name], injected[name] = result[0], (kind, result[1])

    with tempfile.TemporaryDirectory() as temporary_directory:
        (data := Path(temporary_directory, "data")).mkdir()
        (data / "images").symlink_to(args.split.resolve() / "images")
        (data / "labelTxt").mkdir()
        for name, objects in labels.items():
            write_labels(data / f"labelTxt/{name}.txt", objects)
        outputs = (
            f"--json={temporary_directory}/a.json",
            f"--report={args.report}",
            f"--top={args.top}",
        )
        command = [sys.executable, "-m", "s2anet", "check", str(data), "--model", args.checkpoint]
        subprocess.run([*command, *outputs], check=True, stdout=subprocess.DEVNULL)
        ranked = json.loads(Path(temporary_directory, "a.json").read_text())["mistakes"]

    recovered = set()
    for error in ranked:
        if (name := Path(error["scene"]).stem) in injected:
            corners = np.reshape(error.get("object", error["detection"])["polygon"], (4, 2))
            max_distance = np.linalg.norm(np.diff(corners[:3], axis=0), axis=1).min() / 2
            if np.linalg.norm(corners.mean(axis=0) - injected[name][1]) < max_distance:
                recovered.add(name)
    totals = Counter(kind for kind, _ in injected.values())
    print(f"| Error | Injected | Among the first {args.top} |\n|---|--:|--:|")
    for kind in KINDS:
        print(
            f"| {kind} | {totals[kind]} | {sum(injected[name][0] == kind for name in recovered)} |"
        )


if __name__ == "__main__":
    main()
