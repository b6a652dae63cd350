"""One detection stage on a set of anchors. FAM, ODM and RetinaNet's head are each one stage."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import bias_init_with_prob, normal_init
from torch import Tensor, nn

from s2anet.errors import UserError, check_choice
from s2anet.layers.decoding import heading_coder
from s2anet.layers.decoding.outputs import LevelOutput, join_levels
from s2anet.models.losses.score_losses import ClassWeights
from s2anet.models.task_modules.anchors import GridPoints
from s2anet.models.task_modules.assigners import BACKGROUND, IGNORED
from s2anet.models.task_modules.targets import PADDING_LABEL, PaddedTargets, gather_rows
from s2anet.ops import box_iou_rotated
from s2anet.ops.checks import promote_to_float32

ConfigType = Mapping[str, Any]

PRIOR_PROBABILITY = 0.01
LOSS_MIN_SIZE_RATIO = 0.016  # the coder's `min_size_ratio` for the boxes that losses receive
DEFAULT_COMPONENTS: Mapping[str, ConfigType] = {
    "coder": {"type": "s2anet.DeltaCoder"},
    "assigner": {"type": "s2anet.MaxIoUAssigner"},
    "loss_cls": {"type": "mmdet.FocalLoss", "alpha": 0.25, "gamma": 2.0},
    "loss_bbox": {"type": "mmdet.SmoothL1Loss", "beta": 1 / 9},
}


class Branch(nn.Module):
    """A tower of 3x3 convolutions with ReLU, followed by an output convolution.

    Args:
        channels: Channels of the input, then of each convolution in the tower.
        num_outputs: Number of outputs per anchor.
        per_cell: Number of anchors per cell.
        kernel_size: Kernel size of the output convolution.
        bias: Initial bias of the output convolution.
    """

    def __init__(
        self,
        channels: Sequence[int],
        num_outputs: int,
        per_cell: int,
        kernel_size: int,
        bias: float = 0,
    ) -> None:
        super().__init__()
        self.per_cell = per_cell
        self.tower = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise(channels))
        out_channels = per_cell * num_outputs
        self.output = nn.Conv2d(channels[-1], out_channels, kernel_size, padding=kernel_size // 2)
        vars(self.output.weight)["is_output_weight"] = True  # Muon does not orthogonalize it
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                normal_init(conv, std=0.01, bias=bias if conv is self.output else 0)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, C, H, W) features to (N, H, W * per_cell, num_outputs), in float32 under AMP."""
        for conv in self.tower:
            x = conv(x).relu_()
        x = self.output(x).permute(0, 2, 3, 1).to(promote_to_float32(x.dtype))
        return x if self.per_cell == 1 else torch.unflatten(x, 3, (self.per_cell, -1)).flatten(2, 3)


