"""Containers for a stage's dense output and for an image's detections."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HEADING_FIELDS = ("headings", "heading_scores")


class LevelOutput(NamedTuple):
    """The output of one stage on one pyramid level, as a named tuple.

    The level has N images of H x W cells, with A anchors per cell.

    Attributes:
        anchors: The (N, H, W * A, 5) boxes that `deltas` are relative to, in pixels and radians.
        deltas: The (N, H, W * A, D) output of the stage's `regress` branch. D is the coder's
            `num_deltas`, plus 6 if the stage learns headings.
        logits: The (N, H, W * A, num_classes) output of the stage's `classify` branch.
    """

    anchors: Tensor
    deltas: Tensor
    logits: Tensor


def join_levels(levels: Sequence[LevelOutput]) -> tuple[Tensor, ...]:
    """Concatenate `levels` into anchors, deltas and logits, each of shape (N, num_anchors, C)."""
    return tuple(
        torch.cat([values.flatten(1, 2) for values in field], dim=1)
        for field in zip(*levels, strict=True)
    )


class Instances(NamedTuple):
    """An image's detections, with the field names of mmdet's `pred_instances`.

    In a model with headings, `bboxes` has the heading columns after its first five.
    """

    bboxes: Tensor
    scores: Tensor
    labels: Tensor

    def select(self, index: Tensor | slice) -> "Instances":
        """Return the detections that `index` selects."""
        return Instances(*(values[index] for values in self))

    def to_fields(self) -> dict[str, Tensor]:
        """Return the fields of an `InstanceData`, with the headings split from the (n, 5) boxes."""
        headings = zip(HEADING_FIELDS, self.bboxes.T[5:], strict=False)
        return {**self._asdict(), "bboxes": self.bboxes[:, :5], **dict(headings)}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Tensor]) -> "Instances":
        """Build from the `fields` of an `InstanceData`, appending any headings to the boxes."""
        headings = [fields[name] for name in HEADING_FIELDS if name in fields]
        boxes = torch.column_stack([fields["bboxes"], *headings])
        return cls(boxes, fields["scores"], fields["labels"])
