"""Compares every kernel on a device with its float64 reference implementation on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from s2anet.ops import reference
from s2anet.ops.backend import use_backend
from s2anet.ops.boxes import box_iou_rotated, find_enclosing_boxes, match_boxes, nms_rotated
from s2anet.ops.convolution import align_conv2d
from s2anet.ops.patches import warp_patches

# Relative to the largest expected value. The float32 tolerance allows for TF32 matrix products.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class CheckResult(NamedTuple):
    """The relative difference of one kernel from the reference implementation, in one dtype."""

    kernel: str
    dtype: torch.dtype
    difference: float

    @property
    def passed(self) -> bool:
        """Whether `difference` is within the tolerance for `dtype`."""
        return self.difference <= TOLERANCES[self.dtype]


def check_kernels(device: torch.device) -> list[CheckResult]:
    """Check every kernel on `device`, in every dtype that it supports."""
    with use_backend(reference):
        expected = _run_kernels(torch.device("cpu"), torch.float64)
    checks = []
    for dtype in TOLERANCES:
        if dtype == torch.float64 and device.type == "mps":
            continue
        for kernel, values in _run_kernels(device, dtype).items():
            differences = list(map(_compute_relative_difference, values, expected[kernel]))
            checks.append(CheckResult(kernel, dtype, torch.stack(differences).max().item()))
    return checks


def _compute_relative_difference(actual: Tensor, expected: Tensor) -> Tensor:
    if actual.shape != expected.shape:
        return torch.tensor(torch.inf, device="cpu")
    return (actual.detach().cpu().double() - expected.detach()).abs().max() / expected.abs().max()


def _run_kernels(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)

    def make_random(*shape: int) -> Tensor:
        """Return random values that every dtype represents exactly."""
        return (torch.randint(1, 256, shape, generator=generator, device="cpu") / 256).to(device)

    x = make_random(2, 24, 20, 30).to(dtype).requires_grad_()
    weight = make_random(8, 24, 3, 3).to(dtype).requires_grad_()
    boxes = make_random(1200, 5) * torch.tensor([240, 160, 60, 30, 3], device=device)
    boxes = boxes.to(torch.promote_types(dtype, torch.float32))
    # With one tap the points are exact, so no dtype rounds a point across a cell boundary.
    trainable_boxes = boxes.view(2, 20, 30, 5).requires_grad_()
    aligned = align_conv2d(x, boxes.view(2, 20, 30, 5), weight, 8)
    aligned = aligned + align_conv2d(x, trainable_boxes, weight[..., :1, :1], 8)
    grad_output = make_random(*aligned.shape).to(dtype)
    grads = torch.autograd.grad(aligned, (x, weight, trainable_boxes), grad_output)
    results = {"sampling": (aligned,), "sampling, backward": grads}
    if boxes.dtype != dtype:
        return results
    shifted_boxes = (boxes + make_random(1200, 5)).requires_grad_()
    overlaps = box_iou_rotated(boxes, shifted_boxes, aligned=True)
    batched_boxes, labels = boxes.view(2, 600, 5), (make_random(2, 600) * 3).long()
    # Multiples of 1/256 keep the sums exact, so that no pixel is rounded differently.
    pool, tiles = (make_random(300) * 256).byte(), torch.tensor([0, 10, 10], device=device)
    patches = tiles.expand(2, 2, 2, 3), (make_random(2, 2, 2, 2, 3) * 4).round() / 4
    points = make_random(500, 2) * 200
    return results | {
        "IoU": (overlaps, box_iou_rotated(boxes[:50], boxes)),
        "IoU, backward": torch.autograd.grad(overlaps.sum(), shifted_boxes),
        "assignment": match_boxes(batched_boxes[:, 150:], batched_boxes[:, :150]),
        "points in boxes": (find_enclosing_boxes(points, batched_boxes, labels, 3),),
        "mosaic": (warp_patches(pool, *patches, make_random(2, 2, 2, 3, 4), 12),),
        "NMS": (nms_rotated(boxes, make_random(1200), 0.3, make_random(1200) > 0.8),),
    }
