"""Compare the time per real 1024 x 1024 tile on one thread, including decoding and NMS.

Each model runs in a separate process, and their calls alternate. A MODEL is a checkpoint or an
exported model, with an optional ":dense" suffix. MODEL@CHECKOUT runs the s2anet in that directory,
such as an older release. "yolo26n", "yolo26n.onnx" and "yolo26n-r18" are the peers of
equal_time.py, and need Ultralytics. They have no NMS, so random weights do not affect their time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np

TILE_SIZE, WARMUP_ROUNDS = 1024, 3
_worker_models: list[Callable[[np.ndarray], np.ndarray]] = []


def init_worker(model_spec: str, score_thr: float | None) -> None:
    """Load `model_spec`, a MODEL argument, in this worker process."""
    name, _, directory = model_spec.partition("@")
    if directory:
        sys.path.insert(0, directory)
        for module in [module for module in sys.modules if module.startswith("s2anet")]:
            del sys.modules[module]
    _worker_models.append(
        load_peer(name) if name.startswith("yolo26n") else load_s2anet(name, score_thr)
    )


def load_s2anet(name: str, score_thr: float | None) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a BGR tile to the (n, 3) centers and scores of the model `name`.

    Use only documented names here, so that other releases work too.
    """
    from s2anet import Detector

    options: dict[str, Any] = {"sparse": False} if name.endswith(":dense") else {}
    detector = Detector(name.removesuffix(":dense"), device="cpu", **options)

    def detect(bgr: np.ndarray) -> np.ndarray:
        detections = detector.predict(bgr[..., ::-1], tile=TILE_SIZE, score_thr=score_thr)
        return np.column_stack(
            [detections.polygons.reshape(-1, 4, 2).mean(axis=1), detections.scores]
        )

    return detect


def load_peer(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that runs the Ultralytics model `name`, and reports no detections."""
    os.chdir(directory := tempfile.mkdtemp())
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=directory)
    import onnxruntime
    import torch
    from equal_time_peer import build_resnet_yolo, ultralytics

    model = (
        build_resnet_yolo(Path(directory))
        if "r18" in name
        else ultralytics.YOLO("yolo26n-obb.yaml")
    )
    if not name.endswith(".onnx"):

        def detect(bgr: np.ndarray) -> np.ndarray:
            torch.set_num_threads(1)  # Ultralytics sets its own thread count
            model.predict(bgr, imgsz=TILE_SIZE, verbose=False)
            return np.zeros((0, 3))

        return detect
    # Perturb the weights, because the export would merge layers with equal ones.
    for weight in model.model.state_dict().values():
        weight.add_(1e-3 * torch.rand_like(weight) if weight.is_floating_point() else 0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.export(format="onnx", imgsz=TILE_SIZE), options)

    def detect_onnx(bgr: np.ndarray) -> np.ndarray:
        session.run(None, {"images": cv2.dnn.blobFromImage(bgr, 1 / 255, swapRB=True)})
        return np.zeros((0, 3))

    return detect_onnx


def time_detection(tile: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the seconds and the detections of this worker's model on `tile`."""
    start_time = time.perf_counter()
    detections = _worker_models[0](tile)
    return time.perf_counter() - start_time, detections


def build_tiles(directory: Path, count: int) -> list[np.ndarray]:
    """Return `count` tiles, each a 2 x 2 mosaic of images in `directory`."""
    files = sorted(directory.iterdir())
    selected = files[:: max(1, len(files) // (4 * count))][: 4 * count]
    images: list[Any] = [cv2.imread(str(file)) for file in selected]
    quadrants = np.array([cv2.resize(image, (TILE_SIZE // 2,) * 2) for image in images])
    return [
        np.vstack([np.hstack(row) for row in grid])
        for grid in quadrants.reshape(-1, 2, 2, *quadrants.shape[1:])
    ]


def count_reproduced(expected: np.ndarray, detections: np.ndarray) -> int:
    """Count the `expected` rows above 0.1 whose center and score are in `detections`."""
    differences = np.abs(expected[expected[:, 2] > 0.1, None] - detections)
    return int((differences < (0.1, 0.1, 1e-3)).all(axis=2).any(axis=1).sum())


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of real tiles")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the first is the baseline")
    parser.add_argument("--tiles", type=int, default=10)
    parser.add_argument("--score-thr", type=float, help="default: each model's own")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    context, tiles = multiprocessing.get_context("spawn"), build_tiles(args.images, args.tiles)
    workers = [
        ProcessPoolExecutor(1, context, init_worker, (model, args.score_thr))
        for model in args.models
    ]
    rounds = [
        [worker.submit(time_detection, tile).result() for worker in workers]
        for tile in tiles[:1] * WARMUP_ROUNDS + tiles
    ][WARMUP_ROUNDS:]
    print("| Model | ms | Speedup over the first | Its detections above 0.1 reproduced |")
    print("|---|--:|--:|--:|")
    total = sum((results[0][1][:, 2] > 0.1).sum() for results in rounds)
    for k, model in enumerate(args.models):
        seconds, ratio = (
            median(v) for v in zip(*((t[k][0], t[0][0] / t[k][0]) for t in rounds), strict=True)
        )
        reproduced_count = sum(count_reproduced(results[0][1], results[k][1]) for results in rounds)
        print(f"| {model} | {1000 * seconds:.0f} | {ratio:.2f} | {reproduced_count} of {total} |")
    for worker in workers:
        worker.shutdown()


if __name__ == "__main__":
    main()
