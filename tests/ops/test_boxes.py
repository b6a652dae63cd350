"""Rotated IoU, matching and NMS, compared with shapely and with plain loops."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from s2anet.ops import box_iou_rotated, nms_rotated
from s2anet.ops.boxes import match_boxes
from s2anet.ops.reference import search
from tests.support import oracles
from tests.support.oracles import make_random_boxes

pytestmark = pytest.mark.usefixtures("backend")


def shift_along_width(a, fraction):
    step = a[:, 2:3] * fraction * torch.stack([a[:, 4].cos(), a[:, 4].sin()], 1)
    return torch.cat([a[:, :2] + step, a[:, 2:]], 1)


PAIR_GENERATORS = {
    "generic": lambda a: a + torch.randn_like(a) * torch.tensor([8, 8, 0.3, 0.3, 1]),
    "identical": lambda a: a,
    "swapped sides": lambda a: a[:, [0, 1, 3, 2, 4]] + torch.eye(5)[4] * math.pi / 2,
    "one pixel longer": lambda a: a + torch.eye(5)[2],
    "shifted along an edge": lambda a: shift_along_width(a, 0.5),
    "touching": lambda a: shift_along_width(a, 1),
    "slightly rotated": lambda a: a + torch.eye(5)[4] * 1e-6,
    "thin and crossing": lambda a: a * torch.tensor([1, 1, 20, 1e-3, -1]),
}


@pytest.mark.parametrize("pair_type", PAIR_GENERATORS)
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_iou_aligned_equals_shapely(pair_type, mode):
    a = make_random_boxes(150, extent=20_000)
    b = PAIR_GENERATORS[pair_type](a)
    expected = [oracles.compute_exact_iou(p, q, mode) for p, q in zip(a, b, strict=True)]
    actual = box_iou_rotated(a, b, mode, aligned=True)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)
    assert torch.equal(box_iou_rotated(a, b, aligned=True), box_iou_rotated(b, a, aligned=True))
    assert actual.min() >= 0 and actual.max() <= 1
    assert torch.equal(box_iou_rotated(a, b, mode).diagonal(), actual)


def test_iou_aligned_equals_stored_exact_values(shared):
    cases = json.loads((shared / "reference/iou_cases.json").read_text())
    a, b, expected = (torch.tensor([case[key] for case in cases]) for key in ("a", "b", "iou"))
    assert_close(box_iou_rotated(a, b, aligned=True), expected, atol=1e-6, rtol=0)


def test_iou_matrix_equals_shapely_and_is_symmetric():
    a, b = make_random_boxes(30, 200), make_random_boxes(70, 200)
    actual, expected = box_iou_rotated(a, b).cpu(), oracles.compute_iou_matrix(a, b)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_array_equal(actual == 0, expected == 0)
    assert torch.equal(box_iou_rotated(b, a).cpu(), actual.T)


def test_box_ops_with_degenerate_boxes_find_no_overlap():
    valid = torch.tensor([[5.0, 5, 4, 4, 0]])
    degenerate = valid.repeat(6, 1)
    degenerate[range(6), [2, 3, 0, 2, 4, 1]] = torch.tensor([0, -4, *[math.nan, math.inf] * 2])
    boxes = torch.cat([valid, degenerate])
    assert box_iou_rotated(boxes, boxes).nonzero().tolist() == [[0, 0]]
    assert nms_rotated(boxes, torch.ones(7), 0.1).tolist() == list(range(7))
    assert match_boxes(valid, degenerate)[2].tolist() == [-1]


def test_box_ops_with_empty_inputs_return_empty_results():
    empty, boxes = torch.zeros(0, 5), make_random_boxes(3)
    assert box_iou_rotated(empty, boxes).shape == (0, 3)
    assert box_iou_rotated(boxes, empty).shape == (3, 0)
    assert box_iou_rotated(empty, empty, aligned=True).shape == (0,)
    assert nms_rotated(empty, torch.zeros(0), 0.5).tolist() == []
    assert [values.tolist() for values in match_boxes(boxes, empty)] == [
        [0] * 3,
        [-1] * 3,
        [-1] * 3,
    ]
    assert [len(values) for values in match_boxes(empty, boxes)] == [0, 0, 0]


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_iou_aligned_passes_gradcheck(mode):
    a, b = (make_random_boxes(12, 20).double().requires_grad_() for _ in range(2))
    overlap = partial(box_iou_rotated, mode=mode, aligned=True)
    assert torch.autograd.gradcheck(overlap, (a, b))
    axis_aligned = torch.tensor([[0.0, 0, 8, 4, 0], [1, 2.5, 3, 6, 0]]).double().requires_grad_()
    assert torch.autograd.gradcheck(
        overlap, (axis_aligned, axis_aligned.detach().flip(0).requires_grad_())
    )


@pytest.mark.parametrize("pair_type", PAIR_GENERATORS)
def test_iou_gradient_with_coincident_sides_is_finite(pair_type):
    a = make_random_boxes(100)
    a[:50, :4], a[:50, 4] = a[:50, :4].round(), 0  # these coincide exactly
    pair = a.requires_grad_(), PAIR_GENERATORS[pair_type](a).detach().requires_grad_()
    grads = torch.autograd.grad(box_iou_rotated(*pair, aligned=True).sum(), pair)
    assert all(grad.isfinite().all() for grad in grads)


def test_iou_gradient_of_disjoint_or_degenerate_boxes_is_zero():
    a = torch.tensor([[0, 0, 2, 2, 0], [9, 0, 0, 2, 0], [9, 0, math.nan, 2, 0]]).requires_grad_()
    b = torch.tensor([[9.0, 0, 2, 2, 0]] * 3, requires_grad=True)
    grads = torch.autograd.grad(box_iou_rotated(a, b, aligned=True).sum(), (a, b))
    assert not any(grad.any() for grad in grads)


def test_match_boxes_equals_dense_iou_matrix():
    ys, xs = torch.meshgrid(*[torch.arange(0.0, 320, 8)] * 2, indexing="ij")
    squares = torch.stack([xs, ys, xs * 0 + 32, xs * 0 + 32, xs * 0], -1).flatten(0, 1)
    anchors = torch.cat([squares, make_random_boxes(7000, 320)])
    objects = torch.cat([make_random_boxes(60, 400), make_random_boxes(220, 320, (3, 9))])
    objects = torch.cat([objects, objects[:3]])  # duplicates tie exactly
    matrix = box_iou_rotated(anchors, objects)
    expected_matches = torch.full((len(anchors),), -1)
    for index, column in enumerate(matrix.T):
        expected_matches[(column > 0) & (column >= column.max() * (1 - 1e-6))] = index

    best_iou, best_object, low_quality_match = match_boxes(anchors, objects)
    assert torch.equal(best_iou, matrix.amax(1))
    assert torch.equal(best_object, matrix.argmax(1).where(best_iou > 0, -1))
    assert torch.equal(low_quality_match, expected_matches)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_pair_search_exhaustive_equals_by_strip(monkeypatch):
    """Accelerators use the exhaustive search, and the CPU the search by strips."""
    monkeypatch.setattr(search, "ACCELERATOR_COMPARISON_COUNT", 100_000)
    monkeypatch.setattr(search, "ACCELERATOR_PAIR_COUNT", 1000)
    anchors, objects = make_random_boxes(1500, 400), make_random_boxes(200, 400)
    expected = match_boxes(anchors, objects)
    monkeypatch.setattr(search, "_find_pairs_by_strip", search._find_pairs_exhaustively)
    assert_close(match_boxes(anchors, objects), expected, atol=0, rtol=0)


@pytest.mark.parametrize("pair_type", PAIR_GENERATORS)
def test_match_boxes_far_from_origin_equals_shapely(pair_type):
    """A GPU ranks these pairs in float32. Each anchor has two objects with almost equal IoUs."""
    anchors = make_random_boxes(40, extent=200) + torch.tensor([20_000, 20_000, 0, 0, 0])
    objects = PAIR_GENERATORS[pair_type](anchors)
    objects = torch.cat([objects, objects * torch.tensor([1, 1, 1 + 1e-6, 1, 1])])
    expected = oracles.compute_iou_matrix(anchors, objects)
    best_iou, best_object, low_quality_match = (
        x.cpu().numpy() for x in match_boxes(anchors, objects)
    )
    rows = np.arange(len(anchors))
    np.testing.assert_allclose(best_iou, expected.max(axis=1), atol=1e-5)
    matched_ious = np.where(best_object < 0, 0, expected[rows, best_object])
    np.testing.assert_allclose(matched_ious, expected.max(axis=1), atol=1e-5)
    is_matched = low_quality_match >= 0
    object_max_ious = expected.max(axis=0)[low_quality_match[is_matched]]
    np.testing.assert_allclose(
        expected[rows[is_matched], low_quality_match[is_matched]], object_max_ious, atol=1e-5
    )
    assert is_matched[expected.max(axis=1).argmax()]


def test_match_boxes_with_thin_object_matches_all_tied_anchors():
    anchors = torch.tensor([1000.0, 1000, 32, 32, 0]).repeat(9, 1)
    anchors[:, :2] += torch.arange(-4, 5)[:, None] * torch.tensor([8, 1])
    objects = torch.tensor([[1000.3, 1000.1, 150, 7, 0.1]])
    assert match_boxes(anchors, objects)[2].tolist() == [0] * 9


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5])
@pytest.mark.parametrize("class_count", [None, 4])
def test_nms_equals_greedy_loop(threshold, class_count):
    boxes = make_random_boxes(700, 300) - torch.tensor([200, 200, 0, 0, 0])  # negative centers too
    scores = torch.randint(50, (700,)) / 50  # with many ties
    labels = torch.randint(class_count or 1, (700,))
    exceeds_threshold = (box_iou_rotated(boxes, boxes) > threshold) & (labels == labels[:, None])
    exceeds_threshold = exceeds_threshold.numpy(force=True)
    keep_indices = []
    for index in sorted(range(700), key=lambda i: -scores[i].item()):
        if not exceeds_threshold[index, keep_indices].any():
            keep_indices.append(index)
    actual = nms_rotated(boxes, scores, threshold, labels if class_count else None)
    assert actual.tolist() == keep_indices


@pytest.mark.parametrize("nan", [math.nan, -math.nan])
def test_nms_with_nan_scores_ignores_those_boxes(nan):
    boxes, scores, labels = make_random_boxes(200, 100), torch.rand(200), torch.randint(2, (200,))
    scores[::3], scores[1], scores[2] = nan, math.inf, -math.inf
    valid = (~scores.isnan()).nonzero()[:, 0]
    expected = valid[nms_rotated(boxes[valid], scores[valid], 0.1, labels[valid])]
    assert nms_rotated(boxes, scores, 0.1, labels).tolist() == expected.tolist()
    assert nms_rotated(boxes[:1], scores[:1], 0.1).tolist() == []


def test_nms_with_suppression_chain_across_chunks_keeps_alternate_boxes():
    """Each box overlaps the next, so whether it is kept depends on all the preceding boxes."""
    boxes = torch.tensor([0.0, 0, 3, 1, 0]).repeat(1301, 1)
    boxes[:, 0] = torch.arange(1301) * 2
    assert nms_rotated(boxes, -boxes[:, 0], 0.1).tolist() == list(range(0, 1301, 2))
    boxes[0, 1] = 9  # the chain now starts at box 1, and crosses every chunk boundary
    assert nms_rotated(boxes, -boxes[:, 0], 0.1).tolist() == [0, *range(1, 1301, 2)]


def test_nms_with_iou_equal_to_threshold_keeps_box():
    boxes, scores = torch.tensor([[0.0, 0, 4, 2, 0.3], [0, 0, 2, 2, 0.3]]), torch.tensor([1, 2.0])
    assert nms_rotated(boxes, scores, 0.5).tolist() == [1, 0]
    assert nms_rotated(boxes, scores, 0.499).tolist() == [1]


@pytest.mark.parametrize("angle_scale", [0, 0.05, 1])
def test_nms_of_near_duplicates_switches_at_exact_iou(angle_scale):
    """The kernel's bounds on an IoU are tightest for boxes with equal angles."""
    for pair in make_random_boxes(80, 6, (8, 50)).view(-1, 2, 5):
        pair[1, 4] = pair[0, 4] + angle_scale * pair[1, 4]
        iou, scores = oracles.compute_exact_iou(*pair), torch.tensor([2.0, 1])
        assert nms_rotated(pair, scores, iou * 1.0001).tolist() == [0, 1]
        assert nms_rotated(pair, scores, iou * 0.9999).tolist() == [0]


