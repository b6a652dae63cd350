"""Backend loading and assertions that the operator tests share."""

import hashlib
import os
from functools import cache
from pathlib import Path

import torch
from torch.testing import assert_close

from s2anet.ops import box_iou_rotated, library, reference
from s2anet.ops.backend import get_backend, load_compiled_backend
from s2anet.ops.cpu.kernels import CpuKernels
from s2anet.ops.cuda_kernels import CudaKernels
from s2anet.ops.reference.sampling import SamplePoints
from tests.emulation.build import build_test_library


@cache
def load_backend(name):
    """Return the "compiled", "emulated" or "gpu" backend, or else the reference implementation.

    TEST_CPU_LIBRARY and TEST_EMULATED_LIBRARY override the paths of the first two libraries.
    """
    if name == "compiled":
        path = os.environ.get("TEST_CPU_LIBRARY") or library.get_installed_path("cpu")
        return CpuKernels(library.load_cpu(Path(path)))
    if name == "emulated":
        path = os.environ.get("TEST_EMULATED_LIBRARY") or build_test_library("cuda")
        return CudaKernels(library.load_cuda(Path(path), 0))
    if name == "gpu":
        backend, fallback_reason = load_compiled_backend(torch.device("cuda", 0))
        assert fallback_reason is None
        return backend
    return reference


def assert_same_values_and_gradients(actual, expected, inputs):
    """Compare two results, and their gradients for `inputs` under a random output gradient."""
    assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, inputs, grad_output) for out in (actual, expected)))


def compute_kernel_digest():
    """Return a hash of the exact results of the IoU and gather kernels for fixed inputs."""
    boxes = torch.arange(2000.0).view(-1, 5).mul(0.37).remainder(41)
    features, columns = torch.arange(7000.0).view(1, 10, 10, 70), torch.empty(400, 1, 70)
    samples = SamplePoints((boxes[:, :2] / 4).view(400, 1, 1, 2), None, 0, 400)
    get_backend(boxes.device).gather(features, samples, columns)
    results = box_iou_rotated(boxes, boxes), columns
    return hashlib.sha1(b"".join(result.numpy().tobytes() for result in results)).hexdigest()
