"""Tests of the feature imitation loss."""

import numpy as np
import pytest
import torch

from s2anet.models.losses.distillation import imitation_loss


def make_features(channels, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(2, channels, n, n + 2, generator=generator) for n in (8, 4)]


def mix_channels(levels, channels):
    weight = torch.randn(channels, levels[0].shape[1], 1, 1, generator=torch.manual_seed(5))
    return [torch.conv2d(level, weight) + 3 for level in levels]


def compute_unexplained_variance(student, teacher):
    """Return 1 - R^2 of a least-squares regression, averaged over the teacher's channels."""
    x, y = (
        np.array([n[:, i, j] for level in levels for n in level for i, j in np.ndindex(n[0].shape)])
        for levels in (student, teacher)
    )
    _, residuals, *_ = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)
    return (residuals / len(y) / y.var(axis=0)).mean()


@pytest.fixture
def pair():
    student = make_features(4, 0)
    return student, [
        a + b for a, b in zip(mix_channels(student, 7), make_features(7, 1), strict=True)
    ]


def test_imitation_loss_equals_unexplained_variance_of_regression(pair):
    expected = compute_unexplained_variance(
        *([level.numpy() for level in levels] for levels in pair)
    )
    assert 0.1 < expected < 0.9
    assert imitation_loss(*pair).item() == pytest.approx(expected, rel=1e-4)


def test_imitation_loss_gradient_matches_finite_differences(pair):
    student, teacher = ([level.double().numpy() for level in levels] for levels in pair)
    pair[0][1].requires_grad_()
    imitation_loss(*pair).backward()
    for index in (0, 0, 0, 0), (1, 3, 2, 5):
        step = np.zeros_like(student[1])
        step[index] = 1e-4
        upper, lower = (
            compute_unexplained_variance([student[0], student[1] + s], teacher)
            for s in (step, -step)
        )
        assert pair[0][1].grad[index].item() == pytest.approx((upper - lower) / 2e-4, abs=1e-5)


def test_imitation_loss_after_change_of_basis_is_zero():
    student = make_features(4, 0)
    assert imitation_loss(student, mix_channels(student, 9)) < 1e-4


@pytest.mark.parametrize("zeroed_channels", [slice(1), slice(None)])
def test_imitation_loss_with_zeroed_channels_is_finite(pair, zeroed_channels):
    for level in (*pair[0], *pair[1]):
        level[:, zeroed_channels] = 0
    loss = imitation_loss([level.requires_grad_() for level in pair[0]], pair[1])
    loss.backward()
    assert 0 <= loss <= 1 and all(level.grad.isfinite().all() for level in pair[0])


def test_imitation_loss_under_autocast_is_unchanged(pair):
    student = [level.bfloat16() for level in pair[0]]
    with torch.autocast("cpu", torch.bfloat16):
        loss = imitation_loss(student, pair[1])
    assert loss == imitation_loss([level.float() for level in student], pair[1])
