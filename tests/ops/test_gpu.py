"""What the CUDA emulation cannot test: streams, devices and host synchronization."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from s2anet.ops import align_conv2d, box_iou_rotated
from s2anet.ops.boxes import match_boxes
from tests.support.marks import GPU
from tests.support.oracles import make_random_boxes

pytestmark = GPU


def test_kernel_launch_uses_current_stream():
    boxes = make_random_boxes(500)
    source, delayed_copy = boxes.cuda(), torch.zeros(500, 5, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        overlaps = box_iou_rotated(delayed_copy.copy_(source), source)
    torch.cuda.synchronize()
    assert_close(overlaps.cpu(), box_iou_rotated(boxes, boxes))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernel_launch_uses_device_of_tensors():
    boxes = make_random_boxes(50)
    overlaps = box_iou_rotated(boxes.to("cuda:1"), boxes.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_close(overlaps.cpu(), box_iou_rotated(boxes, boxes))


@contextmanager
def record_synchronizations():
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(w.message) for w in recorded_warnings)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("backend", "expected_sync_count"), [("gpu", 0), ("reference_on_gpu", 1)], indirect=["backend"]
)
def test_align_conv_and_match_boxes_synchronize_as_documented(backend, expected_sync_count):
    boxes, weight = make_random_boxes(4096, 1000), torch.randn(8, 8, 3, 3, requires_grad=True)
    x = torch.randn(1, 8, 64, 64, requires_grad=True)
    with record_synchronizations() as get_sync_count:
        align_conv2d(x, boxes.view(1, 64, 64, 5), weight, 8).sum().backward()
        assert get_sync_count() == 0
        best_iou, *_ = match_boxes(boxes, boxes)
        assert get_sync_count() == expected_sync_count
    assert x.grad.any() and (best_iou == 1).all()


TF32_ERROR_SCRIPT = """
import torch
from s2anet.ops import align_conv2d
x, weight = torch.randn(2, 64, 32, 32), torch.randn(64, 64, 3, 3)
boxes = torch.randint(1, 250, (2, 32, 32, 5), device="cuda").float()

def compute_results(dtype):
    inputs = [value.to("cuda", dtype).requires_grad_() for value in (x, weight)]
    out = align_conv2d(inputs[0], boxes, inputs[1], 8)
    return out, *torch.autograd.grad(out.square().sum(), inputs)

for torch.backends.cudnn.allow_tf32 in (False, True):
    pairs = zip(compute_results(torch.float32), compute_results(torch.float64))
    print(*(((actual - exact).norm() / exact.norm()).item() for actual, exact in pairs))
assert not torch.backends.cuda.matmul.allow_tf32  # other matrix products are unaffected
"""


def test_align_conv_uses_tf32_if_cudnn_allows_it():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    # A subprocess is needed because other tests set this variable, and cuBLAS reads it only once.
    env = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    output = subprocess.check_output([sys.executable, "-c", TF32_ERROR_SCRIPT], env=env, text=True)
    float32_errors, tf32_errors = (
        [float(word) for word in line.split()] for line in output.splitlines()[-2:]
    )
    assert max(float32_errors) < 2e-5 and min(tf32_errors) > 1e-4 and max(tf32_errors) < 2e-3
