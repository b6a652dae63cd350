"""Time s2anet's operators against a plain convolution and against the installed peers."""

import argparse
import os
import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median

import peers
import torch
import torch.nn.functional as F
import workloads
from peers import Job
from torch import Tensor

from s2anet.ops import align_conv2d, box_iou_rotated, nms_rotated, reference
from s2anet.ops.backend import get_backend, use_backend
from s2anet.ops.boxes import match_boxes

ROUNDS = 9
SLOW_JOB_SECONDS = 4  # a slower job runs only once


def compare_jobs(
    title: str, job: Job, peer_factories: dict[str, Callable[[], Job]], with_reference: bool = True
) -> None:
    """Print the median times of `job` and its peers, interleaved to spread machine noise evenly."""
    jobs = {"s2anet": job} | (
        {"s2anet's reference ops": use_backend(reference)(job)} if with_reference else {}
    )
    skipped = {}
    for name, make_job in peer_factories.items():
        try:
            jobs[name] = make_job()
        except ImportError:
            skipped[name] = "not installed"
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + ROUNDS):
        for name in list(times):
            try:
                if not times[name] or min(times[name]) < SLOW_JOB_SECONDS:
                    times[name].append(_time_job(jobs[name]))
            except BaseException as error:  # a Rust panic does not derive from Exception
                if name not in peer_factories or isinstance(error, KeyboardInterrupt):
                    raise
                skipped[name] = f"failed: {error}"
                del times[name]
    medians = {name: median(values[1:] or values) for name, values in times.items()}
    print(title)
    for name, seconds in medians.items():
        print(f"  {name:<16}{1000 * seconds:12.2f} ms{seconds / medians['s2anet']:10.2f} x s2anet")
    print("".join(f"  {name:<16}{reason}\n" for name, reason in skipped.items()), flush=True)


def _time_job(job: Job) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    job()
    synchronize()
    return time.perf_counter() - start


def benchmark_convolution(device: torch.device) -> None:
    """Time AlignConv on `device`."""
    x = torch.randn(1, 256, 128, 128, device=device, requires_grad=True)
    weight = torch.randn(256, 256, 3, 3, device=device, requires_grad=True)
    boxes, grad_output = workloads.make_refined_anchors(1, 128).to(device), torch.randn_like(x)
    offset = peers.compute_align_offsets(boxes, 8)

    def make_forward_job(make_job: Callable[..., Job]) -> Job:
        return torch.no_grad()(make_job(x, offset, weight))

    def make_backward_job(make_job: Callable[..., Job]) -> Job:
        job = make_job(x, offset, weight)
        return lambda: torch.autograd.grad(job(), (x, weight), grad_output)

    factories: dict[str, Callable[..., Job]] = {
        "plain conv2d": lambda *_: lambda: F.conv2d(x, weight, padding=1),
        "torchvision": peers.make_torchvision_conv,
        "mmcv": peers.make_mmcv_conv,
    }
    for title, mode in (("forward", make_forward_job), ("forward and backward", make_backward_job)):
        compare_jobs(
            f"AlignConv 256 -> 256 on 128 x 128, NCHW, {title}",
            mode(lambda *_: lambda: align_conv2d(x, boxes, weight, 8)),
            {name: partial(mode, make_job) for name, make_job in factories.items()},
        )


def benchmark_iou(device: torch.device) -> None:
    """Time the pairwise rotated IoU on `device`."""
    pair = workloads.make_objects(500).to(device), workloads.make_anchors().to(device)
    peer_factories = {"powerboxes": lambda: peers.make_powerboxes_iou(*pair)}
    compare_jobs(
        "IoU, 500 objects x 21,824 anchors", partial(box_iou_rotated, *pair), peer_factories
    )


def benchmark_assignment(device: torch.device) -> None:
    """Time anchor assignment on `device`."""
    anchors = workloads.make_anchors().to(device)

    def assign(objects: Tensor) -> Tensor:
        """Replicate MaxIoUAssigner, which cannot be imported without mmdet."""
        best_iou, nearest, forced_matches = match_boxes(anchors, objects)
        assigned = (nearest + 1).masked_fill(best_iou < 0.5, -1).masked_fill(best_iou < 0.4, 0)
        return assigned.where(forced_matches < 0, forced_matches + 1)

    for count in (2_000, 20_000):
        objects = workloads.make_objects(count).to(device)
        peer: Callable[[], Job] = partial(peers.make_mmrotate_assignment, anchors, objects)
        peer_factories = {"mmrotate": peer} if count == 2_000 else {}
        compare_jobs(
            f"Assignment, {count:,} objects x 21,824 anchors",
            partial(assign, objects),
            peer_factories,
            bool(peer_factories),
        )


def benchmark_nms(device: torch.device) -> None:
    """Time rotated NMS on `device`."""
    for count, large_count in (
        (10_000, 0),
        (100_000, 0),
        (100_000, 20),
        (1_000_000, 0),
        (1_000_000, 20),
    ):
        boxes, scores = (
            values.to(device) for values in workloads.make_detections(count, large_count)
        )
        compare_jobs(
            f"NMS at IoU 0.1, {count:,} boxes of one class, "
            f"{large_count} of them as large as the scene",
            partial(nms_rotated, boxes, scores, 0.1),
            {"powerboxes": partial(peers.make_powerboxes_nms, boxes, scores, 0.1)},
            with_reference=count < 1_000_000,
        )


def benchmark_horizontal_nms(device: torch.device) -> None:
    """Time horizontal NMS on `device`."""
    if not find_spec("mmengine"):  # tools/check_gpu.py runs this script without OpenMMLab
        print("Horizontal NMS: skipped, because mmengine is not installed")
        return
    from s2anet.compat import mmcv_ops

    for count in (1_000, 5_000, 20_000):
        boxes, scores = (values.to(device) for values in workloads.make_detections(count))
        corners = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)
        compare_jobs(
            f"Horizontal NMS at IoU 0.5, {count:,} boxes of one class",
            partial(mmcv_ops.nms, corners, scores, 0.5, 0),
            {"mmcv": partial(peers.make_mmcv_nms, corners, scores, 0.5)},
            with_reference=False,
        )


def main() -> None:
    """Run the benchmark and print its results."""
    suites = {
        "convolution": benchmark_convolution,
        "iou": benchmark_iou,
        "assignment": benchmark_assignment,
        "nms": benchmark_nms,
        "horizontal_nms": benchmark_horizontal_nms,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)  # for powerboxes

    is_gpu = args.device.type == "cuda"
    hardware = torch.cuda.get_device_name(args.device) if is_gpu else platform.machine()
    backend = get_backend(args.device).name
    print(f"{hardware}, {args.threads} threads, torch {torch.__version__}, {backend}\n")
    for name in args.only:
        torch.manual_seed(0)
        suites[name](args.device)


if __name__ == "__main__":
    main()
