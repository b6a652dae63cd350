"""A ResNet with fewer channels and blocks, initialized by pruning a full one."""

from collections.abc import Sequence
from typing import Any

from mmdet.models import ResNet
from mmengine.model import PretrainedInit
from torch import nn

from s2anet.errors import UserError, check_choice
from s2anet.models.backbones.pruning import prune_into
from s2anet.registry import MODELS


@MODELS.register_module()
class SlimResNet(ResNet):
    """mmdet's ResNet-18 or ResNet-34 with fewer channels, blocks or stages.

    A `Pretrained` `init_cfg` names the weights of the full network, which are then pruned.

    Args:
        widths: Number of channels of each stage. Its length is the number of stages, and the stem
            has the first stage's width.
        blocks: Number of blocks in each stage.
        depth: Depth of the full network: 18 or 34.
        **options: Other arguments of mmdet's `ResNet`.
    """

    is_init: bool

    def __init__(
        self, widths: Sequence[int], blocks: Sequence[int], depth: int = 18, **options: Any
    ) -> None:
        check_choice("SlimResNet's depth", depth, (18, 34))
        num_stages, max_blocks = len(widths), self.arch_settings[depth][1]
        if not (
            0 < num_stages == len(blocks) <= len(max_blocks)
            and all(0 < width <= 64 << i for i, width in enumerate(widths))
            and all(0 < count <= max_blocks[i] for i, count in enumerate(blocks))
        ):
            raise UserError(
                "SlimResNet needs as many widths as blocks, within (64, 128, 256, 512) and "
                f"{max_blocks}; got widths={widths} and blocks={blocks}"
            )
        self.widths, self.blocks = tuple(widths), tuple(blocks)
        layout = {
            "num_stages": num_stages,
            "strides": (1, 2, 2, 2)[:num_stages],
            "dilations": (1,) * num_stages,
            "out_indices": tuple(range(num_stages)),
        }
        super().__init__(depth, stem_channels=widths[0], **layout | options)
        self.feat_dim = widths[-1]

    def make_res_layer(self, **kwargs: Any) -> nn.Module:
        stage = len(self.res_layers)
        sizes = {"inplanes": self.widths[max(stage - 1, 0)], "planes": self.widths[stage]}
        return super().make_res_layer(**kwargs | sizes | {"num_blocks": self.blocks[stage]})

    def init_weights(self) -> None:
        init_cfg = self.init_cfg
        if self.is_init or not (isinstance(init_cfg, dict) and init_cfg["type"] == "Pretrained"):
            super().init_weights()
            return
        full = ResNet(self.depth)
        PretrainedInit(**{key: value for key, value in init_cfg.items() if key != "type"})(full)
        full.eval()
        prune_into(self, full.to(self.conv1.weight.device))
        self.is_init = True
