"""Channel and block pruning of a ResNet, layer by layer.

Each convolution keeps the filters that best explain the others. It is then refitted by least
squares to reproduce the full network's output from its remaining input channels. After He et al.,
"Channel Pruning for Accelerating Very Deep Neural Networks".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The synthetic calibration images.
IMAGE_COUNT, IMAGE_SIZE, SHAPES_PER_IMAGE = 12, 256, 500
MAX_SAMPLES = 8192  # positions per least-squares fit
RIDGE = 0.03  # regularization toward the original filters, relative to the inputs' variance


@torch.no_grad()
def prune_into(slim: Any, full: Any) -> None:
    """Set the weights of `slim` from `full`, which is in eval mode.

    Both are mmdet ResNets with basic blocks.
    """
    images = _generate_dead_leaves().to(full.conv1.weight.device)
    target = full.norm1(full.conv1(images))
    full_x = full.maxpool(target.relu())
    full_stages = [getattr(full, name) for name in slim.res_layers]
    # The first stage adds to the stem's output, so both keep the same channels.
    out_indices = _select_channels([full_x, full_stages[0](full_x)], slim.conv1.out_channels)
    # If nothing is pruned, the filters are copied and only the norms are refitted.
    slim_shapes, full_shapes = (
        [weight.shape for name in slim.res_layers for weight in getattr(net, name).parameters()]
        for net in (slim, full)
    )
    refit = partial(_refit_layer, is_unpruned=slim_shapes == full_shapes)
    stem, full_stem = (slim.conv1, slim.norm1), (full.conv1, full.norm1)
    x = slim.maxpool(refit(stem, full_stem, images, target, slice(None), out_indices).relu())
    for name, full_stage in zip(slim.res_layers, full_stages, strict=True):
        stage, in_indices = getattr(slim, name), out_indices
        activations, targets = [full_x], []  # a target is a block's output before its ReLU
        for block in full_stage:
            shortcut = block.downsample(full_x) if block.downsample else full_x
            hidden = block.norm1(block.conv1(full_x)).relu()
            targets.append(shortcut + block.norm2(block.conv2(hidden)))
            full_x = targets[-1].relu()
            activations.append(full_x)
        if full_stage[0].downsample:
            out_indices = _select_channels(activations[1:], stage[0].conv2.out_channels)
        # The last remaining block also replaces the removed blocks after it.
        targets[len(stage) - 1] = targets[-1]
        blocks = zip(stage, full_stage, activations, targets, strict=False)
        for block, source, source_x, target in blocks:
            x = _refit_block(refit, block, source, x, source_x, target, in_indices, out_indices)
            in_indices = out_indices


def _refit_block(
    refit: Callable[..., Tensor],
    block: Any,
    source: Any,
    x: Tensor,
    source_x: Tensor,
    target: Tensor,
    in_indices: Tensor,
    out_indices: Tensor,
) -> Tensor:
    """Fit `block` to the full block `source`, which maps `source_x` to `target` before its ReLU.

    `in_indices` and `out_indices` are the remaining channels. Returns the output of `block` on `x`.
    """
    hidden_target = source.norm1(source.conv1(source_x))
    folded_weight = (source.conv2.weight * _compute_gain(source.norm2))[out_indices]
    importance = folded_weight.square().sum(dim=(0, 2, 3)).sqrt()[:, None, None]
    hidden_indices = _select_channels([hidden_target.relu() * importance], block.conv1.out_channels)
    layer, source_layer = (block.conv1, block.norm1), (source.conv1, source.norm1)
    hidden = refit(layer, source_layer, x, hidden_target, in_indices, hidden_indices).relu()
    if block.downsample:
        shortcut_target = source.downsample(source_x)
        x = refit(block.downsample, source.downsample, x, shortcut_target, in_indices, out_indices)
    residual = target.index_add(1, out_indices, x, alpha=-1)
    layer, source_layer = (block.conv2, block.norm2), (source.conv2, source.norm2)
    return (x + refit(layer, source_layer, hidden, residual, hidden_indices, out_indices)).relu()


def _refit_layer(
    layer: Any,
    source: Any,
    x: Tensor,
    target: Tensor,
    in_indices: Any,
    out_indices: Tensor,
    is_unpruned: bool,
) -> Tensor:
    """Fit the (conv, norm) `layer` to map `x` to `target[:, out_indices]`; return its output."""
    (conv, norm), (source_conv, source_norm) = layer, source
    source_weight = source_conv.weight[out_indices][:, in_indices]
    prior = (source_weight * _compute_gain(source_norm)[out_indices]).flatten(1).T
    target = target[:, out_indices]
    filters = (prior if is_unpruned else _solve_filters(conv, x, target, prior)).T
    # Each filter keeps its original L2 norm, so the effective learning rate does not change.
    source_lengths = source_weight.flatten(1).norm(dim=1)
    scale = filters.norm(dim=1).clamp(min=1e-12) / source_lengths.clamp(min=1e-12)
    conv.weight.copy_((filters / scale[:, None]).reshape(conv.weight.shape))
    output = conv(x)
    variance, mean = torch.var_mean(output, dim=(0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.bias.copy_(target.mean(dim=(0, 2, 3)))
    return F.batch_norm(output, mean, variance, norm.weight, norm.bias, eps=norm.eps)


def _solve_filters(conv: Any, x: Tensor, target: Tensor, prior: Tensor) -> Tensor:
    """Return the (inputs, outputs) ridge regression from `x` to `target`, centered on `prior`."""
    image_count = max(1, MAX_SAMPLES // target[0, 0].numel())
    columns = F.unfold(x[:image_count], conv.kernel_size, padding=conv.padding, stride=conv.stride)
    a, b = columns.mT.flatten(0, 1), _flatten_positions(target[:image_count])
    a, b = a - a.mean(dim=0), b - b.mean(dim=0)
    gram = a.T @ a
    gram.diagonal().add_(RIDGE * gram.diagonal().mean())
    return prior + torch.linalg.solve(gram, a.T @ (b - a @ prior))


def _compute_gain(norm: Any) -> Tensor:
    return (norm.weight / (norm.running_var + norm.eps).sqrt())[:, None, None, None]


def _flatten_positions(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).flatten(0, 2)


def _select_channels(features: list[Tensor], count: int) -> Tensor:
    """Greedily select the `count` channels that explain the most variance in `features`."""
    if count == features[0].shape[1]:
        return torch.arange(count, device=features[0].device)
    covariance = torch.stack([_flatten_positions(x).T.cov() for x in features]).sum(dim=0).double()
    covariance.diagonal().add_(1e-6 * covariance.diagonal().mean())  # constant channels rank last
    is_available = torch.ones_like(covariance[0], dtype=torch.bool)
    for _ in range(count):
        explained_variance = covariance.square().sum(dim=0) / covariance.diagonal()
        best = explained_variance.where(is_available, -1).argmax()
        covariance = covariance - covariance[best].outer(covariance[best]) / covariance[best, best]
        is_available[best] = False
    return (~is_available).nonzero()[:, 0]


def _generate_dead_leaves() -> Tensor:
    """Return normalized images of the dead leaves model, whose statistics resemble photographs'."""
    rng, images = np.random.default_rng(0), []
    for _ in range(IMAGE_COUNT):
        image = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), 110, np.uint8)
        for size in np.sort(4 / rng.uniform(0.02, 1, SHAPES_PER_IMAGE) ** 1.1)[::-1]:
            color = (rng.normal(110, 50) + rng.normal(0, 14, 3)).clip(0, 255).tolist()
            sides = size, size * rng.uniform(0.15, 1)
            shape = tuple(rng.uniform(0, IMAGE_SIZE, 2)), sides, rng.uniform(0, 180)
            if rng.random() < 0.3:
                cv2.ellipse(image, shape, color, -1, cv2.LINE_AA)
            else:
                cv2.fillConvexPoly(image, cv2.boxPoints(shape).astype(np.int32), color, cv2.LINE_AA)
        noisy_image = image + rng.normal(0, 8, (IMAGE_SIZE, IMAGE_SIZE, 1))
        images.append(cv2.GaussianBlur(noisy_image, (0, 0), rng.uniform(0.4, 1)))
    return torch.from_numpy((np.stack(images) - 115) / 58).float().permute(0, 3, 1, 2)