# The methods are internal, so they have comments: the API page would publish docstrings.
class Stage(nn.Module):
    """A regression branch and a classification branch, with their coder, assigner and losses.

    The head passes `num_classes`, the channels and `per_cell`. The other arguments are the fields
    of a stage's config, such as `bbox_head.fam`. A config of a coder, an assigner or a loss is
    merged into the default one unless it names another `type`.

    Args:
        num_classes: Number of classes, without the background.
        reg_channels: Channels of the regression branch's input, then of each tower convolution.
        cls_channels: The same for the classification branch.
        output_kernel: Kernel size of both output convolutions.
        coder: Config of the box coder. The default is `DeltaCoder`.
        assigner: Config of the assigner. The default is `MaxIoUAssigner`. An assigner with
            `uses_predictions = True` receives the arguments of `TaskAlignedAssigner.assign`.
        loss_cls: Config of the classification loss. The default is mmdet's `FocalLoss`. The loss's
            attribute `targets` selects its targets: "one_hot" (the default) or "iou", with which
            a positive's target is the IoU of its predicted box.
        loss_bbox: Config of the box loss. The default is mmdet's `SmoothL1Loss` with beta = 1/9.
            The loss's attribute `targets` selects its inputs: "deltas" (the default) or decoded
            "boxes".
        periodic_angle: Whether to measure the angle error modulo 180 degrees. In the paper's loss,
            similar objects at the two ends of the angle range have opposite targets.
        per_cell: Number of anchors per cell.
        loss_extra: Config of a second box loss, which is added to `loss_bbox`.
        balance: Strength of class balancing, from 0 to 1. Each class's losses are weighted by its
            running fraction of the positives to the power of -`balance`.
        heading_weight: Weight of the heading loss, which is added to the box loss. Above 0, the
            regression branch also predicts the front side. The config's `heading` sets it.

    Attributes:
        regress: Module that maps (N, C, H, W) features to the `deltas` of a `LevelOutput`.
        classify: Module that maps (N, C, H, W) features to the `logits` of a `LevelOutput`.
        coder: The box coder. `coder.decode(anchors, deltas)` gives a next stage's anchors.
    """

    def __init__(
        self,
        num_classes: int,
        reg_channels: Sequence[int],
        cls_channels: Sequence[int],
        output_kernel: int = 3,
        coder: ConfigType | None = None,
        assigner: ConfigType | None = None,
        loss_cls: ConfigType | None = None,
        loss_bbox: ConfigType | None = None,
        periodic_angle: bool = False,
        per_cell: int = 1,
        loss_extra: ConfigType | None = None,
        balance: float = 0,
        heading_weight: float = 0,
    ) -> None:
        super().__init__()
        self.periodic_angle = periodic_angle
        self.heading_weight = heading_weight
        self.coder = _build_component("coder", coder)
        self.num_deltas = getattr(self.coder, "num_deltas", 5)
        if periodic_angle and not hasattr(self.coder, "turn_towards"):
            name = type(self.coder).__name__
            raise UserError(f"periodic_angle needs an angle coder (s2anet.DeltaCoder), got {name}")

        num_outputs = self.num_deltas + (heading_coder.NUM_HEADING_OUTPUTS if heading_weight else 0)
        self.regress = Branch(reg_channels, num_outputs, per_cell, output_kernel)
        weight = self.regress.output.weight.detach().unflatten(0, (per_cell, -1))
        weight[:, self.num_deltas :] /= heading_coder.LOGIT_GAIN  # heading logits start small
        prior_logit = bias_init_with_prob(PRIOR_PROBABILITY)
        self.classify = Branch(cls_channels, num_classes, per_cell, output_kernel, prior_logit)

        self.assigner = _build_component("assigner", assigner)
        self.loss_cls = _build_component("loss_cls", loss_cls)
        self.loss_bbox = _build_component("loss_bbox", loss_bbox)
        self.loss_extra = MODELS.build(loss_extra) if loss_extra else None
        self.class_weights = ClassWeights(num_classes, balance) if balance else None
        check_choice("loss_cls.targets", _get_target_type(self.loss_cls), (None, "one_hot", "iou"))
        for loss in self._box_losses:
            check_choice("a box loss's targets", _get_target_type(loss), (None, "deltas", "boxes"))

    @property
    def assigns_batches(self) -> bool:
        # Whether the assigner's `assign` is decorated with `accept_batches`.
        return hasattr(type(self.assigner).assign, "accepts_batches")

    @property
    def output_coder(self) -> Any:
        # The coder for the complete output of `regress`, including any heading outputs.
        return heading_coder.HeadingCoder(self.coder) if self.heading_weight else self.coder

    def loss(
        self,
        levels: Sequence[LevelOutput],
        gt_instances: PaddedTargets,
        valid_mask: Tensor,
        points: GridPoints | None = None,
        ignore_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # Returns the classification and regression losses of a batch. Masks replace indexing
        # throughout, so no shape depends on a value and nothing synchronizes with the GPU.
        #   gt_instances: the ground truth, without the ignored objects.
        #   valid_mask: (N, num_anchors), false for the anchors in an image's padding.
        #   points: needed by an assigner that uses predictions.
        #   ignore_mask: (N, num_anchors, num_classes), true where a negative is not penalized.
        anchors, outputs, logits = join_levels(levels)
        deltas = outputs[..., : self.num_deltas] if self.heading_weight else outputs
        pred_boxes = anchors
        if self._needs_decoded_boxes:
            pred_boxes = self.coder.decode(anchors, deltas, LOSS_MIN_SIZE_RATIO)

        gt_inds = self._assign_anchors(
            anchors, pred_boxes.detach(), logits.detach(), gt_instances, valid_mask, points
        )
        pos_mask, gt_rows = (gt_inds > BACKGROUND)[..., None], gt_inds.clamp(min=0)
        gt_boxes = gather_rows(gt_instances.boxes, gt_rows, torch.nan)
        # An unmatched anchor is its own target, which keeps its masked loss finite.
        bbox_targets, gt_headings = gt_boxes[..., :5].where(pos_mask, anchors), gt_boxes[..., 5:]
        labels = gather_rows(gt_instances.labels[..., None], gt_rows, PADDING_LABEL)
        num_pos = pos_mask.sum(dim=1).clamp(min=1).sum()

        # With one-hot targets, mmdet's focal loss needs no compiled op on any device.
        one_hot = labels == torch.arange(logits.shape[-1], device=logits.device)
        cls_targets, cls_weights = one_hot.to(logits.dtype), (gt_inds != IGNORED)[..., None]
        if _get_target_type(self.loss_cls) == "iou":
            pairs = pred_boxes.detach().flatten(0, 1), bbox_targets.flatten(0, 1)
            cls_targets = cls_targets * box_iou_rotated(*pairs, aligned=True).view_as(pos_mask)
        if ignore_mask is not None:
            cls_weights = cls_weights & (pos_mask | ~ignore_mask)
        bbox_weights = pos_mask
        if self.class_weights is not None:
            balance_weights = self.class_weights(one_hot)
            cls_weights = cls_weights * balance_weights
            bbox_weights = (one_hot * balance_weights).sum(dim=2, keepdim=True)

        cls_inputs = (x.flatten(0, 1) for x in (logits, cls_targets, cls_weights))
        loss_cls = self.loss_cls(*cls_inputs, avg_factor=num_pos)

        def compute_delta_loss(loss: nn.Module) -> Tensor:
            delta_targets = self.coder.encode(anchors, bbox_targets)
            if self.periodic_angle:
                delta_targets = self.coder.turn_towards(delta_targets, deltas.detach())
            # mmdet's losses synchronize to check a `weight` argument, so the inputs are masked.
            inputs = deltas.where(bbox_weights > 0, 0), delta_targets.where(bbox_weights > 0, 0)
            if self.class_weights is None:
                return loss(*inputs, avg_factor=num_pos)
            return (loss(*inputs, reduction_override="none") * bbox_weights).sum() / num_pos

        bbox_losses = [
            loss(pred_boxes, bbox_targets, bbox_weights, avg_factor=num_pos)
            if _get_target_type(loss) == "boxes"
            else compute_delta_loss(loss)
            for loss in self._box_losses
        ]
        if self.heading_weight and gt_headings.shape[-1]:
            codes = heading_coder.compute_heading_codes(anchors, outputs)
            loss_heading = _compute_heading_loss(codes, gt_headings, bbox_weights)
            bbox_losses.append(self.heading_weight * loss_heading / num_pos)
        return loss_cls, sum(bbox_losses[1:], bbox_losses[0])

    @property
    def _box_losses(self) -> list[nn.Module]:
        return [self.loss_bbox] if self.loss_extra is None else [self.loss_bbox, self.loss_extra]

    @property
    def _needs_decoded_boxes(self) -> bool:
        target_types = {_get_target_type(loss) for loss in (self.loss_cls, *self._box_losses)}
        return bool(target_types & {"iou", "boxes"}) or _uses_predictions(self.assigner)

    def _assign_anchors(
        self,
        anchors: Tensor,
        pred_boxes: Tensor,
        logits: Tensor,
        gt_instances: PaddedTargets,
        valid_mask: Tensor,
        points: GridPoints | None,
    ) -> Tensor:
        """Return (N, num_anchors): BACKGROUND, IGNORED, or the 1-based row in `gt_instances`."""

        def call_assigner(image: Any, rows: Any) -> Tensor:
            boxes = gt_instances.boxes[image][rows][..., :5]
            labels = gt_instances.labels[image][rows]
            if not _uses_predictions(self.assigner):
                return self.assigner.assign(anchors[image], boxes, valid_mask[image])
            predictions = pred_boxes[image], logits[image]
            return self.assigner.assign(points, *predictions, boxes, labels, valid_mask[image])

        if self.assigns_batches:
            return call_assigner(slice(None), slice(None))
        per_image = []
        for image, labels in enumerate(gt_instances.labels):
            rows = (labels != PADDING_LABEL).nonzero()[:, 0]
            gt_inds = call_assigner(image, rows)
            padded_rows = F.pad(rows + 1, (1, 0))[gt_inds.clamp(min=0)]
            per_image.append(padded_rows.where(gt_inds > BACKGROUND, gt_inds))
        return torch.stack(per_image)


def merge_default_config(default: ConfigType, config: ConfigType | None) -> dict[str, Any]:
    """Return `default` updated with `config`, or only `config` if it names another type."""
    config = config or {}
    is_same_type = config.get("type", default["type"]) == default["type"]
    return {**default, **config} if is_same_type else dict(config)


def _build_component(name: str, config: ConfigType | None) -> Any:
    registry = MODELS if name.startswith("loss") else TASK_UTILS
    return registry.build(merge_default_config(DEFAULT_COMPONENTS[name], config))


def _compute_heading_loss(codes: Tensor, gt_headings: Tensor, weights: Tensor) -> Tensor:
    """Return the cross entropy over the four sides, summed where `gt_headings` is not NaN."""
    logits = heading_coder.compute_side_logits(codes, gt_headings[..., 0].nan_to_num())
    return -(logits.log_softmax(dim=-1)[..., :1] * (weights * ~gt_headings.isnan())).sum()


def _get_target_type(loss: nn.Module) -> str | None:
    return getattr(loss, "targets", None)


def _uses_predictions(assigner: object) -> bool:
    return getattr(assigner, "uses_predictions", False)
