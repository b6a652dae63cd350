"""The feature imitation loss for knowledge distillation."""

from collections.abc import Sequence

import torch
from torch import Tensor

RIDGE = 1e-3  # relative to the mean variance; keeps the fit well-posed if a channel is constant
EPSILON = 1e-6


def imitation_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Return the fraction of the variance of `teacher` that no linear map of `student` explains.

    Both hold one (N, C, H, W) feature map per level, and may differ only in C. The map is solved by
    least squares in each step, so there are no adapter weights to train, store or resume.
    """
    with torch.autocast(student[0].device.type, enabled=False):
        inputs, targets = _flatten_and_center(student), _flatten_and_center(teacher)
        with torch.no_grad():  # at the optimum, the loss has no gradient with respect to the map
            targets = targets / (targets.square().mean(dim=0) + EPSILON).sqrt()
            gram = inputs.T @ inputs
            gram.diagonal().add_(RIDGE * gram.diagonal().mean() + EPSILON)
            adapter, _ = torch.linalg.solve_ex(gram, inputs.T @ targets)  # `solve` synchronizes
        return (inputs @ adapter - targets).square().mean()


def _flatten_and_center(levels: Sequence[Tensor]) -> Tensor:
    features = torch.cat([level.movedim(1, -1).flatten(0, 2) for level in levels]).float()
    return features - features.mean(dim=0)
