"""The operators under torch.compile and with fake tensors."""

import pytest
import torch
from torch.testing import assert_close

from s2anet.ops import (
    align_conv2d,
    box_iou_rotated,
    deform_conv2d,
    patches,  # noqa: F401  (registers its operator)
    sampled_sum,  # noqa: F401  (registers its operators)
)
from tests.support.oracles import make_random_boxes

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("backend")]


def make_sample_inputs():
    conv_inputs = [torch.rand(s) for s in ((2, 4, 5, 6), (2, 7, 3, 2, 2), (2, 7, 3, 2), (2, 4, 9))]
    a, b = make_random_boxes(6, 30), make_random_boxes(6, 30)
    sample_inputs, sum_inputs = (
        (conv_inputs[0], torch.rand(5, 2) * 3),
        (torch.rand(5), torch.tensor([0, 0, 2, 1, 2])),
    )

    pool, tiles = torch.randint(256, (48,)).byte(), torch.tensor([0, 4, 4]).expand(2, 1, 1, 3)

    def require_grad(*tensors):
        return tuple(tensor.clone().requires_grad_() for tensor in tensors)

    return {
        "tap_points": (a.view(2, 3, 5), 3, 2, 8.0),
        "sampled_conv": require_grad(*conv_inputs),
        "sampled_conv_backward": (torch.rand(2, 7, 8), *conv_inputs, [True, False, True]),
        "sampled_sum": (*require_grad(*sample_inputs), *sum_inputs, [2, 3], 3),
        "sampled_sum_backward": (torch.rand(3, 6), *sample_inputs, *sum_inputs, [2, 3], True),
        "overlap_matrix": (a, b[:4], False),
        "overlap_pairs": (*require_grad(a, b), True),
        "overlap_pairs_backward": (a, b, False, torch.rand(6)),
        "match": (a, b[:4]),
        "enclosing_boxes": (a[:, :2], b.view(2, 3, 5), torch.randint(2, (2, 3)), 2),
        "warp_patches": (pool, tiles, torch.rand(2, 1, 1, 2, 3), torch.rand(2, 1, 1, 3, 4), 5),
        "nms": (a, torch.rand(6), torch.randint(2, (6,)), 0.1),
    }


def test_all_operators_pass_opcheck():
    cases = make_sample_inputs()
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("s2anet::")]
    assert sorted(names) == sorted(f"s2anet::{name}" for name in cases)
    for name, arguments in cases.items():
        results = torch.library.opcheck(getattr(torch.ops.s2anet, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}, name


def test_compile_with_dynamic_shapes_needs_one_graph():
    def run_operators(x, boxes, offset, weight):
        overlap = box_iou_rotated(boxes.flatten(0, 2), boxes.flatten(0, 2) + 1, aligned=True)
        aligned = align_conv2d(x, boxes, weight, 8)
        return deform_conv2d(aligned, offset, weight, padding=1).sum() + overlap.sum()

    torch.compiler.reset()
    compiled = torch.compile(run_operators, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, (batch_size, height, width) in (
        ("default", (2, 6, 7)),
        ("fail_on_recompile", (9, 4, 11)),
    ):
        shapes = (batch_size, 8, height, width), (batch_size, 18, height, width), (8, 8, 3, 3)
        x, offset, weight = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
        boxes = (
            make_random_boxes(batch_size * height * width)
            .double()
            .view(batch_size, height, width, 5)
            .clone()
        )
        inputs = [value.requires_grad_() for value in (x, boxes, offset, weight)]
        with torch.compiler.set_stance(stance):
            actual = compiled(*inputs)
        expected = run_operators(*inputs)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))
