"""Time S2A-Net R50 against mmrotate on two real DOTA tiles, with the same weights and threads.

Requires mmrotate 1.x. Each job runs in a separate process, to measure its peak memory.
"""

import argparse
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import mmrotate
import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData
from mmrotate.structures import RotatedBoxes

from s2anet.apis.backends.loading import load_backend
from s2anet.apis.backends.pytorch import TorchBackend
from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.datasets.annotations.formats.dota import read_labels
from s2anet.datasets.images.io import read_image
from s2anet.datasets.tiling.tile_labels import cut_labels
from s2anet.engine.checkpoints.weights import load_weights
from s2anet.engine.config.testing import build_test_config
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.models.detectors.rotated_detector import adapt_model_config
from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.tiling_policy import TilingPolicy

MMROTATE_CONFIG = (
    Path(mmrotate.__file__).parent / ".mim/configs/s2anet/s2anet-le135_r50_fpn_1x_dota.py"
)
TILE_SIZE, CANDIDATE_COUNT = 1024, 2000
SLOW_JOB_SECONDS = 30  # a slower job runs only twice

Job = Callable[[], Any]
Tile = tuple[np.ndarray, torch.Tensor, torch.Tensor]


def read_top_left_tile(directory: Path, scene: str) -> Tile:
    """Return the pixels, boxes and labels of the first tile of `scene` in `directory`."""
    image = read_image(next((directory / "images").glob(f"{scene}.*")))
    tiling = TilingPolicy(cut_objects="whole")
    windows = tiling.make_windows(image.shape[1], image.shape[0], 1.0)
    objects = cut_labels(tiling, read_labels(directory / f"labelTxt/{scene}.txt"), windows)[0][0]
    boxes = torch.tensor(polygons_to_boxes(objects.polygons), dtype=torch.float32)
    labels = torch.tensor([DOTA_CLASSES.index(name) for name in objects.names])
    return tiling.pad_tile(windows[0].slice_image(image)), boxes, labels


def build_mmrotate_model() -> Any:
    """Build mmrotate's S2A-Net R50."""
    cfg = Config.fromfile(MMROTATE_CONFIG).model
    cfg.backbone.init_cfg.checkpoint = "hf://timm/resnet50.a1_in1k"
    with DefaultScope.overwrite_default_scope("mmrotate"):
        return MODELS.build(cfg)


def write_weights(path: Path, tile: Tile) -> None:
    """Save an ImageNet backbone and a new head that yields CANDIDATE_COUNT boxes on `tile`."""
    torch.manual_seed(0)
    model = build_mmrotate_model()
    MMLogger.get_instance("quiet", log_level="ERROR")  # initialization logs every weight
    model.init_weights()
    text = Config.fromfile(MMROTATE_CONFIG).pretty_text
    content = {"state_dict": model.state_dict(), "meta": {"cfg": text}}
    torch.save(content, path)
    rgb = torch.from_numpy(tile[0]).permute(2, 0, 1).flip(0)[None].float()
    model = TorchBackend.load(path, None, "cpu", None).model
    levels = model.forward_last_stage(model.data_preprocessor.preprocess_rgb(rgb))
    logits = torch.cat([level.logits.flatten() for level in levels])
    min_logit = logits.topk(CANDIDATE_COUNT).values[-1]
    content["state_dict"]["bbox_head_refine.0.retina_cls.bias"] += math.log(0.05 / 0.95) - min_logit
    torch.save(content, path)


def load_model(library: str, weights: Path) -> Any:
    """Load `weights` into the model of `library`, "s2anet" or "mmrotate"."""
    if library == "mmrotate":
        model = build_mmrotate_model()
        model.load_state_dict(torch.load(weights)["state_dict"])
        return model
    cfg, checkpoint = build_test_config(weights, None, {})
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(adapt_model_config(cfg.model))
    load_weights(model, checkpoint)
    optimize_for_cpu(model, "frozen_norms")  # as s2anet's runner does
    return model