def test_box_ops_with_invalid_argument_name_it():
    boxes = make_random_boxes(3)
    with pytest.raises(ValueError, match=r"b must have shape \(n, 5\), got \(3, 4\)"):
        box_iou_rotated(boxes, boxes[:, :4])
    with pytest.raises(ValueError, match=r"b must have shape \(3, 5\)"):
        box_iou_rotated(boxes, boxes[:2], aligned=True)
    with pytest.raises(ValueError, match="'giou'"):
        box_iou_rotated(boxes, boxes, "giou")
    with pytest.raises(ValueError, match=r"labels must have shape \(3\)"):
        nms_rotated(boxes, torch.ones(3), 0.5, torch.zeros(2, dtype=torch.int64))


def test_nms_with_special_float_scores_equals_stable_sort():
    special_scores = torch.tensor([0.0, -0.0, 0.0, math.inf, -math.inf, 1e-45, -1e-45, -3e38, 3e38])
    scores = torch.cat([special_scores, torch.randn(300).round(decimals=1)])
    boxes = torch.tensor([0.0, 0, 1, 1, 0]) + torch.arange(309.0)[:, None] * torch.eye(5)[0] * 2
    expected = sorted(range(309), key=lambda index: -scores[index].item())
    assert nms_rotated(boxes, scores, 0.1).tolist() == expected
