"""IoU, matching and NMS of rotated boxes (cx, cy, w, h, theta).

A box that is not finite, or has a side <= 0, overlaps nothing.
"""

from typing import Any

import torch
from torch import Tensor

from s2anet.ops.backend import bind_kernel, get_backend
from s2anet.ops.checks import check_floats, check_one_device, check_shape, promote_to_float32
from s2anet.ops.operators import define_operator, raise_no_second_derivative

# Relative tolerance for IoU ties. A small object inside several anchors has the same IoU with each,
# and an exact comparison would let rounding errors select among them.
TIE_TOLERANCE = 1e-6


def box_iou_rotated(a: Tensor, b: Tensor, mode: str = "iou", aligned: bool = False) -> Tensor:
    """Compute the overlaps of rotated boxes (cx, cy, w, h, theta).

    Args:
        a: Boxes of shape (n, 5).
        b: Boxes of shape (m, 5), or (n, 5) if `aligned`.
        mode: "iou" divides the intersection by the union, "iof" by the area of the box from `a`.
        aligned: Compare only a[i] with b[i]. This form is differentiable.

    Returns:
        Overlaps of shape (n, m), or (n,) if `aligned`. They are computed in float64, and returned
        in float64 if an input is float64 and in float32 otherwise.
    """
    if mode not in ("iou", "iof"):
        raise ValueError(f"mode must be 'iou' or 'iof', got {mode!r}")
    a, b = _promote_boxes((), a=a, b=b)
    if aligned:
        check_shape("b", b, a.shape)
        return overlap_pairs(a, b, mode == "iof")
    return overlap_matrix(a.detach(), b.detach(), mode == "iof")


