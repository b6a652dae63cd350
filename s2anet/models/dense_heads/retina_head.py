"""The head of Rotated RetinaNet, the paper's baseline."""

from torch import Tensor

from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.dense_heads.stage import ConfigType, Stage, merge_default_config
from s2anet.registry import MODELS


@MODELS.register_module()
class RotatedRetinaHead(DenseHead):
    """The head of Rotated RetinaNet: one stage, with several fixed anchors per cell.

    Args:
        num_classes: Number of classes, without the background. See `DenseHead` for None.
        in_channels: Number of channels of every pyramid level.
        feat_channels: Number of hidden channels.
        stacked_convs: Number of convolutions in each tower.
        anchors: Arguments of `RetinaAnchors`.
        stage: Arguments of the `Stage`.
        hidden_std: Standard deviation of the initial weights, except the output layers'.
        train_cfg: Must be empty, because the stage has its own assigner.
        test_cfg: Fields of `Postprocessing`.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        in_channels: int = 256,
        feat_channels: int = 256,
        stacked_convs: int = 4,
        anchors: ConfigType | None = None,
        stage: ConfigType | None = None,
        hidden_std: float = 0.01,
        train_cfg: ConfigType | None = None,
        test_cfg: ConfigType | None = None,
        init_cfg: ConfigType | list[ConfigType] | None = None,
    ) -> None:
        anchors = merge_default_config({"type": "s2anet.RetinaAnchors"}, anchors)
        super().__init__(num_classes, anchors, train_cfg, test_cfg, init_cfg)
        channels, per_cell = [in_channels] + [feat_channels] * stacked_convs, self.anchors.per_cell
        self.stage = Stage(self.num_classes, channels, channels, per_cell=per_cell, **(stage or {}))
        self._add_heading_head(in_channels)
        self._init_hidden_weights(hidden_std)

    @property
    def named_stages(self) -> dict[str, Stage]:
        return {"retina": self.stage}

    def on_level(self, level: int, x: Tensor, last_only: bool) -> list[LevelOutput]:
        deltas = self.stage.regress(x)
        anchors = self.anchors.on_level(level, x).expand(*deltas.shape[:3], 5)
        return [LevelOutput(anchors, deltas, self.stage.classify(x))]
