"""Backend selection, threading, instruction sets and the self-check."""

import os
import re
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch

from s2anet.ops import align_conv2d, backend, box_iou_rotated, library, reference, self_check
from tests.ops.helpers import compute_kernel_digest
from tests.support.oracles import make_random_boxes
from tests.support.paths import REPOSITORY_ROOT


def test_cpu_kernels_with_baseline_instruction_set_give_identical_bits():
    script = "from tests.ops import helpers; print(helpers.compute_kernel_digest())"
    env = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, env=env)
    assert output.decode().strip() == compute_kernel_digest()


def test_find_torch_thread_pool_returns_address():
    assert library.find_torch_thread_pool() is not None


@pytest.mark.parametrize(("channels", "out_channels"), [(100, 1), (32, 16)])
def test_align_conv_gradient_is_independent_of_thread_count(channels, out_channels):
    x = torch.randn(1, channels, 40, 40, requires_grad=True)
    boxes, weight = (
        make_random_boxes(1600).view(1, 40, 40, 5),
        torch.randn(out_channels, channels, 3, 3),
    )
    original_thread_count, grads = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            grads += torch.autograd.grad(align_conv2d(x, boxes, weight, 5).sum(), x)
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(*grads)


@pytest.fixture
def uncached_backend_selection(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("S2ANET_CUDA", "0")  # builds nothing
    monkeypatch.setattr(library, "get_installed_path", lambda device_type: Path(__file__))
    for function in (backend.load_compiled_backend, backend._warn_once):
        monkeypatch.setattr(backend, function.__name__, cache(function.__wrapped__))


def raise_driver_error(path, device):
    raise OSError("CUDA driver version is insufficient for CUDA runtime version")


@pytest.mark.parametrize(
    ("device", "patch", "message"),
    [
        (
            "cuda",
            (library, "get_installed_path", lambda device_type: Path("none")),
            r"^.*not built.*pip install \"\.\[cuda\]\"$",
        ),
        (
            "cuda",
            (library, "load_cuda", raise_driver_error),
            "driver version is insufficient.*CUDA 12",
        ),
        ("cuda", (torch.version, "hip", "6.4"), "no compiled kernels for ROCm"),
        ("mps", None, "no compiled kernels for mps"),
    ],
)
def test_get_backend_without_kernels_warns_once_and_returns_reference(
    uncached_backend_selection, monkeypatch, device, patch, message
):
    if patch:
        monkeypatch.setattr(*patch)
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        assert {backend.get_backend(torch.device(device, k)) for k in (0, 1, 0)} == {reference}
    (warning,) = recorded_warnings
    assert re.search(message, str(warning.message))


def test_self_check_on_emulated_backend_passes(emulated):
    with backend.use_backend(emulated):
        checks = self_check.check_kernels(torch.device("cpu"))
    assert len(checks) == 20 and all(check.passed for check in checks)


def test_kernel_call_with_cuda_error_raises_runtime_error(emulated, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 7)
    with backend.use_backend(emulated), pytest.raises(RuntimeError, match="failed: invalid device"):
        box_iou_rotated(make_random_boxes(2), make_random_boxes(2))
