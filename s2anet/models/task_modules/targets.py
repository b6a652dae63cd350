"""A batch's ground truth as padded tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PADDING_LABEL = -1


class PaddedTargets(NamedTuple):
    """The ground truth of N images with K rows each. Padding has zero boxes and `PADDING_LABEL`.

    Attributes:
        boxes: (N, K, 5) in pixels and radians, or (N, K, 6) with headings.
        labels: (N, K) int64 class indices.
        is_ignored: (N, K) mask of the objects that are neither positives nor background, or None if
            the batch has none.
        pad_shapes: (N, 2) int64 height and width within which an image's anchors are valid.
    """

    boxes: Tensor
    labels: Tensor
    is_ignored: Tensor | None
    pad_shapes: Tensor

    @classmethod
    def from_samples(cls, samples: Sequence[DetDataSample]) -> "PaddedTargets":
        """Pad the `gt_instances` and `ignored_instances` of `samples` to the largest count."""
        boxes, labels, is_ignored = [], [], []
        for sample in samples:
            ignored = sample.get("ignored_instances")
            groups = [sample.gt_instances, ignored] if ignored else [sample.gt_instances]
            boxes.append(torch.cat([get_box_tensor(group.bboxes) for group in groups]))
            labels.append(torch.cat([group.labels for group in groups]))
            rows = torch.arange(len(labels[-1]), device=labels[-1].device)
            is_ignored.append(rows >= len(sample.gt_instances))
        has_ignored = any(sample.get("ignored_instances") for sample in samples)
        # Unlike torch.tensor, new_full does not synchronize with a GPU.
        sides = [labels[0].new_full((), side) for s in samples for side in s.pad_shape[:2]]
        return cls(
            pad_sequence(boxes, batch_first=True),
            pad_sequence(labels, batch_first=True, padding_value=PADDING_LABEL),
            pad_sequence(is_ignored, batch_first=True) if has_ignored else None,
            torch.stack(sides).view(-1, 2),
        )

    def pad_to(self, capacity: int) -> "PaddedTargets":
        """Return the targets with `capacity` rows per image, which must be at least K."""
        padding = 0, capacity - self.labels.shape[1]
        if padding[1] < 0:
            raise ValueError(f"capacity={capacity} is less than {self.labels.shape[1]} rows")
        return self._replace(
            boxes=F.pad(self.boxes, (0, 0, *padding)),
            labels=F.pad(self.labels, padding, value=PADDING_LABEL),
            is_ignored=None if self.is_ignored is None else F.pad(self.is_ignored, padding),
        )

    def mask_ignored(self) -> "PaddedTargets":
        """Return the targets with each ignored object replaced by padding."""
        if self.is_ignored is None:
            return self
        boxes = self.boxes.masked_fill(self.is_ignored[..., None], 0)
        labels = self.labels.masked_fill(self.is_ignored, PADDING_LABEL)
        return PaddedTargets(boxes, labels, None, self.pad_shapes)


def gather_rows(values: Tensor, rows: Tensor, fill_value: float) -> Tensor:
    """Gather (N, A, C) from (N, K, C) `values` at 1-based (N, A) `rows`; 0 gives `fill_value`."""
    padded = F.pad(values, (0, 0, 1, 0), value=fill_value)
    return padded.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))
