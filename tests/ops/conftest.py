"""Fixtures that run the operator tests on every backend."""

import pytest
import torch

from s2anet.ops.backend import use_backend
from tests.ops.helpers import load_backend
from tests.support.marks import GPU


@pytest.fixture(
    params=[
        *("compiled", "reference", "emulated"),
        *(pytest.param(name, marks=GPU) for name in ("gpu", "reference_on_gpu")),
    ]
)
def backend(request):
    device = "cuda" if "gpu" in request.param else "cpu"
    with use_backend(load_backend(request.param)), torch.device(device):
        yield request.param


@pytest.fixture
def emulated():
    return load_backend("emulated")
