"""Sparse inference: run S2A-Net's head only near cells where its first stage detects an object.

Each layer is computed over the receptive field of the layers after it, so the selected cells get
the dense head's boxes and scores. Only the detections of the other cells are dropped.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.layers import AlignConv, rotation_invariant_pool
from s2anet.layers.cpu.winograd_conv import WinogradConv2d
from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models.dense_heads.s2anet_head import S2ANetHead
from s2anet.models.dense_heads.stage import Branch
from s2anet.ops import reference
from s2anet.ops.sampled_conv import sampled_conv

GATE_THRESHOLD = 0.02  # first-stage score above which a cell is selected
MAX_DENSITY = 0.85  # fraction of a level's cells above which the dense head is faster


def is_sparse_supported(head: nn.Module) -> bool:
    """Return whether `head` has a trained FAM classifier and known receptive fields.

    The receptive fields of subclasses and of the ablations' alignment layers are unknown.
    """
    if type(head) is not S2ANetHead or not getattr(head.fam.loss_cls, "loss_weight", 1):
        return False
    output_convs = (branch.output for branch in head.modules() if isinstance(branch, Branch))
    has_align_convs = all(isinstance(layer, AlignConv) for layer in head.align_convs)
    return has_align_convs and all(conv.kernel_size[0] in (1, 3) for conv in output_convs)


def get_gate_threshold(score_thr: float) -> float:
    """Return the gate threshold, lowered in proportion if `score_thr` is below its default."""
    return GATE_THRESHOLD * min(1, score_thr / Postprocessing.score_thr)


def forward_sparse_head(
    head: Any, features: Sequence[Tensor], gate_threshold: float
) -> list[LevelOutput]:
    """Run the last stage of `head` on the cells whose first-stage score exceeds `gate_threshold`.

    Args:
        head: A head that satisfies `is_sparse_supported`, with `WinogradConv2d` layers.
        features: One image's (1, C, H, W) feature map for each level. They must satisfy
            `winograd.is_cpu_inference`.
        gate_threshold: First-stage score above which a cell is selected.

    Returns:
        Each level's output, of shape (1, 1, selected cells, ...). It is dense if the level exceeds
        `MAX_DENSITY`.
    """
    return [_forward_level(head, level, x, gate_threshold) for level, x in enumerate(features)]


def _forward_level(head: Any, level: int, x: Tensor, gate_threshold: float) -> LevelOutput:
    logits = head.fam.classify(x)
    selected = ~(logits.amax(dim=3).sigmoid() <= gate_threshold)  # also selects NaN
    if not selected.any():
        widths = 5, head.odm.regress.output.out_channels, logits.shape[3]
        return LevelOutput(*(x.new_empty(1, 1, 0, width) for width in widths))

    @cache
    def get_mask(radius: int) -> Tensor:
        return _dilate_mask(get_mask(radius - 1)) if radius else selected

    def run_branch(branch: Branch, x: Tensor, radius: int) -> Tensor:
        """Return the output of `branch` in the cells within `radius` of a selected cell."""
        for depth, conv in enumerate(branch.tower, start=1):
            assert isinstance(conv, WinogradConv2d)
            mask = get_mask(radius + _get_receptive_radius(branch) - depth)
            x = conv.forward_masked(x, mask, relu=True)
        output, mask = branch.output, get_mask(radius)
        x = output.forward_masked(x, mask) if isinstance(output, WinogradConv2d) else output(x)
        return x.permute(0, 2, 3, 1)[mask]

    odm_radius = max(map(_get_receptive_radius, (head.odm.regress, head.odm.classify)))
    align_mask = get_mask(odm_radius + 1)
    if align_mask.float().mean() > MAX_DENSITY:
        return head.on_level(level, x, last_only=True)[-1]
    anchors = head.anchors.on_level(level, x).expand(*align_mask.shape, 5)[align_mask]
    refined = head.fam.coder.decode(anchors, run_branch(head.fam.regress, x, odm_radius + 1))
    aligned = _align_masked(head, level, x, refined, align_mask)
    sensitive = head.or_conv.forward_masked(aligned, get_mask(odm_radius))
    invariant = rotation_invariant_pool(sensitive, head.orientations)
    deltas = run_branch(head.odm.regress, sensitive, 0)
    fields = refined[selected[align_mask]], deltas, run_branch(head.odm.classify, invariant, 0)
    return LevelOutput(*(field[None, None] for field in fields))


def _dilate_mask(mask: Tensor) -> Tensor:
    padded = F.pad(mask, (1, 1, 1, 1))
    rows = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]


def _get_receptive_radius(branch: Branch) -> int:
    return len(branch.tower) + branch.output.kernel_size[0] // 2


def _align_masked(head: Any, level: int, x: Tensor, refined: Tensor, mask: Tensor) -> Tensor:
    """Apply AlignConv in the cells of `mask`, whose anchors are `refined`. Other cells are 0."""
    weight = head.align_convs[level % len(head.align_convs)].weight
    points = reference.tap_points(refined, 3, 3, head.anchors.strides[level])
    filters = weight.permute(0, 2, 3, 1).flatten(1)[None]
    values = sampled_conv(x.permute(0, 2, 3, 1), points[None, :, :, None], None, filters)
    aligned = x.new_zeros(*mask.shape, len(weight))
    aligned[mask] = values[0].relu_()
    return aligned.permute(0, 3, 1, 2)
