"""AlignConv and deformable convolution, compared with plain loops and with conv2d."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from s2anet.ops import align_conv2d, deform_conv2d, sampled_conv
from tests.ops.helpers import assert_same_values_and_gradients
from tests.support.oracles import make_random_boxes, sample_bilinear

pytestmark = pytest.mark.usefixtures("backend")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def set_chunk_bytes(size, monkeypatch):
    for name in ("CPU_CHUNK_BYTES", "ACCELERATOR_CHUNK_BYTES"):
        monkeypatch.setattr(sampled_conv, name, size)


def make_cell_boxes(batch_size, height, width):
    return make_random_boxes(batch_size * height * width, 40).view(batch_size, height, width, 5)


def compute_align_conv_by_loop(x, boxes, weight, stride):
    out = x.new_zeros(len(x), len(weight), *x.shape[2:])
    kh, kw = weight.shape[2:]
    for n, i, j, p, q in itertools.product(*map(range, (*boxes.shape[:3], kh, kw))):
        cx, cy, w, h, theta = boxes[n, i, j]
        local_x, local_y = (q - kw // 2) * w / kw, (p - kh // 2) * h / kh
        px = (cx + local_x * theta.cos() - local_y * theta.sin()) / stride
        py = (cy + local_x * theta.sin() + local_y * theta.cos()) / stride
        out[n, :, i, j] += weight[:, :, p, q] @ sample_bilinear(x[n], px, py)
    return out


def compute_deform_conv_by_loop(x, offset, weight, bias, stride, padding, dilation, mask):
    out = bias[None, :, None, None].repeat(len(x), 1, *offset.shape[2:])
    kh, kw = weight.shape[2:]
    offset_groups, groups = mask.shape[1] // (kh * kw), x.shape[1] // weight.shape[1]
    for n, i, j, p, q in itertools.product(*map(range, (len(x), *offset.shape[2:], kh, kw))):
        values = []
        for group, channels in enumerate(x[n].chunk(offset_groups)):
            tap = (group * kh + p) * kw + q
            py = i * stride[0] - padding[0] + p * dilation[0] + offset[n, 2 * tap, i, j]
            px = j * stride[1] - padding[1] + q * dilation[1] + offset[n, 2 * tap + 1, i, j]
            values.append(sample_bilinear(channels, px, py) * mask[n, tap, i, j])
        group_pairs = zip(
            weight[:, :, p, q].chunk(groups), torch.cat(values).chunk(groups), strict=True
        )
        out[n, :, i, j] += torch.cat([w @ v for w, v in group_pairs])
    return out


@pytest.mark.parametrize("kernel", [(3, 3), (1, 5)])
@pytest.mark.parametrize("chunk_bytes", [20_000, 1 << 20])  # the small one splits images
def test_align_conv_equals_loop(kernel, chunk_bytes, monkeypatch):
    set_chunk_bytes(chunk_bytes, monkeypatch)
    x, weight = randn(2, 37, 3, 5), randn(4, 37, *kernel)
    boxes = make_cell_boxes(2, 3, 5).double().requires_grad_()
    assert_same_values_and_gradients(
        align_conv2d(x, boxes, weight, 8),
        compute_align_conv_by_loop(x, boxes, weight, 8),
        (x, boxes, weight),
    )


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (6, 2)])
def test_deform_conv_equals_loop(groups, offset_groups, monkeypatch):
    set_chunk_bytes(1500, monkeypatch)
    x, weight, bias = randn(2, 6, 5, 4), randn(12, 6 // groups, 3, 2), randn(12)
    offset, mask = randn(2, offset_groups * 12, 3, 2), randn(2, offset_groups * 6, 3, 2)
    arguments = x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask
    assert_same_values_and_gradients(
        deform_conv2d(*arguments),
        compute_deform_conv_by_loop(*arguments),
        (x, offset, weight, bias, mask),
    )


# On a GPU: less than one pack, less than one thread group, and several iterations.
@pytest.mark.parametrize("channels", [3, 24, 300])
@pytest.mark.parametrize("has_trainable_points", [False, True])
def test_deform_conv_with_one_group_and_mask_equals_loop(
    channels, has_trainable_points, monkeypatch
):
    """On a GPU, the backward pass of this case uses the inverse index."""
    set_chunk_bytes(50_000, monkeypatch)
    x, weight, bias = randn(2, 4, 4, 3), randn(channels, 4, 3, 2), randn(channels)
    offset, mask = (randn(2, k, 4, 2).requires_grad_(has_trainable_points) for k in (12, 6))
    arguments = x, offset, weight, bias, (1, 1), (1, 0), (1, 1), mask
    inputs = (x, weight, offset, mask) if has_trainable_points else (x, weight)
    assert_same_values_and_gradients(
        deform_conv2d(*arguments), compute_deform_conv_by_loop(*arguments), inputs
    )


def test_align_conv_with_fixed_boxes_equals_trainable_boxes():
    """A kernel computes the sampling points of fixed boxes, and torch those of trainable ones."""
    x, weight, boxes = randn(2, 3, 4, 5), randn(2, 3, 3, 5), make_cell_boxes(2, 4, 5).double()
    expected = align_conv2d(x, boxes.clone().requires_grad_(), weight, 8)
    assert_same_values_and_gradients(align_conv2d(x, boxes, weight, 8), expected, (x, weight))


@pytest.mark.parametrize("shape", [(33, 8, 6, 7), (1, 8, 1, 2), (0, 8, 4, 4), (2, 96, 40, 50)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_conv_with_points_on_grid_equals_conv2d(shape, layout):
    batch_size, channels, height, width = shape
    x, weight = randn(*shape).contiguous(memory_format=layout), randn(5, channels, 3, 3)
    ys, xs = torch.meshgrid(torch.arange(height) * 4.0, torch.arange(width) * 4.0, indexing="ij")
    axis_aligned = torch.stack([xs - 6, ys - 6, xs + 6, ys + 6], -1).expand(batch_size, -1, -1, -1)
    for actual in (
        align_conv2d(x, axis_aligned, weight, 4),
        deform_conv2d(x, x.new_zeros(batch_size, 18, height, width), weight, padding=1),
    ):
        assert actual.is_contiguous(memory_format=layout)
        assert_same_values_and_gradients(actual, F.conv2d(x, weight, padding=1), (x, weight))


@pytest.mark.parametrize("invalid_value", [float("nan"), float("inf"), -1e30])
def test_align_conv_with_invalid_box_zeroes_only_its_cell(invalid_value):
    x, weight, boxes = randn(1, 4, 5, 5), randn(3, 4, 3, 3), make_cell_boxes(1, 5, 5)
    expected = align_conv2d(x, boxes, weight, 8).detach().clone()
    expected[0, :, 2, 3] = 0
    boxes[0, 2, 3, 0] = invalid_value
    actual = align_conv2d(x, boxes, weight, 8)
    assert_close(actual, expected)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(actual.sum(), (x, weight)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_align_conv_under_autocast_keeps_points_in_float32(dtype):
    x = torch.randint(-4, 5, (1, 4, 1, 600)).float().requires_grad_()
    weight = torch.randint(-1, 2, (3, 4, 1, 1)).float().requires_grad_()
    # 16 bits cannot represent these points, but they represent every value sampled at them.
    boxes = torch.zeros(1, 1, 600, 5)
    boxes[..., 0] = torch.arange(600) + 0.25
    expected = align_conv2d(x, boxes, weight, 1)
    with torch.autocast(x.device.type, dtype):
        actual = align_conv2d(x, boxes, weight, 1)
    assert actual.dtype == dtype and torch.equal(actual.float(), expected)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (actual, expected)))


def test_align_conv_saves_no_columns_for_backward():
    x, saved_sizes = randn(1, 64, 10, 10), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved_sizes.append(t.numel()), lambda t: t
    ):
        align_conv2d(x, make_cell_boxes(1, 10, 10), randn(2, 64, 3, 3), 8)
    assert max(saved_sizes) == x.numel()


def test_align_conv_second_derivative_raises():
    x = randn(1, 2, 3, 3)
    out = align_conv2d(x, make_cell_boxes(1, 3, 3), randn(2, 2, 3, 3), 8)
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


def test_conv_with_invalid_argument_names_it():
    x, weight, boxes = torch.zeros(1, 4, 5, 6), torch.zeros(2, 4, 3, 3), make_cell_boxes(1, 5, 6)
    with pytest.raises(ValueError, match=r"boxes must have shape \(1, 5, 6, 5\).*got \(1, 6, 5, 5"):
        align_conv2d(x, boxes.transpose(1, 2), weight, 8)
    with pytest.raises(ValueError, match="incompatible with an input of 4 channels"):
        align_conv2d(x, boxes, weight[:, :3], 8)
    with pytest.raises(TypeError, match=r"weight is torch\.float64"):
        align_conv2d(x, boxes, weight.double(), 8)
    with pytest.raises(ValueError, match="weight on meta"):
        align_conv2d(x, boxes, weight.to("meta"), 8)
    with pytest.raises(ValueError, match="got 17 offset channels"):
        deform_conv2d(x, torch.zeros(1, 17, 3, 4), weight)
    with pytest.raises(ValueError, match=r"mask must have shape \(1, 9, 3, 4\)"):
        deform_conv2d(x, torch.zeros(1, 18, 3, 4), weight, mask=torch.zeros(1, 9, 5, 6))
