"""Encoding of a heading: which of a box's four sides is the object's front.

A cell cannot know how its box will be parameterized, so it scores every direction a with a code of
four coefficients: logit(a) = c1 cos a + c2 sin a + c3 cos 2a + c4 sin 2a. The first two separate
front from back. The last two separate both from the lateral sides, even when front and back look
alike. Codes can be averaged.
"""

import math
from typing import Any

import torch
from torch import Tensor

NUM_HEADING_OUTPUTS = 6
# The logits must grow faster than the box deltas, whose layer and learning rate they share.
LOGIT_GAIN = 8


class HeadingCoder:
    """Wrapper of `box_coder` that appends the heading code to each decoded box."""

    def __init__(self, box_coder: Any) -> None:
        self.box_coder = box_coder

    def decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        """Return (..., 9) boxes with codes. `deltas` ends with the six heading outputs."""
        boxes = self.box_coder.decode(anchors, deltas[..., :-NUM_HEADING_OUTPUTS])
        return torch.cat([boxes, compute_heading_codes(anchors, deltas)], dim=-1)


def compute_heading_codes(anchors: Tensor, deltas: Tensor) -> Tensor:
    """Return the (..., 4) codes in the image frame, from the last six columns of `deltas`.

    The first four are a code in the frame of `anchors`, in which AlignConv samples. The other two
    are added to (c1, c2) in the image frame, in which the backbone computes its features.
    """
    x1, y1, x2, y2, x, y = (LOGIT_GAIN * deltas[..., -NUM_HEADING_OUTPUTS:]).unbind(-1)
    cos1, sin1, cos2, sin2 = _compute_harmonics(anchors[..., 4])
    c1, c2 = x + x1 * cos1 - y1 * sin1, y + x1 * sin1 + y1 * cos1
    return torch.stack([c1, c2, x2 * cos2 - y2 * sin2, x2 * sin2 + y2 * cos2], dim=-1)


def compute_side_logits(codes: Tensor, angles: Tensor) -> Tensor:
    """Return the (..., 4) logits of `codes` at `angles` plus 0, 90, 180 and 270 degrees."""
    c1, c2, c3, c4 = codes.unbind(-1)
    cos1, sin1, cos2, sin2 = _compute_harmonics(angles)
    along, across, axial = c1 * cos1 + c2 * sin1, c2 * cos1 - c1 * sin1, c3 * cos2 + c4 * sin2
    return torch.stack([along + axial, across - axial, axial - along, -across - axial], dim=-1)


def decode_headings(boxes: Tensor) -> Tensor:
    """Replace the codes of (n, 9) `boxes` with a heading and its probability, giving (n, 7).

    Boxes of shape (n, 5) are returned unchanged.
    """
    if boxes.shape[-1] == 5:
        return boxes
    scores, sides = compute_side_logits(boxes[:, 5:], boxes[:, 4]).softmax(dim=1).max(dim=1)
    return _append_headings(boxes, sides, scores)


def transfer_headings(boxes: Tensor, source_boxes: Tensor) -> Tensor:
    """Append to (n, 5) `boxes` the headings of `source_boxes`, if any, snapped to a side."""
    if source_boxes.shape[-1] == 5:
        return boxes
    sides = ((source_boxes[:, 5] - boxes[:, 4]) / (math.pi / 2)).round()
    return _append_headings(boxes, sides, source_boxes[:, 6])


def split_headings(boxes: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """Return an exported graph's outputs: (..., 5) `boxes`, `others`, then any heading columns."""
    return (boxes, *others) if boxes.shape[-1] == 5 else (boxes[..., :5], *others, boxes[..., 5:])


def _append_headings(boxes: Tensor, sides: Tensor, scores: Tensor) -> Tensor:
    headings = (boxes[:, 4] + sides * (math.pi / 2)) % (2 * math.pi)
    return torch.cat([boxes[:, :5], headings[:, None], scores[:, None]], dim=1)


def _compute_harmonics(angles: Tensor) -> tuple[Tensor, ...]:
    return angles.cos(), angles.sin(), (2 * angles).cos(), (2 * angles).sin()
