"""Copies between the NCHW and NHWC layouts."""

import pytest
import torch

from s2anet.ops.layout import to_nchw, to_nhwc


@pytest.mark.parametrize("shape", [(2, 5, 7, 3), (1, 1, 4, 4), (3, 4, 1, 1), (0, 2, 3, 4)])
@pytest.mark.parametrize(("copy", "order"), [(to_nhwc, (0, 2, 3, 1)), (to_nchw, (0, 3, 1, 2))])
def test_layout_copy_values_and_gradients_equal_permute(copy, order, shape):
    x = torch.randn(shape, requires_grad=True)
    actual, expected = copy(x * 1).relu_(), x.permute(order).relu()
    assert actual.is_contiguous()
    assert torch.equal(actual, expected)
    grad_output = torch.randn(expected.shape)
    assert torch.equal(*(torch.autograd.grad(y, x, grad_output)[0] for y in (actual, expected)))
