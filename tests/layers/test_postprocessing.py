"""Tests of candidate selection, rescaling, NMS and box voting."""

import math

import pytest
import torch
from torch.testing import assert_close

from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models import DeltaCoder
from s2anet.ops import box_iou_rotated
from tests.support.devices import DEVICES
from tests.support.oracles import compute_exact_iou, make_random_boxes

LEVEL_SIZES = [60, 25, 5]


def postprocess_with_loops(boxes, scores, postprocessing):
    candidates, start = [], 0
    for size in LEVEL_SIZES:
        rows = range(start, start := start + size)
        if postprocessing.nms_pre_counts == "cells":
            rows = sorted(
                sorted(rows, key=lambda row: -scores[row].max())[: postprocessing.nms_pre]
            )
        pairs = [
            (row, k) for row in rows for k in range(3) if scores[row, k] > postprocessing.score_thr
        ]
        if postprocessing.nms_pre_counts == "pairs":
            pairs = sorted(pairs, key=lambda pair: -scores[pair])[: postprocessing.nms_pre]
        candidates += pairs
    ious, keep = box_iou_rotated(boxes, boxes), []
    for row, k in sorted(candidates, key=lambda pair: -scores[pair]):
        if all(k != other_k or ious[row, other] <= 0.1 for other, other_k in keep):
            keep.append((row, k))
    return torch.tensor(keep[: postprocessing.max_per_img]).view(-1, 2).long().unbind(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("counts", ["cells", "pairs"])
@pytest.mark.parametrize(("nms_pre", "max_per_img"), [(12, 100), (-1, 20)])
def test_postprocessing_batch_equals_loop_over_images_levels_and_classes(
    device, counts, nms_pre, max_per_img
):
    postprocessing = Postprocessing(0.5, nms_pre, counts, 0.1, max_per_img)
    boxes = make_random_boxes(4 * 90, 200).view(4, 90, 5)
    scores = torch.randint(20, (4, 90, 3)) / 20  # with many ties
    scores[2] = 0
    results = postprocessing.detect_from_scores(
        scores.to(device), LEVEL_SIZES, boxes.to(device).__getitem__, {}, False
    )
    for result, image_boxes, image_scores in zip(results, boxes, scores, strict=True):
        rows, labels = postprocess_with_loops(image_boxes, image_scores, postprocessing)
        expected = image_boxes[rows], image_scores[rows, labels], labels
        assert_close((result.bboxes, result.scores, result.labels), expected, atol=0, rtol=0)


def postprocess_level(scores, boxes=None, meta=None, **options):
    scores = torch.tensor(scores)
    boxes = torch.tensor(boxes or [(20.0 * k, 0, 9, 9, 0) for k in range(len(scores))])
    level = LevelOutput(boxes[None, None], boxes[None, None] * 0, scores.logit()[None, None])
    return Postprocessing(**options).detect_batch([level], DeltaCoder(), meta or {}, True)[0]


def test_postprocessing_nms_pre_counts_cells_or_pairs():
    scores = [(0.9, 0.8), (0.7, 0.01), (0.6, 0.5)]
    assert_close(postprocess_level(scores, nms_pre=2).scores, torch.tensor([0.9, 0.8, 0.7]))
    assert_close(
        postprocess_level(scores, nms_pre=2, nms_pre_counts="pairs").scores,
        torch.tensor([0.9, 0.8]),
    )
    assert postprocess_level(scores, max_per_img=4).labels.tolist() == [0, 1, 0, 0]


def test_postprocessing_clamps_centers_before_nms():
    case = [(0.9,), (0.8,)], [(-50.0, 5, 9, 9, 0), (0, 5, 9, 9, 0)], {"img_shape": (20, 30)}
    assert len(postprocess_level(*case).scores) == 2
    assert postprocess_level(*case, clamp_centers=True).bboxes.tolist() == [[0, 5, 9, 9, 0]]


@pytest.mark.parametrize(
    ("mode", "factors", "expected"),
    [
        ("scalar", (2.002, 1.998), (20, 10, 4, 2, math.pi / 4)),
        ("per_axis", (2, 4), (20, 5, 4, 1, math.pi / 4)),
        ("exact", (2, 4), (20, 5, math.sqrt(10), math.sqrt(2.5), math.atan(0.5))),
        ("scalar", (2, 4), (20, 5, math.sqrt(10), math.sqrt(2.5), math.atan(0.5))),
    ],
)
def test_postprocessing_undo_resize_maps_to_original_size(mode, factors, expected):
    meta = {"scale_factor": factors, "ori_shape": (100, 100)}
    detections = postprocess_level([(0.9,)], [(40, 20, 8, 4, math.pi / 4)], meta, undo_resize=mode)
    assert detections.bboxes[0].tolist() == pytest.approx(expected, abs=1e-4)


def postprocess_batch(boxes, scores, **test_cfg):
    """Return the boxes per image for (N, anchors, classes) `scores`. All images share `boxes`."""
    boxes = torch.tensor(boxes)
    results = Postprocessing(**test_cfg).detect_from_scores(
        torch.tensor(scores), [len(boxes)], lambda index: boxes[index[1]], {}, False
    )
    return [result.bboxes for result in results]


def test_voting_uses_only_overlapping_boxes_of_same_class_and_image():
    boxes = [[50.0, 50, 40, 20, 0], [54, 50, 20, 40, math.pi / 2], [75, 50, 40, 20, 0]]
    scores = [[[0.8, 0], [0.4, 0], [0.7, 0]], [[0.8, 0], [0, 0.4], [0, 0]], [[0, 0]] * 3]
    merged, separate, empty = postprocess_batch(boxes, scores, vote_iou_thr=0.5)
    weight = 0.4**2 * 36 / 44
    assert_close(merged, torch.tensor([[50 + 4 * weight / (weight + 0.8**2), 50, 40, 20, 0]]))
    assert [
        compute_exact_iou(a.numpy(), b) for a, b in zip(separate, boxes, strict=False)
    ] == pytest.approx([1, 1])
    assert empty.shape == (0, 5)
    assert postprocess_batch(boxes, scores)[0].tolist() == boxes[:1]


def test_voting_averages_squares_across_90_degree_wrap():
    boxes = [[50.0, 50, 30, 30, 0.7], [50, 50, 30, 30, 0.8 - math.pi / 2]]
    ((box,),) = postprocess_batch(boxes, [[[0.5], [0.5]]], vote_iou_thr=0.5)
    assert float(box[4]) % (math.pi / 2) == pytest.approx(0.75, abs=0.005)
