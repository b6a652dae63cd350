"""Regression tests for bugs that users have reported in other implementations of these ops."""

import gc
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from s2anet import AlignConv, DeformConv2d, ORConv2d
from s2anet.ops import align_conv2d, box_iou_rotated, deform_conv2d, nms_rotated
from s2anet.ops.backend import get_backend
from s2anet.ops.reference.sampling import SamplePoints
from tests.support.marks import GPU
from tests.support.oracles import make_random_boxes

pytestmark = pytest.mark.usefixtures("backend")


def make_fractional_offsets(*shape):
    """Return non-integer offsets, because bilinear sampling is not differentiable at integers."""
    return torch.randint(-2, 2, shape) + 0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)


def check_deform_conv(shape, offset_groups, fast_mode):
    batch_size, channels, height, width = shape
    layer = DeformConv2d(channels, channels, 3, padding=1).double()
    x = torch.randn(shape, dtype=torch.float64)
    offset = make_fractional_offsets(batch_size, offset_groups * 18, height, width)
    mask = torch.rand_like(offset[:, ::2])

    def forward(x, offset, mask, weight, bias):
        parameters = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, (x, offset, mask))

    inputs = [value.requires_grad_() for value in (x, offset, mask, layer.weight, layer.bias)]
    # On a GPU, atomic additions change the last bits between runs.
    nondet_tol = 1e-9 if x.is_cuda else 0
    assert torch.autograd.gradcheck(forward, inputs, fast_mode=fast_mode, nondet_tol=nondet_tol)


def test_deform_conv_at_small_size_passes_full_gradcheck():
    check_deform_conv((1, 2, 2, 3), offset_groups=2, fast_mode=False)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "backend",
    [
        "compiled",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("reference", "emulated")),
        pytest.param("gpu", marks=GPU),
    ],
    indirect=True,
)
def test_deform_conv_at_real_size_passes_fast_gradcheck():
    """The full Jacobian at this size would need 40,000 GiB."""
    check_deform_conv((2, 256, 80, 80), offset_groups=4, fast_mode=True)


