"""The fused CPU kernels, for every GEMM strip width and work partition."""

import pytest
import torch
import torch.nn.functional as F

from s2anet.ops import align_conv2d, deform_conv2d, reference
from s2anet.ops.backend import use_backend
from s2anet.ops.cpu.winograd import transform_filters, winograd_conv2d
from tests.ops.helpers import load_backend
from tests.support.oracles import make_random_boxes


@pytest.fixture(params=[1, 5], ids="compiled-{}-threads".format, autouse=True)
def thread_count(request):
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with use_backend(load_backend("compiled")):
        yield
    torch.set_num_threads(original_thread_count)


def assert_relatively_close(actual, expected):
    assert (actual - expected).abs().max() <= 3e-5 * expected.abs().max()


def assert_equals_reference(convolve, inputs):
    inputs_float32 = [value.requires_grad_() for value in inputs]
    inputs_float64 = [value.detach().double().requires_grad_() for value in inputs]
    actual = convolve(*inputs_float32)
    actual.backward(grad_output := torch.randn_like(actual))
    with use_backend(reference):
        expected = convolve(*inputs_float64)
        expected.backward(grad_output.double())
    assert_relatively_close(actual, expected)
    for actual_input, expected_input in zip(inputs_float32, inputs_float64, strict=True):
        assert_relatively_close(actual_input.grad, expected_input.grad)


@pytest.mark.parametrize("out_channels", [1, 8, 12, 16, 24, 33, 48, 64, 80, 100, 112])
@pytest.mark.parametrize("shape", [(1, 7, 3, 5), (2, 24, 21, 30)])
def test_winograd_conv_with_any_out_channels_equals_conv2d(out_channels, shape):
    x = torch.randn(shape)
    weight, bias = torch.randn(out_channels, shape[1], 3, 3), torch.randn(out_channels)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    assert_relatively_close(winograd_conv2d(x, transform_filters(weight), bias), expected)


@pytest.mark.parametrize(
    ("channels", "out_channels"), [(5, 19), (16, 16), (48, 32), (80, 48), (32, 112)]
)
@pytest.mark.parametrize("grid_shape", [(1, 1, 1), (2, 23, 25), (3, 4, 101), (1, 600, 1)])
def test_align_conv_and_gradients_equal_float64(channels, out_channels, grid_shape):
    batch_size, height, width = grid_shape
    x = torch.randn(batch_size, channels, height, width)
    weight = torch.randn(out_channels, channels, 3, 3)
    boxes = make_random_boxes(x[:, 0].numel(), 8 * width - 4, (2, 20)).view(*grid_shape, 5).float()
    assert_equals_reference(lambda x, weight: align_conv2d(x, boxes, weight, 8), (x, weight))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("kernel", "groups"), [(3, 1), (3, 2), (1, 1)])
def test_deform_conv_with_mask_and_fixed_offsets_equals_float64(kernel, groups, stride):
    x, weight = torch.randn(2, 32, 13, 17), torch.randn(16, 32, kernel, kernel)
    mask = torch.rand(2, groups * kernel**2, *x[0, 0, ::stride, ::stride].shape)
    offset = 3 * torch.randn(2, 2 * mask.shape[1], *mask.shape[2:])

    def convolve(x, weight):
        return deform_conv2d(x, offset, weight, stride=stride, padding=kernel // 2, mask=mask)

    assert_equals_reference(convolve, (x, weight))


@pytest.mark.parametrize("trainable_indices", [(0,), (0, 1), (0, 1, 2), (1,)], ids=str)
def test_deform_conv_gradients_at_and_beyond_borders_equal_float64(trainable_indices):
    offset = torch.randint(-12, 12, (2, 18, 19, 30)) / 4
    offset[0, :, 3, 4], offset[1, ::2, 5, 6], offset[1, 1::2, 7, 8] = torch.nan, 1e30, -torch.inf
    values = [torch.randn(2, 16, 19, 30), torch.randn(32, 16, 3, 3), torch.rand(2, 9, 19, 30)]

    def convolve(*trainable):
        x, weight, mask = (
            trainable[trainable_indices.index(k)]
            if k in trainable_indices
            else value.to(trainable[0].dtype)
            for k, value in enumerate(values)
        )
        return deform_conv2d(x, offset, weight, padding=1, mask=mask)

    assert_equals_reference(convolve, [values[k] for k in trainable_indices])


@pytest.mark.parametrize("channels", [3, 24])
def test_relu_max_pool_equals_torch_and_propagates_nan(channels):
    x = torch.randn(7, 10, channels)
    x[3, 4, 2] = torch.nan
    actual = torch.empty(4, 5, channels)
    load_backend("compiled").relu_max_pool(x, None, actual)
    expected = F.max_pool2d(x.permute(2, 0, 1).relu(), 3, 2, 1).permute(1, 2, 0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
