"""The base class of the heads: the loop over pyramid levels, the losses and the detections."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from s2anet.errors import UserError, build_from_section
from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models.dense_heads.heading_auxiliary_head import HeadingAuxiliaryHead
from s2anet.models.dense_heads.stage import ConfigType, Stage
from s2anet.models.task_modules.anchors import GridPoints
from s2anet.models.task_modules.targets import PaddedTargets
from s2anet.ops.boxes import find_enclosing_boxes

DEFAULT_NUM_CLASSES = 15  # DOTA 1.0


# Internal methods have comments: the API page would publish docstrings.
class DenseHead(BaseModule):
    """Base class of the heads for mmdet's `SingleStageDetector`.

    A head has one or more stages, each of which refines the boxes of the previous one. A subclass
    builds its `Stage` modules, and defines `named_stages` and `on_level`.

    Args:
        num_classes: Number of classes, without the background. s2anet's runner sets it from the
            dataset. With None it is 15 until weights are loaded, and then follows the weights.
        anchors: Config of the first stage's anchor generator, including its `type`.
        train_cfg: Must be empty, because each stage has its own assigner.
        test_cfg: Fields of `Postprocessing`.
        init_cfg: mmengine's weight initialization config.

    Attributes:
        anchors: The anchor generator. `anchors.on_level(level, x)` returns the (H, W * A, 5)
            anchors of the feature map `x`, where A is `anchors.per_cell`.
    """

    def __init__(
        self,
        num_classes: int | None,
        anchors: ConfigType,
        train_cfg: ConfigType | None,
        test_cfg: ConfigType | None,
        init_cfg: ConfigType | list[ConfigType] | None,
    ) -> None:
        super().__init__(init_cfg)
        if train_cfg:
            raise UserError("model.train_cfg is not used: set each bbox_head stage's assigner")
        self.num_classes = DEFAULT_NUM_CLASSES if num_classes is None else num_classes
        self._infers_num_classes = num_classes is None
        self.anchors = TASK_UTILS.build(anchors)
        self.postprocessing = build_from_section(Postprocessing, test_cfg, "model.test_cfg")
        self.front_probe: HeadingAuxiliaryHead | None = None

    @property
    def named_stages(self) -> dict[str, Stage]:
        """The stages in order, by the name that their losses are logged under."""
        raise NotImplementedError

    def on_level(self, level: int, x: Tensor, last_only: bool) -> list[LevelOutput]:
        """Run the stages on one pyramid level.

        Args:
            level: Index of the level, from the finest.
            x: The level's features, of shape (N, C, H, W).
            last_only: Whether only the last stage's output is needed, as in inference. The other
                stages' classification branches can then be skipped.

        Returns:
            One output per stage, in order. With `last_only`, only the last item is read.
        """
        raise NotImplementedError

    @property
    def last_stage(self) -> Stage:
        return list(self.named_stages.values())[-1]

    def forward(self, features: Sequence[Tensor]) -> tuple[list[LevelOutput], ...]:
        """Return the outputs for the (N, C, H, W) `features`, indexed by stage and then level."""
        self._check_level_count(features)
        levels = [self.on_level(level, x, False) for level, x in enumerate(features)]
        return tuple(list(stage) for stage in zip(*levels, strict=True))

    def forward_last_stage(self, features: Sequence[Tensor]) -> list[LevelOutput]:
        # Returns the last stage's output on each level.
        self._check_level_count(features)
        return [self.on_level(level, x, True)[-1] for level, x in enumerate(features)]

    def loss(
        self, features: Sequence[Tensor], samples: Sequence[DetDataSample] | PaddedTargets
    ) -> dict[str, Tensor]:
        """Compute the losses of a batch.

        Args:
            features: One (N, C, H, W) feature map per level.
            samples: The images' data samples. The fixed-shape training step passes their padded
                targets instead, with which no shape depends on a value.

        Returns:
            `loss_NAME_cls` and `loss_NAME_bbox` per stage, and `loss_front` with headings.
        """
        is_padded = isinstance(samples, PaddedTargets)
        targets: Any = samples if is_padded else PaddedTargets.from_samples(samples)
        stage_outputs, gt_instances = self(features), targets.mask_ignored()
        level_anchors = [level.anchors for level in stage_outputs[0]]
        valid_mask = self.anchors.compute_valid_mask(targets.pad_shapes, level_anchors)
        centers = torch.cat([anchors[0, ..., :2].flatten(0, 1) for anchors in level_anchors])
        points = GridPoints(centers, min(self.anchors.strides))
        ignore_mask = self._compute_ignore_mask(points, targets)
        losses: dict[str, Tensor] = {}
        for (name, stage), levels in zip(self.named_stages.items(), stage_outputs, strict=True):
            loss_cls, loss_bbox = stage.loss(levels, gt_instances, valid_mask, points, ignore_mask)
            losses |= {f"loss_{name}_cls": loss_cls, f"loss_{name}_bbox": loss_bbox}
        if self.front_probe is not None:
            losses["loss_front"] = self.front_probe.loss(features, gt_instances.boxes, points)
        return losses

    def predict(
        self, features: Sequence[Tensor], samples: Sequence[DetDataSample], rescale: bool = False
    ) -> list[InstanceData]:
        """Detect the objects in a batch.

        Args:
            features: One (N, C, H, W) feature map per level.
            samples: The images' data samples.
            rescale: Whether to map the boxes back to the original image size.

        Returns:
            Each image's (n, 5) `bboxes`, (n,) `scores` and (n,) `labels`. A model with headings
                adds `headings` and `heading_scores`, for every class.
        """
        return self.predict_from_levels(self.forward_last_stage(features), samples, rescale)

    def predict_from_levels(
        self, levels: Sequence[LevelOutput], samples: Sequence[DetDataSample], rescale: bool
    ) -> list[InstanceData]:
        # As `predict`, from the last stage's output `levels`.
        coder, results = self.last_stage.output_coder, []
        for i, sample in enumerate(samples):  # each image has its own size and scale factor
            outputs = [LevelOutput(*(values[i : i + 1] for values in level)) for level in levels]
            (result,) = self.postprocessing.detect_batch(outputs, coder, sample.metainfo, rescale)
            results.append(InstanceData(**result.to_fields()).to(levels[0].logits.device))
        return results

    def get_classifier_layers(self) -> dict[str, nn.Conv2d]:
        # Returns the layers whose shape depends on `num_classes`, by module name.
        return {
            f"{name}.classify.output": stage.classify.output
            for name, stage in self.named_modules()
            if isinstance(stage, Stage)
        }

    def _add_heading_head(self, in_channels: int) -> None:
        """Build the auxiliary heading head if the last stage learns headings."""
        if weight := self.last_stage.heading_weight:
            self.front_probe = HeadingAuxiliaryHead(in_channels, self.anchors.per_cell, weight)

    def _init_hidden_weights(self, std: float) -> None:
        """Draw all weights except those of the output and offset layers from N(0, `std`^2)."""
        for name, parameter in self.named_parameters():
            if name.endswith("weight") and not name.endswith(("output.weight", "offset.weight")):
                nn.init.normal_(parameter, std=std)

    def _compute_ignore_mask(self, points: GridPoints, targets: PaddedTargets) -> Tensor | None:
        """Return (N, num_anchors, num_classes): true inside an ignored object of that class."""
        if targets.is_ignored is None:
            return None
        boxes = targets.boxes[..., :5].where(targets.is_ignored[..., None], 0)
        return find_enclosing_boxes(points.centers, boxes, targets.labels, self.num_classes) >= 0

    def _check_level_count(self, features: Sequence[Tensor]) -> None:
        if (count := len(features)) != len(strides := self.anchors.strides):
            raise UserError(f"the neck has {count} levels, but bbox_head.anchors.strides={strides}")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Resize the classifiers to `state_dict` if the config does not set `num_classes`.

        mmdet's `init_detector` builds the model from the config alone, without the dataset.
        """
        for name, layer in self.get_classifier_layers().items() if self._infers_num_classes else ():
            channels = len(state_dict.get(f"{prefix}{name}.weight", layer.weight))
            if channels != layer.out_channels:
                self.num_classes, layer.out_channels = channels // self.anchors.per_cell, channels
                for parameter in layer.parameters():
                    parameter.data = parameter.new_zeros(channels, *parameter.shape[1:])
        super()._load_from_state_dict(state_dict, prefix, *args)