def match_boxes(anchors: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Match `anchors` to `objects` for max-IoU assignment, without building the IoU matrix.

    Args:
        anchors: (n, 5), or (images, n, 5) for a batch.
        objects: (m, 5), or (images, m, 5). Rows of zeros are padding.

    Returns:
        For each anchor: its highest IoU, the first object with that IoU, and its low-quality
        match, which is the last object for which no other anchor has a higher IoU. An index is -1
        where no such object overlaps the anchor.
    """
    batch_shape = anchors.shape[:1] if anchors.dim() == 3 else ()
    anchors, objects = _promote_boxes(batch_shape, anchors=anchors, objects=objects)
    return match(anchors.detach(), objects.detach())


def find_enclosing_boxes(points: Tensor, boxes: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Find, for each image, point and class, the first box of that class that contains the point.

    Args:
        points: (n, 2), shared by all images.
        boxes: (images, m, 5).
        labels: int64 (images, m). A box whose label is outside [0, class_count) is skipped.
        class_count: The number of classes.

    Returns:
        int32 (images, n, class_count), with -1 where there is no such box.
    """
    check_floats(points=points, boxes=boxes)
    check_shape("points", points, ("n", 2))
    check_shape("boxes", boxes, ("images", "m", 5))
    check_shape("labels", labels, boxes.shape[:2])
    dtype = promote_to_float32(boxes.dtype)
    return enclosing_boxes(points.detach().to(dtype), boxes.detach().to(dtype), labels, class_count)


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """Apply greedy non-maximum suppression to rotated boxes (cx, cy, w, h, theta).

    Args:
        boxes: Boxes of shape (n, 5).
        scores: Scores of shape (n,). Ties go to the lower index. A box whose score is NaN is never
            kept and suppresses no other box.
        iou_threshold: A kept box suppresses the boxes with IoU > `iou_threshold`. At least 0.
        labels: Integers of shape (n,). Boxes with different labels do not suppress each other.

    Returns:
        The int64 indices of the kept boxes, in descending order of score.
    """
    check_floats(boxes=boxes, scores=scores)
    check_shape("boxes", boxes, ("n", 5))
    check_shape("scores", scores, boxes.shape[:1])
    if not iou_threshold >= 0:
        raise ValueError(f"iou_threshold must be at least 0, got {iou_threshold}")
    if labels is None:
        labels = torch.zeros_like(scores, dtype=torch.int64)
    check_one_device(boxes=boxes, labels=labels)
    check_shape("labels", labels, boxes.shape[:1])
    if labels.is_floating_point():
        raise TypeError(f"labels must have an integer dtype, got {labels.dtype}")
    boxes = boxes.detach().to(promote_to_float32(boxes.dtype))
    return nms(boxes, scores.detach(), labels.long(), iou_threshold)


def _promote_boxes(batch_shape: tuple[int, ...], **named_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Check two box tensors of shape (*batch_shape, n, 5), and cast them to a common dtype."""
    check_floats(**named_boxes)
    for name, boxes in named_boxes.items():
        check_shape(name, boxes, (*batch_shape, "n", 5))
    a, b = named_boxes.values()
    dtype = promote_to_float32(torch.promote_types(a.dtype, b.dtype))
    return a.to(dtype), b.to(dtype)


def _differentiate_pairs(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *overlap_pairs_backward(*ctx.saved_tensors, *ctx.options, grad), None


def _compute_matches(anchors: Tensor, objects: Tensor) -> tuple[Tensor, ...]:
    backend, shape = get_backend(anchors.device), anchors.shape[:-1]
    if anchors.dim() == 2:
        anchors, objects = anchors[None], objects[None]
    matches = backend.match(anchors.contiguous(), objects.contiguous(), TIE_TOLERANCE)
    return tuple(values.view(shape) for values in matches)


def _fake_match(anchors: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    indices = anchors.new_empty(anchors.shape[:-1], dtype=torch.int64)
    return anchors.new_empty(anchors.shape[:-1]), indices, torch.empty_like(indices)


def _compute_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    backend = get_backend(boxes.device)
    score_order = _argsort_descending(scores)
    is_nan = scores.isnan()  # masked, because indexing would synchronize with the GPU
    if boxes.is_cpu and not is_nan.any() and (labels == labels[:1]).all():
        keep = backend.nms(boxes.index_select(0, score_order), labels.contiguous(), threshold)
        return score_order[keep]
    boxes = boxes.masked_fill(is_nan[:, None], torch.nan)
    sorted_labels, label_order = labels[score_order].sort(stable=True)
    sorted_boxes = boxes.index_select(0, score_order[label_order])
    keep = torch.empty_like(labels, dtype=torch.bool)
    keep[label_order] = backend.nms(sorted_boxes, sorted_labels, threshold)
    return score_order[keep & ~is_nan[score_order]]


def _argsort_descending(scores: Tensor) -> Tensor:
    """Return the indices that sort `scores` in descending order, with ties by ascending index."""
    if not (scores.is_cpu and scores.dtype == torch.float32 and len(scores) < 2**32):
        return scores.argsort(descending=True, stable=True)
    # NumPy sorts integers several times faster. The bit pattern of a float has the float's order
    # once the bits of negative values are flipped; adding 0 converts -0 to +0.
    bits = (scores.detach() + 0).view(torch.int32)
    keys = (~(bits ^ (bits >> 31) & 0x7FFFFFFF)).long() << 32 | torch.arange(len(scores))
    keys.numpy().sort()
    return keys & 0xFFFFFFFF


overlap_matrix = define_operator(
    "overlap_matrix(Tensor a, Tensor b, bool over_first) -> Tensor",
    bind_kernel("overlap_matrix"),
    lambda a, b, over_first: a.new_empty(a.shape[0], b.shape[0]),
)
overlap_pairs = define_operator(
    "overlap_pairs(Tensor a, Tensor b, bool over_first) -> Tensor",
    bind_kernel("overlap_pairs"),
    lambda a, b, over_first: a.new_empty(a.shape[0]),
    _differentiate_pairs,
)
overlap_pairs_backward = define_operator(
    "overlap_pairs_backward(Tensor a, Tensor b, bool over_first, Tensor grad) -> (Tensor, Tensor)",
    bind_kernel("overlap_pairs_backward"),
    lambda a, b, over_first, grad: (a.new_empty(a.shape), b.new_empty(b.shape)),
    raise_no_second_derivative,
)
match = define_operator(
    "match(Tensor anchors, Tensor objects) -> (Tensor, Tensor, Tensor)",
    _compute_matches,
    _fake_match,
)
enclosing_boxes = define_operator(
    "enclosing_boxes(Tensor points, Tensor boxes, Tensor labels, int class_count) -> Tensor",
    bind_kernel("find_enclosing_boxes"),
    lambda points, boxes, labels, class_count: points.new_empty(
        boxes.shape[0], points.shape[0], class_count, dtype=torch.int32
    ),
)
nms = define_operator(
    "nms(Tensor boxes, Tensor scores, Tensor labels, float threshold) -> Tensor",
    _compute_nms,
    lambda boxes, scores, labels, _: labels.new_empty(torch.library.get_ctx().new_dynamic_size()),
)
