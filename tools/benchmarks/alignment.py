"""Train and score mmdet's ATSS with and without alignment, on SSDD's horizontal boxes.

    python tools/benchmarks/alignment.py SSDD [--out DIR]

SSDD contains train/ and test/, each with images/ and labelTxt/.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from mmengine.runner import Runner
from PIL import Image

from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.engine import load_config

CONFIGS = ("atss_r18_fpn_ssdd", "atss_r18_fpn_aligned_ssdd")


def write_coco(split: Path, root: Path) -> None:
    """Write `split` to `root` in COCO format, with horizontal boxes clipped to the image."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, path in enumerate(sorted((split / "images").iterdir())):
        with Image.open(path) as image:
            width, height = image.size
        images.append({"id": image_id, "file_name": path.name, "width": width, "height": height})
        polygons = read_labels(split / "labelTxt" / f"{path.stem}.txt").polygons
        for corners in polygons.clip(0, [width, height]):
            (x, y), (w, h) = corners.min(0), corners.max(0) - corners.min(0)
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": 1,
                "iscrowd": 0,
            }
            annotations.append(annotation | {"bbox": [x, y, w, h], "area": w * h})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]}
    root.mkdir(parents=True, exist_ok=True)
    (root / f"{split.name}.json").write_text(json.dumps(coco))
    (root / split.name).unlink(missing_ok=True)
    (root / split.name).symlink_to(split / "images")


def train_and_score(name: str) -> str:
    """Train and test the config `name`, and return its table row."""
    runner = Runner.from_cfg(load_config(name, {"work_dir": name}))
    start = time.process_time()
    runner.train()
    minutes = (time.process_time() - start) / 60
    scores = runner.test()
    cells = " | ".join(f"{scores[f'coco/bbox_mAP{suffix}']:.3f}" for suffix in ("", "_50", "_75"))
    return f"| {name} | {cells} | {minutes:.1f} |"


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ssdd", type=Path)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/alignment"))
    args = parser.parse_args()
    for split in ("train", "test"):
        write_coco(args.ssdd.resolve() / split, args.out / "data/ssdd_coco")
    os.chdir(args.out)  # the configs use relative data paths
    rows = [train_and_score(name) for name in CONFIGS]
    print("| Config | AP | AP50 | AP75 | CPU minutes |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
