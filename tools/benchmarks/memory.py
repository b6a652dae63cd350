"""Measure the peak CPU memory of AlignConv and of assignment. Requires Linux and glibc."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import workloads

from s2anet.ops import align_conv2d
from s2anet.ops.boxes import match_boxes

M_MMAP_THRESHOLD = -3
MB = 1e6


def measure_peak_bytes(job: Callable[[], object]) -> int:
    """Return the peak increase of resident memory during `job`."""

    def read_status_bytes(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    job()  # libraries allocate persistent buffers on first use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_status_bytes("VmRSS")
    job()
    return read_status_bytes("VmHWM") - before


def report_align_conv(cells: int) -> None:
    """Print AlignConv's peak memory on a feature map of `cells` x `cells`."""
    x = torch.randn(1, 256, cells, cells, requires_grad=True)
    weight, grad_output = torch.randn(256, 256, 3, 3, requires_grad=True), torch.randn_like(x)
    boxes = workloads.make_refined_anchors(1, cells)
    convolve = partial(align_conv2d, x, boxes, weight, 8)
    point_bytes = cells * cells * 9 * 2 * 4
    # The maps are the channels-last input and the output, plus their gradients in backward.
    for title, map_count, job in (
        ("forward", 2, torch.no_grad()(convolve)),
        ("with backward", 4, lambda: torch.autograd.grad(convolve(), (x, weight), grad_output)),
    ):
        peak = measure_peak_bytes(job)
        print(
            f"AlignConv 256 -> 256 on {cells} x {cells}, {title}: {peak / MB:.0f} MB, which is "
            f"{(peak - map_count * x.nbytes - point_bytes) / MB:.0f} MB "
            f"beyond the points and {map_count} maps"
        )


def main() -> None:
    """Run the benchmark and print its results."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)  # return freed blocks to the system
    torch.manual_seed(0)
    for cells in (128, 256, 512):
        report_align_conv(cells)
    for count in (2_000, 20_000):
        peak = measure_peak_bytes(
            partial(match_boxes, workloads.make_anchors(), workloads.make_objects(count))
        )
        print(f"Assignment, {count:,} objects x 21,824 anchors: {peak / MB:.1f} MB")


if __name__ == "__main__":
    main()
