"""Train and run Ultralytics' model for equal_time.py and gpu_training.py, in its own environment.

Ultralytics' defaults suit long GPU runs. These settings suit a short run on a GPU or one thread.
"""

import json
import math
import os
import sys
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

ultralytics = import_module("ultralytics")  # not installed in the project's environment
WARMUP_STEPS = 30
CPU_SETTINGS = {"device": "cpu", "imgsz": 256, "batch": 4, "nbs": 4, "workers": 0, "amp": False}
GPU_SETTINGS = {"device": 0, "imgsz": 512, "batch": 16, "nbs": 16, "amp": True, "cache": "ram"}
GPU_SETTINGS |= {"workers": max((os.cpu_count() or 1) - 2, 1), "deterministic": False}
RESNET_LAYERS = {"conv1": "0", "bn1": "1", **{f"layer{k}": str(k + 3) for k in (1, 2, 3, 4)}}


def build_resnet_yolo(directory: Path) -> Any:
    """Build YOLO26n's neck and head on ResNet-18, with the same ImageNet weights as s2anet."""
    architecture = yaml.safe_load(
        (Path(ultralytics.__path__[0]) / "cfg/models/26/yolo26-obb.yaml").read_text()
    )
    # Layers 1 to 3 replace layers 4, 6 and 10, and the neck's indices start at 4.
    layer_indices = {-1: -1, 4: 1, 6: 2, 10: 3} | {old: old - 7 for old in range(11, 24)}
    for layer in architecture["head"]:
        layer[0] = [layer_indices[k] for k in layer[0]] if isinstance(layer[0], list) else layer[0]
    architecture["backbone"] = [
        [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]],
        *([0, 1, "Index", [width, index]] for width, index in ((128, 6), (256, 7), (512, 8))),
    ]
    (directory / "yolo26n-r18-obb.yaml").write_text(yaml.safe_dump(architecture))
    model = ultralytics.YOLO(directory / "yolo26n-r18-obb.yaml", task="obb")
    model.add_callback("on_pretrain_routine_end", load_imagenet_weights)
    return model


def load_imagenet_weights(trainer: Any) -> None:
    """Load timm's ResNet-18 weights into the model and the EMA model of `trainer`."""
    state_dict = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    keys = ((key, *key.split(".", 1)) for key in state_dict if not key.startswith("fc."))
    weights = {f"{RESNET_LAYERS[layer]}.{rest}": state_dict[key] for key, layer, rest in keys}
    for network in (trainer.model, trainer.ema.ema):
        network.model[0].m.load_state_dict(weights)


def train(model: Any, data: str, minutes: float, directory: Path) -> None:
    """Train `model` on `data` for `minutes`, and write `directory`/timing.json."""
    settings = GPU_SETTINGS if torch.cuda.is_available() else CPU_SETTINGS
    step_starts: list[tuple[int, float]] = []  # each step's epoch and time

    def prepare_trainer(trainer: Any) -> None:
        torch.set_num_threads(1)
        trainer.read_results_csv = dict  # it only adds curves to a checkpoint, and needs polars

    def update_learning_rate(trainer: Any) -> None:
        step_starts.append((trainer.epoch, time.perf_counter()))
        progress = min((time.time() - trainer.train_time_start) / (60 * minutes), 1)
        factor = min(len(step_starts) / WARMUP_STEPS, 1) * (1 + math.cos(math.pi * progress)) / 2
        for group in trainer.optimizer.param_groups:
            group["lr"] = factor * group["initial_lr"]

    model.add_callback("on_train_start", prepare_trainer)
    model.add_callback("on_train_batch_start", update_learning_rate)
    model.train(
        **{"data": data, "time": minutes / 60, "flipud": 0.5, "val": False, "plots": False},
        **{"optimizer": "AdamW", "lr0": 1e-3, "warmup_epochs": 0, "close_mosaic": 0},
        **{"project": directory, "name": "run", "exist_ok": True, "pretrained": False},
        **settings,
    )
    # The second half of the steps, without the pauses between epochs.
    pairs = pairwise(step_starts[len(step_starts) // 2 :])
    seconds = fmean(end - start for (epoch, start), (other, end) in pairs if epoch == other)
    timing = {"step_ms": 1000 * seconds, "images_per_second": model.trainer.batch_size / seconds}
    (directory / "timing.json").write_text(json.dumps(timing))


def predict(weights: Path, images: str, output_directory: Path) -> None:
    """Write the detections of `weights` on `images` to `output_directory` as Task 1 files."""
    model = ultralytics.YOLO(weights)
    lines: dict[int, list[str]] = {label: [] for label in model.names}
    for result in model.predict(images, imgsz=512, conf=0.001, max_det=1000, stream=True):
        boxes, image = result.obb, Path(result.path).stem
        for label, score, corners in zip(boxes.cls, boxes.conf, boxes.xyxyxyxy, strict=True):
            coordinates = " ".join(f"{value:.2f}" for value in corners.flatten().tolist())
            lines[int(label)].append(f"{image} {score:.6f} {coordinates}\n")
    output_directory.mkdir(exist_ok=True)
    for label, name in model.names.items():
        (output_directory / f"Task1_{name}.txt").write_text("".join(lines[label]))


def main() -> None:
    """Train and predict, with the arguments NAME DATA MINUTES IMAGES OUTPUT_DIRECTORY."""
    name, data, minutes, images, output_directory = sys.argv[1:]
    directory = Path(output_directory).parent
    model = (
        build_resnet_yolo(directory)
        if name == "yolo26-r18"
        else ultralytics.YOLO("yolo26n-obb.yaml")
    )
    train(model, data, float(minutes), directory)
    predict(directory / "run/weights/last.pt", images, Path(output_directory))


if __name__ == "__main__":
    main()
