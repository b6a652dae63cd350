"""Offsets beyond 2^32, in arrays of which only the last pages are accessed."""

import mmap

import pytest
import torch
from torch.testing import assert_close

from s2anet.ops.backend import get_backend
from s2anet.ops.reference.sampling import SamplePoints

CHANNELS, COUNT = 1 << 16, (1 << 16) + 3
MAP_NORESERVE = 0x4000  # Linux's value; the mmap module has it from Python 3.13


def allocate_lazy_zeros(*shape):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    pages = mmap.mmap(-1, 4 * torch.Size(shape).numel(), flags)
    return torch.frombuffer(pages, dtype=torch.float32).view(shape)


@pytest.mark.parametrize("backend", ["compiled", "reference", "emulated"], indirect=True)
def test_sampling_beyond_2_32_elements_reads_last_image(backend):
    kernels, features = get_backend(torch.device("cpu")), allocate_lazy_zeros(COUNT, 1, 1, CHANNELS)
    features[-1] = values = torch.randn(CHANNELS)
    samples = SamplePoints(torch.tensor([0.25, 0]).view(1, 1, 1, 2), None, COUNT - 1, 1)
    columns = torch.empty(1, 1, CHANNELS)
    kernels.gather(features, samples, columns)
    assert_close(columns[0, 0], 0.75 * values)
    grad_points, _ = kernels.gather_backward_points(features, samples, columns)
    assert_close(grad_points[0, 0, 0, 0], -0.75 * values.square().sum(), rtol=1e-4, atol=0)
    kernels.scatter(features, samples, columns)
    assert_close(features[-1, 0, 0], (1 + 0.75**2) * values)


def test_gather_transposed_beyond_2_32_elements_reads_last_row(emulated):
    vectors, points = allocate_lazy_zeros(COUNT, CHANNELS), torch.zeros(COUNT, 1, 1, 2)
    vectors[-1] = torch.randn(CHANNELS)
    inverse_index = emulated.build_inverse_index(SamplePoints(points, None, 0, 1), 1, 1)
    sums = torch.empty(1, 1, CHANNELS)
    emulated.gather_transposed(vectors, inverse_index, COUNT - 1, sums)
    assert torch.equal(sums[0, 0], vectors[-1])
