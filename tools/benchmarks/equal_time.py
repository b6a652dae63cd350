"""Train and score s2anet and Ultralytics' YOLO26-OBB with the same time budget on one thread.

DATA contains train/ and val/, each with images/ (about 512 pixels) and DOTA's labelTxt/. The peer
needs a separate environment, whose interpreter is passed as --peer-python:

    pip install torch torchvision ultralytics-opencv-headless==8.4.190 safetensors huggingface_hub

The budget includes setup and saving for s2anet, and only training for the peer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import cv2
import yaml

from s2anet.datasets.annotations.classes import order_classes
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.images.io import read_image
from s2anet.datasets.tiling.tile_labels import cut_labels
from s2anet.structures.tiling_policy import TilingPolicy

PEERS = "yolo26n", "yolo26-r18"
# The classes with enough objects to score in a small subset of DOTA.
FREQUENT_CLASSES = (
    *("plane", "ship", "small-vehicle", "large-vehicle"),
    *("storage-tank", "harbor", "tennis-court", "swimming-pool"),
)
# Many cheap steps on small crops suit a short run on a CPU, so the peer gets them too.
PEER_TILING = TilingPolicy(size=256, overlap=0, min_visible=0.5)
NO_WORKERS = [f"{role}_dataloader.num_workers=0" for role in ("train", "val")]
S2ANET = sys.executable, "-m", "s2anet"


def run_command(directory: Path, *command: object) -> None:
    """Run `command` on one CPU thread, with its output appended to `directory`/console.txt."""
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "YOLO_OFFLINE": "true"}
    with (directory / "console.txt").open("a") as console:
        subprocess.run(
            list(map(str, command)),
            env=os.environ | settings | {"YOLO_CONFIG_DIR": str(directory)},
            stdout=console,
            stderr=console,
            check=True,
        )


def link_as_images(split: Path, directory: Path) -> Path:
    """Link `split` into `directory` under names that stop tiles being merged into scenes."""
    for file in (*split.glob("images/*"), *split.glob("labelTxt/*")):
        link = directory / file.parent.name / file.name.replace("__", "-")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file.resolve())
    return directory


def write_yolo_dataset(split: Path, directory: Path, tiling: TilingPolicy) -> Path:
    """Cut `split` by `tiling` into `directory` in Ultralytics' layout; return its data.yaml."""
    images = {path.stem: path for path in (split / "images").iterdir()}
    labels = {path.stem: read_labels(path) for path in sorted((split / "labelTxt").iterdir())}
    classes = order_classes({name for objects in labels.values() for name in objects.names})
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for name, objects in labels.items():
        image = read_image(images[name])
        windows = tiling.make_windows(image.shape[1], image.shape[0], 1)
        tile_objects, _ = cut_labels(tiling, objects[objects.difficulty != 1], windows, True)
        for index, (window, window_objects) in enumerate(zip(windows, tile_objects, strict=True)):
            if not window_objects:
                continue
            corners = (
                (window_objects.polygons / (window.width, window.height)).clip(0, 1).reshape(-1, 8)
            )
            rows = (
                [classes.index(n), *row]
                for n, row in zip(window_objects.names, corners, strict=True)
            )
            text = "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows)
            (directory / f"labels/{name}_{index}.txt").write_text(text)
            pixels = window.slice_image(image)
            cv2.imwrite(str(directory / f"images/{name}_{index}.png"), pixels)
    # Ultralytics requires a validation split, which does not affect the results here.
    (directory / "val.txt").write_text(f"{min((directory / 'images').iterdir())}\n")
    data = {"path": str(directory), "train": "images", "val": "val.txt"}
    (directory / "data.yaml").write_text(yaml.safe_dump(data | {"names": list(map(str, classes))}))
    return directory / "data.yaml"


def summarize_scores(scores: Path) -> tuple[float, float, str]:
    """Return the mean area AP50 and AP75 of the frequent classes in `scores`, and the worst one."""
    rows = json.loads(scores.read_text())["classes"]
    scored = {key: row for key, row in rows.items() if row["AP50_area"] is not None}
    selected = {key: scored[key] for key in FREQUENT_CLASSES if key in scored} or scored
    ap50, ap75 = (
        statistics.mean(r[f"AP{iou}_area"] for r in selected.values()) for iou in (50, 75)
    )
    worst = min(selected, key=lambda key: selected[key]["AP50_area"])
    return ap50, ap75, f"{worst} {selected[worst]['AP50_area']:.2f}"


def format_table_row(name: str, scores: Path) -> str:
    """Return the Markdown row of the model `name`, from the JSON file `scores`."""
    ap50, ap75, worst = summarize_scores(scores)
    return f"| {name} | {ap50:.3f} | {ap75:.3f} | {worst} |"


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--peer-python", help="without it, only s2anet's configs run")
    parser.add_argument("--only", nargs="+", help=f"s2anet configs, {' or '.join(PEERS)}")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/equal_time"))
    args = parser.parse_args()
    model_names = args.only or ["s2anet_small", *(PEERS if args.peer_python else ())]
    if not args.peer_python and set(model_names) & set(PEERS):
        parser.error("the peer needs --peer-python")
    out, yolo_data = args.out.resolve(), None
    val = link_as_images(args.data / "val", out / "val")
    print("| Model | AP50 | AP75 | Lowest AP50 |\n|---|--:|--:|---|")
    for name in model_names:
        directory = out / Path(name).stem
        directory.mkdir(parents=True, exist_ok=True)
        detections, scores = directory / "detections", directory / "scores.json"
        if name in PEERS:
            yolo_data = yolo_data or write_yolo_dataset(
                args.data / "train", out / "yolo_data", PEER_TILING
            )
            script = Path(__file__).with_name("equal_time_peer.py")
            arguments = name, yolo_data, args.minutes, val / "images", detections
            run_command(directory, args.peer_python, script, *arguments)
        else:
            budget = "--minutes", args.minutes, "--cfg-options", *NO_WORKERS
            run_command(
                directory,
                *S2ANET,
                "train",
                name,
                "--data",
                args.data,
                *budget,
                "--work-dir",
                directory,
            )
            run_command(
                directory,
                *S2ANET,
                "predict",
                directory / "last.pth",
                val / "images",
                "--out",
                detections,
            )
        labels = "--labels", val / "labelTxt"
        run_command(
            directory, *S2ANET, "eval", *labels, "--detections", detections, "--json", scores
        )
        print(format_table_row(name, scores), flush=True)


if __name__ == "__main__":
    main()