def build_batch(tile: Tile, box_type: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    """Return `tile` as a batch of one, with its boxes converted by `box_type`."""
    sample = DetDataSample(
        metainfo={"img_shape": (TILE_SIZE, TILE_SIZE), "scale_factor": (1.0, 1.0)}
    )
    sample.gt_instances = InstanceData(bboxes=box_type(tile[1]), labels=tile[2])
    return {
        "inputs": [torch.from_numpy(tile[0]).permute(2, 0, 1).contiguous()],
        "data_samples": [sample],
    }


def make_training_job(library: str, weights: Path, tile: Tile) -> Job:
    """Return a job that runs one training step on `tile`."""
    model = load_model(library, weights)
    box_type = RotatedBoxes if library == "mmrotate" else torch.clone
    model.train()
    # With a learning rate of 0, every round does the same work.
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9, weight_decay=1e-4)
    wrapper = OptimWrapper(optimizer, clip_grad={"max_norm": 35})
    return lambda: f"loss {model.train_step(build_batch(tile, box_type), wrapper)['loss']:.3f}"


def make_inference_job(library: str, weights: Path, tile: Tile) -> Job:
    """Return a job that detects the objects in `tile`."""
    if library == "s2anet":
        backend = load_backend(weights)
        return lambda: f"{len(backend.detect([tile[0]])[0][0])} detections"
    step = torch.no_grad()(load_model(library, weights).eval().test_step)
    return lambda: f"{len(step(build_batch(tile, RotatedBoxes))[0].pred_instances)} detections"


def make_geometry_job(library: str, weights: Path, tile: Tile) -> Job:
    """Return a job that runs assignment, losses, gradients, decoding and NMS on fixed outputs."""
    model = load_model(library, weights).eval()
    data = model.data_preprocessor(build_batch(tile, torch.clone))
    with torch.no_grad():
        fam, odm = model(**data, mode="tensor")
    for level in (*fam, *odm):
        level.deltas.requires_grad_(), level.logits.requires_grad_()
    head, samples = model.bbox_head, data["data_samples"]
    head.forward, head.forward_last_stage = lambda _: (fam, odm), lambda _: odm

    def run_job() -> str:
        torch.stack(list(head.loss([], samples).values())).sum().backward()
        with torch.no_grad():
            for level in fam:
                head.fam.coder.decode(level.anchors, level.deltas)
            return f"{len(head.predict([], samples)[0])} detections"

    return run_job


JOB_FACTORIES = {
    "training": make_training_job,
    "inference": make_inference_job,
    "geometry": make_geometry_job,
}


def measure_job(make_job: Callable[..., Job], *arguments: Any) -> tuple[float, float, str]:
    """Return the median seconds, the peak memory in GB and the result of `make_job(*arguments)`."""
    job = make_job(*arguments)
    times: list[float] = []
    while len(times) < (2 if times and times[0] > SLOW_JOB_SECONDS else 4):
        start, result = time.perf_counter(), job()
        times.append(time.perf_counter() - start)
    return median(times[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, result


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dota", type=Path, help="a directory with images/ and labelTxt/")
    parser.add_argument("--scenes", nargs="+", default=["P0000", "P0706"], help="sparse, crowded")
    parser.add_argument("--who", nargs="+", default=["s2anet", "mmrotate"])
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with processes, tempfile.TemporaryDirectory() as directory:
        weights = Path(directory, "weights.pth")
        for scene in args.scenes:
            tile = read_top_left_tile(args.dota, scene)
            processes.apply(write_weights, (weights, tile))
            print(f"{scene}, {len(tile[1])} objects")
            for title, make_job in JOB_FACTORIES.items():
                for library in ["s2anet"] if make_job is make_geometry_job else args.who:
                    seconds, peak, result = processes.apply(
                        measure_job, (make_job, library, weights, tile)
                    )
                    print(f"  {title:<10}{library:<9}{seconds:8.2f} s{peak:6.2f} GB  {result}")


if __name__ == "__main__":
    main()