@pytest.mark.parametrize("shape", [(0, 4, 5, 6), (2, 4, 0, 6)])
def test_ops_with_empty_inputs_return_empty_results_and_zero_gradients(shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(3, 4, 3, 3, requires_grad=True)
    boxes = torch.ones(shape[0], *shape[2:], 5, requires_grad=True)
    out = align_conv2d(x, boxes, weight, 8)
    assert out.shape == (shape[0], 3, *shape[2:])
    out.sum().backward()
    assert (x.grad.shape, boxes.grad.shape) == (x.shape, boxes.shape)
    assert torch.equal(weight.grad, torch.zeros_like(weight))

    empty = torch.zeros(0, 5, requires_grad=True)
    box_iou_rotated(empty, empty, aligned=True).sum().backward()
    assert empty.grad.shape == (0, 5)


def test_deform_conv_with_padded_empty_input_returns_zeros():
    x, offset = torch.zeros(1, 2, 0, 3), torch.randn(1, 2, 2, 5, requires_grad=True)
    out = deform_conv2d(x, offset, torch.ones(4, 2, 1, 1), padding=1)
    out.sum().backward()
    assert out.shape == (1, 4, 2, 5) and not out.any() and not offset.grad.any()


def require_gpu_memory(backend, gigabytes):
    if "gpu" in backend:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
            pytest.skip(f"needs {gigabytes} GB on the GPU")


@pytest.mark.slow
def test_deform_conv_beyond_2_31_elements_is_correct(backend):
    require_gpu_memory(backend, 19)
    side, channels = 4100, 128
    features = torch.empty(1, side, side, channels)  # 8.6 GB, of which few pages are touched
    assert features.numel() > 2**31
    features[0, -2:, -2:] = corner = torch.randn(2, 2, channels)
    features[0, :2, :2] = 0
    x = features.permute(0, 3, 1, 2).requires_grad_()
    offset = torch.full((1, 2, 1, 1), side - 1.5, requires_grad=True)
    out = deform_conv2d(x, offset, torch.eye(channels)[..., None, None], stride=side)
    assert_close(out.flatten(), corner.mean(dim=(0, 1)))
    grad_x, grad_offset = torch.autograd.grad(out.sum(), (x, offset))
    assert (grad_x[0, :, -2:, -2:] == 0.25).all() and grad_x.sum() == channels
    expected_grad = torch.stack([corner.diff(dim=0).sum(), corner.diff(dim=1).sum()]) / 2
    assert_close(grad_offset.flatten(), expected_grad, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_iou_matrix_beyond_2_31_elements_is_correct(backend):
    require_gpu_memory(backend, 10)
    count = 46_400
    boxes = torch.tensor([0.0, 0, 2, 1, 0.3]).repeat(count, 1)
    boxes[:, 0] = torch.arange(count) * 4
    overlaps = box_iou_rotated(boxes, boxes)
    assert overlaps.numel() > 2**31
    assert (overlaps.diagonal() == 1).all() and overlaps.sum() == count


def test_layers_after_to_use_new_device_and_dtype():
    for layer in (AlignConv(4, 8), DeformConv2d(4, 8, 3), ORConv2d(4, 8)):
        assert not any(isinstance(value, torch.Tensor) for value in vars(layer).values())
    x = torch.empty(2, 4, 5, 5, device="meta", dtype=torch.float64)
    for layer, extra_inputs in (
        (AlignConv(4, 8), (x.new_empty(2, 5, 5, 5), 8)),
        (DeformConv2d(4, 8, 3, padding=1), (x.new_empty(2, 18, 5, 5),)),
        (ORConv2d(4, 8), ()),
    ):
        out = layer.to("meta", torch.float64)(x, *extra_inputs)
        assert (out.shape, out.dtype, out.device) == ((2, 8, 5, 5), x.dtype, x.device)


def test_ops_with_changing_sizes_leak_no_tensors():
    layer = AlignConv(4, 4)

    def count_tensors_after(sizes):
        for size in sizes:
            boxes = make_random_boxes(size * size)
            layer(torch.randn(1, 4, size, size), boxes.view(1, size, size, 5), 8).sum().backward()
            nms_rotated(boxes, boxes[:, 0], 0.5)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    assert count_tensors_after([2]) >= count_tensors_after(range(3, 15))


def test_box_ops_with_mixed_devices_name_each_device():
    boxes, meta_boxes = make_random_boxes(3), torch.empty(3, 5, device="meta")
    with pytest.raises(ValueError, match=r"one device, got a on .*, b on meta"):
        box_iou_rotated(boxes, meta_boxes)
    with pytest.raises(ValueError, match="labels on meta"):
        nms_rotated(boxes, boxes[:, 0], 0.5, meta_boxes[:, 0].long())


def to_strided(tensor):
    """Return the values of `tensor` with a non-unit stride and an odd storage offset."""
    return torch.stack([tensor * 0, tensor], dim=-1)[..., 1]


def to_misaligned(tensor):
    """Return `tensor` channels-last and dense, but not aligned to 16 bytes."""
    flat = torch.cat([tensor.new_zeros(1), tensor.permute(0, 2, 3, 1).flatten()])[1:]
    return flat.view(tensor.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


def to_channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("convert_layout", [to_strided, to_misaligned, to_channels_last])
def test_deform_conv_is_independent_of_memory_layout(convert_layout):
    shapes = (3, 8, 4, 5), (3, 18, 4, 5), (6, 8, 3, 3), (3, 9, 4, 5)
    values = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    grad_output = torch.randn(3, 6, 4, 5, dtype=torch.float64)

    def run_deform_conv(convert_layout):
        x, offset, weight, mask = inputs = [convert_layout(v).requires_grad_() for v in values]
        out = deform_conv2d(x, offset, weight, padding=1, mask=mask)
        return out, *torch.autograd.grad(out, inputs, convert_layout(grad_output))

    assert_close(run_deform_conv(convert_layout), run_deform_conv(torch.clone))


def test_box_ops_are_independent_of_strides():
    a, b, scores = make_random_boxes(40), make_random_boxes(40), torch.rand(40)
    assert torch.equal(box_iou_rotated(to_strided(a), b.T.contiguous().T), box_iou_rotated(a, b))
    assert torch.equal(
        nms_rotated(to_strided(a), to_strided(scores), 0.2), nms_rotated(a, scores, 0.2)
    )


def test_state_dict_is_independent_of_memory_format():
    for make_layer in (
        lambda: AlignConv(4, 8),
        lambda: DeformConv2d(4, 8, 3),
        lambda: ORConv2d(4, 8),
    ):
        layer = make_layer()
        channels_last_layer = make_layer().to(memory_format=torch.channels_last)
        channels_last_layer.load_state_dict(layer.state_dict())
        assert_close(channels_last_layer.state_dict(), layer.state_dict(), atol=0, rtol=0)
    x = torch.randn(1, 4, 5, 5)
    assert_close(channels_last_layer(x), layer(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [5, 16])
def test_align_conv_with_16_bit_storage_accumulates_in_float32(dtype, channels):
    """All 3,000 points read one cell: a 16-bit sum of their gradients would saturate at 2,048."""
    x = torch.randn(1, channels, 1, 3000).to(dtype).requires_grad_()
    boxes = torch.tensor([1500.25, 0, 1, 1, 0]).repeat(1, 1, 3000, 1).requires_grad_()
    weight = torch.eye(channels, dtype=dtype)[..., None, None].requires_grad_()
    out = align_conv2d(x, boxes, weight, 1)
    out.sum().backward()
    left, right = x.detach()[0, :, 0, 1500:1502].float().T
    assert_close(out[0, :, 0, -1], (0.75 * left + 0.25 * right).to(dtype))
    assert_close(x.grad[0, 0, 0, 1499:1502], x.new_tensor([0, 2250, 750]))
    assert_close(boxes.grad[0, 0, 0, 0], (right - left).sum())
    assert weight.grad.dtype == dtype


EXTREME_VALUES = torch.tensor(
    [float("nan"), float("inf"), -float("inf"), 3e38, -3e38, 1e19, 2.0**31, 1e-38, 0]
)


def inject_extreme_values(tensor):
    extreme_values = EXTREME_VALUES.to(tensor)[torch.randint(len(EXTREME_VALUES), tensor.shape)]
    return tensor.where(torch.rand(tensor.shape) > 0.15, extreme_values)


def test_deform_conv_with_extreme_offsets_reads_zeros():
    x, weight = torch.randn(2, 8, 6, 5, requires_grad=True), torch.randn(3, 8, 3, 3)
    offset = inject_extreme_values(torch.randn(2, 36, 6, 5)).requires_grad_()
    clamped_offset = offset.detach().nan_to_num(99).clamp(-99, 99)
    out = deform_conv2d(x, offset, weight, padding=1)
    assert_close(out, deform_conv2d(x, clamped_offset, weight, padding=1))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (x, offset)))


@pytest.mark.parametrize("scale", [None, 1e100, 1e270])
def test_iou_with_extreme_boxes_stays_in_unit_range(scale):
    boxes = inject_extreme_values(make_random_boxes(300))
    if scale:
        boxes = boxes.double()
        boxes = boxes.where(boxes.abs() < 1e9, boxes * scale)
    overlaps = box_iou_rotated(boxes, boxes)
    assert overlaps.min() >= 0 and overlaps.max() <= 1 and torch.equal(overlaps, overlaps.T)
    keep_indices = nms_rotated(boxes, torch.rand(300), 0.3)
    assert overlaps[keep_indices][:, keep_indices].fill_diagonal_(0).max() <= 0.3


@pytest.mark.parametrize("groups", [1, 2])
def test_align_conv_gradient_in_deterministic_mode_is_reproducible(backend, monkeypatch, groups):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x, weight = torch.randn(2, 8, 20, 20, requires_grad=True), torch.randn(8, 8 // groups, 3, 3)
    boxes = make_random_boxes(800, 10, (2, 9)).view(2, 20, 20, 5)  # many points share each cell

    def compute_gradient():
        return torch.autograd.grad(align_conv2d(x, boxes, weight, 8).square().sum(), x)[0]

    nondeterministic = compute_gradient()
    if backend in ("emulated", "gpu"):
        monkeypatch.setattr(get_backend(x.device).library, "s2anet_scatter", None)  # uses atomics
    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN
    try:
        first, second = compute_gradient(), compute_gradient()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    assert_close(first, nondeterministic, atol=1e-4 * nondeterministic.abs().max().item(), rtol=0)


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_inverse_index_in_deterministic_mode_is_sorted(emulated):
    points = torch.rand(600, 2, 1, 2, device="cpu") * 2  # in four quads of a 3 x 3 feature map
    torch.use_deterministic_algorithms(True)
    try:
        _, heads, next_samples = emulated.build_inverse_index(
            SamplePoints(points, None, 0, 600), 3, 3
        )
    finally:
        torch.use_deterministic_algorithms(False)
    for y, x, tap in product(range(4), range(4), range(2)):
        sample_list = [heads[0, y, x, tap].item()]
        while sample_list[-1] >= 0:
            sample_list.append(next_samples.view(-1)[sample_list[-1]].item())
        quads = (points[:, tap, 0].floor() + 1).tolist()
        assert sample_list[:-1] == [
            2 * row + tap for row, quad in enumerate(quads) if quad == [x, y]
        ]


def test_direct_operator_call_with_invalid_shapes_raises(backend):
    if "reference" in backend:
        pytest.skip("the reference ops pass no pointers")
    with pytest.raises(ValueError, match=r"shape \(3, 5\)"):
        torch.ops.s2anet.overlap_pairs(make_random_boxes(3), make_random_boxes(2), False)
    features, points = torch.zeros(1, 2, 2, 4), torch.zeros(5, 1, 1, 2)
    with pytest.raises(ValueError, match="incompatible with features"):
        get_backend(points.device).gather(
            features, SamplePoints(points, None, 0, 4), torch.empty(5, 1, 4)
        )
