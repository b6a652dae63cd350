"""The runner takes a GPU if there is one. These fixtures run it on each device present."""

import pytest
import torch

from tests.support.marks import GPU

DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


@pytest.fixture(params=DEVICES)
def run_device(request, monkeypatch):
    """Also in child processes. A GPU computes in full float32, so that tolerances hold."""
    monkeypatch.setattr("mmengine.device.utils.DEVICE", request.param)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    if request.param == "cpu" and torch.cuda.is_available():
        torch.cuda.init()  # or this process too would lose its GPU, for good
        torch.cuda.device_count()  # which torch remembers from now on
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param
