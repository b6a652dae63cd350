"""The head of Cascade S2A-Net, with any number of alignment and refinement stages."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from s2anet.errors import UserError
from s2anet.layers import AlignConv, ORConv2d, rotation_invariant_pool
from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.dense_heads.s2anet_head import DEFAULT_ANCHORS, FAM_CODER, NUM_ORIENTATIONS
from s2anet.models.dense_heads.stage import ConfigType, Stage, merge_default_config
from s2anet.registry import MODELS


class CascadeStage(Stage):
    """A `Stage` with its own optional AlignConv and ORConv. See `CascadeS2ANetHead`."""

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        feat_channels: int,
        stacked_convs: int,
        with_alignconv: bool = True,
        with_orconv: bool = False,
        **kwargs: Any,
    ) -> None:
        aligned_channels = feat_channels if with_alignconv else in_channels
        reg_input = feat_channels if with_orconv else aligned_channels
        cls_input = feat_channels // NUM_ORIENTATIONS if with_orconv else aligned_channels
        tower = [feat_channels] * stacked_convs
        super().__init__(num_classes, [reg_input, *tower], [cls_input, *tower], **kwargs)
        self.align_conv = AlignConv(in_channels, feat_channels) if with_alignconv else None
        self.or_conv = None
        if with_orconv:
            self.or_conv = ORConv2d(aligned_channels, feat_channels, orientations=NUM_ORIENTATIONS)

    def extract_features(self, x: Tensor, anchors: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        """Align `x` on `anchors`, and return the regression and the classification features."""
        if self.align_conv is not None:
            x = self.align_conv(x, anchors, stride)
        if self.or_conv is None:
            return x, x
        sensitive = self.or_conv(x)
        return sensitive, rotation_invariant_pool(sensitive, NUM_ORIENTATIONS)


@MODELS.register_module()
class CascadeS2ANetHead(DenseHead):
    """A cascade of stages, each of which aligns the neck's features on the previous stage's boxes.

    Only the last stage produces detections.

    Args:
        num_classes: Number of classes, without the background. See `DenseHead` for None.
        in_channels: Number of channels of every pyramid level.
        feat_channels: Number of hidden channels.
        stacked_convs: Number of convolutions in each tower.
        anchors: Arguments of `SquareAnchors`.
        stages: One dict per stage, with the arguments of `Stage`, `with_alignconv` (default True)
            and `with_orconv` (default False). The defaults are the authors'. mmrotate's cascade has
            a first stage with neither layer, followed by two stages with both.
        hidden_std: Standard deviation of the initial weights, except the output layers'.
        train_cfg: Must be empty, because each stage has its own assigner.
        test_cfg: Fields of `Postprocessing`.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        in_channels: int = 256,
        feat_channels: int = 256,
        stacked_convs: int = 2,
        anchors: ConfigType | None = None,
        stages: Sequence[ConfigType] = ({}, {}),
        hidden_std: float = 0.01,
        train_cfg: ConfigType | None = None,
        test_cfg: ConfigType | None = None,
        init_cfg: ConfigType | list[ConfigType] | None = None,
    ) -> None:
        anchor_config = merge_default_config(DEFAULT_ANCHORS, anchors)
        super().__init__(num_classes, anchor_config, train_cfg, test_cfg, init_cfg)
        if not isinstance(stages, Sequence) or not stages:
            raise UserError(f"bbox_head.stages must be a non-empty list of dicts, got {stages!r}")
        refinement_stages = [
            {**config, "coder": merge_default_config(FAM_CODER, config.get("coder"))}
            for config in stages
        ]
        self.stages: Any = nn.ModuleList(
            CascadeStage(self.num_classes, in_channels, feat_channels, stacked_convs, **config)
            for config in (*refinement_stages[:-1], stages[-1])
        )
        self._add_heading_head(in_channels)
        self._init_hidden_weights(hidden_std)

    @property
    def named_stages(self) -> dict[str, Stage]:
        return {f"s{number}": stage for number, stage in enumerate(self.stages, start=1)}

    def on_level(self, level: int, x: Tensor, last_only: bool) -> list[LevelOutput]:
        anchors = self.anchors.on_level(level, x).expand(x.shape[0], -1, -1, -1)
        outputs = []
        for stage in self.stages:
            reg_feat, cls_feat = stage.extract_features(x, anchors, self.anchors.strides[level])
            deltas, is_last = stage.regress(reg_feat), stage is self.last_stage
            if is_last or not last_only:
                outputs.append(LevelOutput(anchors, deltas, stage.classify(cls_feat)))
            if not is_last:
                anchors = stage.coder.decode(anchors, deltas.detach())
        return outputs
