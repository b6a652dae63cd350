"""Measure the GPU training throughput and scores of s2anet and of Ultralytics' YOLO26.

DATA contains train/ and val/, each with images/ (about 512 pixels) and DOTA's labelTxt/. Each stage
runs in a separate process and writes OUT/STAGE.json. The table lists every stage found there.
s2anet_medium needs timm, and the peer needs ultralytics. Without a GPU, --rehearse runs each stage
briefly on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import equal_time

from s2anet.structures.tiling_policy import TilingPolicy

BENCHMARK_DIRECTORY = Path(__file__).parent
PAPER_FLAGS = "--config=s2anet_r50_fpn_1x_dota", "--size=1024", "--amp"
STEP_STAGES = {
    "small": ("--config=s2anet_small", "--steps=300", "--cfg-options", "compile=False"),
    "small-compiled": ("--config=s2anet_small", "--steps=300", "--cfg-options", "compile=True"),
    "r50": (*PAPER_FLAGS, "--steps=200", "--cfg-options", "compile=False"),
    "r50-compiled": (*PAPER_FLAGS, "--steps=200", "--cfg-options", "compile=True"),
}
SCORE_STAGES = {
    "small-2-minutes": ("s2anet_small", 2.0),
    "medium-5-minutes": ("s2anet_medium", 5.0),
}
PEER_STAGE, PEER_MINUTES = "yolo26-r18", 1.0
STAGES = *STEP_STAGES, PEER_STAGE, *SCORE_STAGES
DRY_RUN_MINUTES = 0.3
COLUMNS = {
    "images_per_second": ("Images per second", ",.0f"),
    "step_ms": ("Step, ms", ".1f"),
    "seconds": ("Command, s", ".0f"),
    "ap50": ("AP50", ".3f"),
    "ap75": ("AP75", ".3f"),
}


def run_command(directory: Path, *command: object) -> float:
    """Run `command` with its output appended to `directory`/console.txt; return its seconds."""
    environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(directory)}
    start_time, log = time.monotonic(), directory / "console.txt"
    with log.open("a") as console:
        arguments = list(map(str, command))
        process = subprocess.run(arguments, env=environment, stdout=console, stderr=console)
    if process.returncode:
        raise SystemExit(f"{log.read_text()[-4000:]}\nThe command failed; its output is in {log}")
    return time.monotonic() - start_time


def time_steps(name: str, args: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Return the step timing of the stage `name`."""
    flags, timing = STEP_STAGES[name], directory / "timing.json"
    if args.rehearse:
        flags = (*flags, "compile=False", "static_step=True", "--steps=4", "--size=128")
    script = BENCHMARK_DIRECTORY / "step.py"
    run_command(directory, sys.executable, script, args.data, f"--json={timing}", *flags)
    return json.loads(timing.read_text())


def train_and_score(name: str, args: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Train the stage `name` for its time budget, and return its duration and scores."""
    config, minutes = SCORE_STAGES[name]
    minutes = DRY_RUN_MINUTES if args.rehearse else minutes
    flags = "--data", args.data, "--minutes", minutes, "--work-dir", directory
    seconds = run_command(directory, *equal_time.S2ANET, "train", config, *flags)
    images, detections = args.out / "val/images", directory / "detections"
    run_command(
        directory,
        *equal_time.S2ANET,
        "predict",
        directory / "last.pth",
        images,
        "--out",
        detections,
    )
    return {"seconds": seconds, **score_detections(args, directory)}


def run_peer(args: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Train Ultralytics' model, and return its duration, step timing and scores."""
    tiling = TilingPolicy(size=512, overlap=0, min_visible=0.5)
    data = equal_time.write_yolo_dataset(args.data / "train", directory / "data", tiling)
    minutes = DRY_RUN_MINUTES if args.rehearse else PEER_MINUTES
    arguments = PEER_STAGE, data, minutes, args.out / "val/images", directory / "detections"
    script = BENCHMARK_DIRECTORY / "equal_time_peer.py"
    seconds = run_command(directory, args.peer_python, script, *arguments)
    timing = json.loads((directory / "timing.json").read_text())
    return {"seconds": seconds, **timing, **score_detections(args, directory)}


def score_detections(args: argparse.Namespace, directory: Path) -> dict[str, float]:
    """Return the AP50 and AP75 of `directory`/detections."""
    files = "--labels", args.out / "val/labelTxt", "--detections", directory / "detections"
    run_command(directory, *equal_time.S2ANET, "eval", *files, "--json", directory / "scores.json")
    ap50, ap75, _ = equal_time.summarize_scores(directory / "scores.json")
    return {"ap50": ap50, "ap75": ap75}


def print_table(output_directory: Path) -> None:
    """Print the results of all stages in `output_directory` as Markdown."""
    print("| Stage |", " | ".join(title for title, _ in COLUMNS.values()), "|")
    print("|---|" + "--:|" * len(COLUMNS))
    for path in filter(Path.exists, (output_directory / f"{name}.json" for name in STAGES)):
        result = json.loads(path.read_text())
        cells = (format(result[k], spec) if k in result else "" for k, (_, spec) in COLUMNS.items())
        print(f"| {path.stem} |", " | ".join(cells), "|")


def main() -> None:
    """Run the benchmark and print its results."""
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="an interpreter with ultralytics"
    )
    parser.add_argument("--out", type=Path, default=Path("work_dirs/gpu_training"))
    parser.add_argument("--rehearse", action="store_true", help="run briefly on the CPU")
    args = parser.parse_args()
    args.data, args.out = args.data.resolve(), args.out.resolve()
    equal_time.link_as_images(args.data / "val", args.out / "val")
    for name in args.only:
        (directory := args.out / name).mkdir(exist_ok=True)
        if name == PEER_STAGE:
            result = run_peer(args, directory)
        else:
            result = (time_steps if name in STEP_STAGES else train_and_score)(name, args, directory)
        (args.out / f"{name}.json").write_text(json.dumps(result))
    print_table(args.out)


if __name__ == "__main__":
    main()
