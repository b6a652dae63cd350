"""The reference implementation of rotated IoU; ops/include/rotated_box.h explains the method."""

import torch
from torch import Tensor


def sanitize_boxes(boxes: Tensor) -> Tensor:
    """Return `boxes` in float64 (except on MPS, which lacks it), with degenerate boxes zeroed."""
    boxes = boxes if boxes.is_mps else boxes.double()
    w, h = boxes[:, 2], boxes[:, 3]
    is_valid = boxes.isfinite().all(dim=1) & (w > 0) & (h > 0) & (w * h).isfinite()
    return boxes.where(is_valid[:, None], 0)


def overlap_pairs(a: Tensor, b: Tensor, over_first: bool) -> Tensor:
    """Return the IoU of a[i] and b[i] or, with `over_first`, the intersection over a[i]'s area."""
    return compute_overlap(sanitize_boxes(a), sanitize_boxes(b), over_first).to(a.dtype)


def compute_overlap(a: Tensor, b: Tensor, over_first: bool = False) -> Tensor:
    """Return `overlap_pairs` of valid or zeroed (n, 5) boxes, computed in their dtype."""
    return _divide_clamped(*_compute_ratio_terms(a, b, over_first))


def overlap_pairs_backward(
    a: Tensor, b: Tensor, over_first: bool, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `overlap_pairs` for `a` and `b`; see overlap_gradient.h."""
    a, b = sanitize_boxes(a), sanitize_boxes(b)
    intersection, denominator = (area[:, None] for area in _compute_ratio_terms(a, b, over_first))
    grad_denominator = -grad[:, None] * (intersection / denominator) / denominator
    grad_intersection = grad[:, None] / denominator - (0 if over_first else grad_denominator)

    def compute_box_grad(box: Tensor, other: Tensor, is_in_denominator: bool) -> Tensor:
        box_grad = grad_intersection * _compute_intersection_gradient(box, other)
        if is_in_denominator:
            box_grad[:, 2:4] += grad_denominator * box[:, 2:4].flip(1)
        return box_grad.where(intersection > 0, 0).to(grad.dtype)

    return compute_box_grad(a, b, True), compute_box_grad(b, a, not over_first)


def _compute_ratio_terms(a: Tensor, b: Tensor, over_first: bool) -> tuple[Tensor, Tensor]:
    area_a, area_b = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    a_is_frame = area_a < area_b
    is_tied = area_a == area_b
    for k in range(5):  # tie-breaks that are symmetric in a and b
        a_is_frame |= is_tied & (a[:, k] < b[:, k])
        is_tied &= a[:, k] == b[:, k]
    frame, other = a.where(a_is_frame[:, None], b), b.where(a_is_frame[:, None], a)
    intersection = _compute_intersection_in_frame(frame, other)
    return intersection, area_a if over_first else area_a + area_b - intersection


def _divide_clamped(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator.where(denominator != 0, 1)).clamp(0, 1)


def _get_pose_in_frame(frame: Tensor, other: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x, y, cos and sin of `other` in the local frame of `frame`, each of shape (n, 1)."""
    dx, dy, _, _, rotation = (other - frame)[:, None].unbind(-1)
    cos, sin = frame[:, 4:].cos(), frame[:, 4:].sin()
    return dx * cos + dy * sin, dy * cos - dx * sin, rotation.cos(), rotation.sin()


def _compute_intersection_in_frame(frame: Tensor, other: Tensor) -> Tensor:
    x, y, cos, sin = _get_pose_in_frame(frame, other)
    frame_w, frame_h, other_w, other_h = frame[:, 2:3], frame[:, 3:4], other[:, 2:3], other[:, 3:4]

    c, s = cos.abs(), sin.abs()
    is_disjoint = (
        (2 * x.abs() >= frame_w + other_w * c + other_h * s)
        | (2 * y.abs() >= frame_h + other_w * s + other_h * c)
        | (2 * (x * cos + y * sin).abs() >= other_w + frame_w * c + frame_h * s)
        | (2 * (y * cos - x * sin).abs() >= other_h + frame_w * s + frame_h * c)
    )

    local_x = torch.cat([-other_w, other_w, other_w, -other_w], dim=1) / 2
    local_y = torch.cat([-other_h, -other_h, other_h, other_h], dim=1) / 2
    xs, ys = x + local_x * cos - local_y * sin, y + local_x * sin + local_y * cos
    next_xs, next_ys = (torch.cat([v[:, 1:], v[:, :1]], dim=1) for v in (xs, ys))
    edges = _integrate_clamped_segment(xs, ys, next_xs, next_ys, frame_w / 2, frame_h / 2)
    return edges.sum(dim=1).clamp(min=0).masked_fill(is_disjoint[:, 0], 0)


def _integrate_clamped_segment(
    x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor, half_w: Tensor, half_h: Tensor
) -> Tensor:
    from_y, to_y = y0.clamp(-half_h, half_h), y1.clamp(-half_h, half_h)
    from_x = x0 + (x1 - x0) * _divide_clamped(from_y - y0, y1 - y0)
    to_x = x0 + (x1 - x0) * _divide_clamped(to_y - y0, y1 - y0)

    low, high = torch.minimum(from_x, to_x), torch.maximum(from_x, to_x)
    left_fraction = _divide_clamped(-half_w - low, high - low)
    right_fraction = _divide_clamped(high - half_w, high - low)
    mean_inside = (low.clamp(-half_w, half_w) + high.clamp(-half_w, half_w)) / 2
    inside_fraction = 1 - left_fraction - right_fraction
    mean_x = (right_fraction - left_fraction) * half_w + inside_fraction * mean_inside
    return mean_x * (to_y - from_y)


def _get_side_normals(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([cos, -sin, -cos, sin], dim=1), torch.cat([sin, cos, -sin, -cos], dim=1)


def _compute_intersection_gradient(box: Tensor, other: Tensor) -> Tensor:
    x, y, cos, sin = _get_pose_in_frame(other, box)
    nx, ny = _get_side_normals(cos, sin)
    distance = box[:, 2:4].repeat(1, 2) / 2
    low, high = -distance.flip(1), distance.flip(1)
    for middle, step, limit in (
        (x + distance * nx, -ny, other[:, 2:3] / 2),
        (y + distance * ny, nx, other[:, 3:4] / 2),
    ):
        ends = torch.stack([(-limit - middle) / step, (limit - middle) / step])
        parallel_high = high.where(middle.abs() <= limit, low)
        low = torch.maximum(low, ends.amin(0)).where(step != 0, low)
        high = torch.minimum(high, ends.amax(0)).where(step != 0, parallel_high)
    length = (high - low).where(high > low, 0)
    moment = (length * (low + high) / 2).where(high > low, 0)
    image_nx, image_ny = _get_side_normals(box[:, 4:].cos(), box[:, 4:].sin())
    terms = length * image_nx, length * image_ny, length[:, ::2] / 2, length[:, 1::2] / 2, -moment
    return torch.stack([term.sum(dim=1) for term in terms], dim=1)
