"""Time AlignConv against conv2d (cuDNN on a GPU) and torchvision's deform_conv2d."""

import argparse
import time
from contextlib import suppress
from functools import partial
from statistics import median

import peers
import profiling
import torch
import torch.nn.functional as F
import workloads
from peers import Job

from s2anet.ops import align_conv2d

LAYOUTS = {"channels last": torch.channels_last, "NCHW": torch.contiguous_format}
ROUNDS = 5


def build_jobs(
    args: argparse.Namespace, dtype: torch.dtype, layout: torch.memory_format, backward: bool
) -> dict[str, Job]:
    """Return each convolution's job in `dtype` and `layout`, optionally with `backward`."""

    def make_random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=args.device, dtype=dtype).contiguous(memory_format=layout)

    shape = args.batch, args.channels, args.side, args.side
    x, grad_output = make_random(*shape).requires_grad_(), make_random(*shape)
    weight = (make_random(args.channels, args.channels, 3, 3) / 50).requires_grad_()
    boxes = workloads.make_refined_anchors(args.batch, args.side).to(args.device)
    jobs: dict[str, Job] = {
        "AlignConv": partial(align_conv2d, x, boxes, weight, 8),
        "conv2d": partial(F.conv2d, x, weight, padding=1),
    }
    with suppress(ImportError):
        if dtype != torch.bfloat16:  # torchvision does not support it
            offset = peers.compute_align_offsets(boxes, 8).to(dtype)
            jobs["torchvision"] = peers.make_torchvision_conv(x, offset, weight)

    def run_forward_backward(job: Job) -> object:
        return torch.autograd.grad(job(), (x, weight), grad_output)

    return {
        name: partial(run_forward_backward, job) if backward else torch.no_grad()(job)
        for name, job in jobs.items()
    }


def time_job(job: Job, call_count: int, device: torch.device) -> float:
    """Return the mean milliseconds of `call_count` asynchronous calls of `job` on `device`."""
    start = time.perf_counter()
    for _ in range(call_count):
        job()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) * 1000 / call_count


def measure_jobs(jobs: dict[str, Job], device: torch.device, kernels: bool) -> list[str]:
    """Return a table row of the wall times of `jobs` and, on a GPU, their total kernel times."""
    calls = 10 if device.type == "cuda" else 1
    rounds = [[time_job(job, calls, device) for job in jobs.values()] for _ in range(1 + ROUNDS)]
    wall_times = dict(zip(jobs, map(median, zip(*rounds[1:], strict=True)), strict=True))
    cells = [
        *format_comparison(wall_times),
        f"{wall_times['torchvision']:.2f}" if "torchvision" in wall_times else "",
    ]
    if device.type != "cuda":
        return cells
    kernel_times = {}
    for name in ("AlignConv", "conv2d"):
        with profiling.create_profiler(device) as profiler:
            time_job(jobs[name], calls, device)
        times = profiling.sum_time_by_kernel(profiler.events())
        kernel_times[name] = times.total() / calls / 1000
        for kernel, total in times.most_common() if kernels else ():
            print(f"    {name}: {total / calls:6.1f} us  {kernel[:110]}")
    return [*cells, *format_comparison(kernel_times)]


def format_comparison(times: dict[str, float]) -> list[str]:
    """Format AlignConv's and conv2d's `times` and their ratio."""
    align_ms, conv_ms = times["AlignConv"], times["conv2d"]
    return [f"{align_ms:.3f}", f"{conv_ms:.3f}", f"{align_ms / conv_ms:.2f}"]


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--channels", type=int, default=256)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--kernels", action="store_true", help="also list each kernel's time")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # select cuDNN's fastest algorithm
    on_gpu = args.device.type == "cuda"

    print(f"{args.channels} channels on {args.batch} maps of {args.side} x {args.side}, in ms.\n")
    headers = ["Type", "Layout", "Pass", "AlignConv", "conv2d", "Ratio", "torchvision"]
    headers += ["AlignConv's kernels", "conv2d's kernels", "Ratio"] * on_gpu
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for dtype in (torch.float32, torch.float16, torch.bfloat16) if on_gpu else (torch.float32,):
        for layout, memory_format in LAYOUTS.items():
            for backward, pass_name in enumerate(("forward", "forward and backward")):
                jobs = build_jobs(args, dtype, memory_format, bool(backward))
                cells = measure_jobs(jobs, args.device, args.kernels)
                row = str(dtype).removeprefix("torch."), layout, pass_name, *cells
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
