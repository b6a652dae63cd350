"""The quality focal loss, and the loss weights that balance classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.registry import MODELS

COUNT_DECAY = 0.995  # per step, of the running counts of positives
MIN_CLASS_FRACTION = 0.02  # a rarer class is weighted as if it had this fraction of the positives


@MODELS.register_module()
class QualityFocalLoss(nn.Module):
    """Binary cross entropy with a target between 0 and 1, times |target - score| ^ beta.

    From Li et al., "Generalized Focal Loss". A positive's target is the IoU of its predicted box,
    so NMS keeps the most accurate box. mmdet's class of this name indexes the positives, which
    synchronizes with the GPU.

    Args:
        beta: Exponent of the modulating factor.
        loss_weight: Factor applied to the loss.
    """

    targets = "iou"

    def __init__(self, beta: float = 2.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.beta = beta
        self.loss_weight = loss_weight

    def forward(
        self, logits: Tensor, targets: Tensor, weight: Tensor, avg_factor: Tensor | float
    ) -> Tensor:
        cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        focal_weight = (targets - logits.sigmoid()).abs().pow(self.beta)
        return self.loss_weight * (cross_entropy * focal_weight * weight).sum() / avg_factor


class ClassWeights(nn.Module):
    """Loss weights: each class's running fraction of the positives to the power of -`balance`.

    The weights average 1 over the positives. Without them, frequent classes dominate the gradient.
    """

    counts: Tensor

    def __init__(self, num_classes: int, balance: float) -> None:
        super().__init__()
        self.balance = balance
        self.register_buffer("counts", torch.ones(num_classes), persistent=False)

    def forward(self, one_hot: Tensor) -> Tensor:
        """Count the (N, num_anchors, num_classes) `one_hot` positives, and return the weights."""
        self.counts.lerp_(one_hot.sum(dim=(0, 1)).to(self.counts.dtype), 1 - COUNT_DECAY)
        fractions = self.counts / self.counts.sum().clamp(min=1e-12)
        weights = fractions.clamp(min=MIN_CLASS_FRACTION) ** -self.balance
        return weights / (weights * fractions).sum().clamp(min=1e-12)
