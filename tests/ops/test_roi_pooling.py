"""RoIAlign and deformable RoI pooling, compared with a plain loop."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from s2anet.ops import sampled_conv
from s2anet.ops.roi_pooling import deform_roi_pool, roi_align
from tests.ops.helpers import assert_same_values_and_gradients
from tests.support.oracles import sample_bilinear

pytestmark = pytest.mark.usefixtures("backend")

# Not sorted by image: inside, across each border, outside, smaller than a cell, and with zero area.
ROIS = [
    [1, 2.3, 1.1, 11.9, 7.2],
    [0, -5.2, -4.1, 6.3, 3.3],
    [1, 8.7, 3.9, 19.1, 15.3],
    [0, 40.0, 40.0, 44.0, 43.0],
    [1, 4.1, 4.2, 4.7, 4.6],
    [0, 3.3, 3.3, 3.3, 3.3],
]


def sample_with_clamped_border(image, x, y):
    _, height, width = image.shape
    if not (-1 <= x <= width and -1 <= y <= height):
        return image[:, 0, 0] * 0
    return sample_bilinear(image, x.clamp(0, width - 1), y.clamp(0, height - 1))


def compute_roi_pool_by_loop(
    input, rois, shape, scale, ratio, mode="avg", aligned=True, offset=None, gamma=0.1
):
    result = input.new_zeros(len(rois), input.shape[1], *shape)
    for r, i, j in itertools.product(range(len(rois)), *map(range, shape)):
        x1, y1, x2, y2 = rois[r, 1:] * scale - (0.5 if aligned else 0)
        w, h = (x2 - x1, y2 - y1) if aligned else (max(x2 - x1, 1), max(y2 - y1, 1))
        if offset is not None:
            x1, y1 = x1 + gamma * w * offset[r, 0, i, j], y1 + gamma * h * offset[r, 1, i, j]
        rows, columns = ratio or math.ceil(h / shape[0]), ratio or math.ceil(w / shape[1])
        samples = [
            sample_with_clamped_border(
                input[int(rois[r, 0])],
                x1 + w / shape[1] * (j + (q + 0.5) / columns),
                y1 + h / shape[0] * (i + (p + 0.5) / rows),
            )
            for p, q in itertools.product(range(rows), range(columns))
        ]
        if samples:
            samples = torch.stack(samples)
            result[r, :, i, j] = samples.mean(0) if mode == "avg" else samples.amax(0)
    return result


def make_features():
    return torch.randn(3, 4, 5, 7, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "options", [(0, "avg", True), (2, "avg", True), (0, "avg", False), (0, "max", True)]
)
def test_roi_align_equals_loop(options, monkeypatch):
    monkeypatch.setattr(sampled_conv, "CPU_CHUNK_BYTES", 1000)  # chunks end inside bins
    x = make_features()
    arguments = x, x.new_tensor(ROIS), (2, 3), 0.5, *options
    assert_same_values_and_gradients(
        roi_align(*arguments), compute_roi_pool_by_loop(*arguments), [x]
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_deform_roi_pool_equals_loop(ratio):
    x = make_features()
    rois, offset = x.new_tensor(ROIS), torch.randn(6, 2, 2, 3).double().requires_grad_()
    actual = deform_roi_pool(x, rois, offset, (2, 3), 0.5, ratio, 0.2)
    expected = compute_roi_pool_by_loop(x, rois, (2, 3), 0.5, ratio, offset=offset, gamma=0.2)
    assert_same_values_and_gradients(actual, expected, [x, offset])


def test_roi_align_with_huge_roi_samples_only_features():
    x = make_features()
    arguments = x, x.new_tensor([[2, -15.2, -3.4, 21.3, 14.1]]), (1, 2), 1.0, 0
    assert_close(roi_align(*arguments), compute_roi_pool_by_loop(*arguments))
    huge = roi_align(x.float(), torch.tensor([[0, -1e9, -1e9, 1e9, 1e9]]), 3)
    assert huge.abs().max() < 1e-9


def test_roi_align_with_invalid_roi_zeroes_only_that_roi():
    x = make_features()
    invalid_rois = [
        [0, math.nan, 0, 4, 4],
        [0, 0, 0, math.inf, 4],
        [3, 0, 0, 4, 4],
        [-1, 0, 0, 4, 4],
    ]
    pooled = roi_align(x, x.new_tensor([*invalid_rois, [0, 4, 4, 0, 0], ROIS[0]]), 2)
    assert not pooled[:-1].any()
    assert_close(pooled[-1:], roi_align(x, x.new_tensor(ROIS[:1]), 2))


@pytest.mark.parametrize("image_count", [0, 2])
def test_deform_roi_pool_without_rois_returns_empty_result_and_zero_gradients(image_count):
    x = torch.randn(image_count, 4, 5, 7, requires_grad=True)
    offset = torch.zeros(0, 2, 2, 3, requires_grad=True)
    pooled = deform_roi_pool(x, torch.zeros(0, 5), offset, (2, 3))
    assert pooled.shape == (0, 4, 2, 3)
    pooled.sum().backward()
    assert not x.grad.any() and offset.grad.shape == offset.shape


def test_roi_align_with_half_precision_keeps_dtype():
    x, rois = make_features().bfloat16(), torch.tensor(ROIS)
    assert_close(roi_align(x, rois, 2), roi_align(x.float(), rois, 2).bfloat16())


def test_roi_pooling_with_invalid_argument_names_it():
    x, rois = make_features(), torch.tensor(ROIS)
    with pytest.raises(ValueError, match=r"rois must have shape \(R, 5\)"):
        roi_align(x, rois[:, 1:], 2)
    with pytest.raises(ValueError, match=r"offset must have shape \(6, 2, 2, 2\)"):
        deform_roi_pool(x, rois, torch.zeros(6, 2, 3, 3), 2)
    with pytest.raises(ValueError, match="pool_mode"):
        roi_align(x, rois, 2, pool_mode="sum")
