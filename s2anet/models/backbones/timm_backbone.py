"""A wrapper that uses any timm model as a backbone."""

import math
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor, nn

from s2anet.errors import UserError, format_suggestion
from s2anet.registry import MODELS

# The arguments that enable any input size, for each of timm's two families of transformers.
DYNAMIC_SIZE_OPTIONS = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """A timm model that outputs one feature map at each of `strides`.

    If the model has no feature map at a stride, the one with the closest stride is resized.

    Args:
        name: The model's name in timm, such as "convnext_tiny" or "resnet50.a1_in1k".
        strides: Image pixels per cell of each output. The s2anet commands set them, and the neck's
            `in_channels`, from the neck's number of levels.
        pretrained: Whether to download timm's weights when training starts. The constructor
            downloads nothing.
        norm_eval: Whether to freeze the BatchNorm statistics, which a batch of a few tiles
            estimates poorly.
        drop_path_rate: Stochastic depth rate, or None for the model's default.
        init_cfg: mmengine's weight initialization config, which overrides `pretrained`.
        normalize_outputs: Whether to apply a LayerNorm over channels, without weights, to each
            output. The residual stream of a ConvNeXt or a transformer is otherwise too large for
            the neck.
    """

    is_init: bool

    def __init__(
        self,
        name: str,
        strides: Sequence[int] = (4, 8, 16, 32),
        pretrained: bool = True,
        norm_eval: bool = True,
        drop_path_rate: float | None = None,
        init_cfg: Any = None,
        normalize_outputs: bool = False,
    ) -> None:
        super().__init__(init_cfg)
        self.name, self.strides, self.drop_path_rate = name, tuple(strides), drop_path_rate
        self.pretrained, self.norm_eval = pretrained, norm_eval
        self.normalize_outputs = normalize_outputs
        with torch.device("meta"):
            feature_info = self._create_network().feature_info
        reductions, self._map_indices = feature_info.reduction(), []
        for stride in self.strides:
            distances = [abs(math.log(reduction / stride)) for reduction in reductions]
            self._map_indices.append(len(distances) - 1 - distances[::-1].index(min(distances)))
        self._out_indices = feature_info.out_indices[: max(self._map_indices) + 1]
        self.network = self._create_network(out_indices=self._out_indices)
        self.channels = [feature_info.channels()[index] for index in self._map_indices]

    def init_weights(self) -> None:
        if self.init_cfg:
            super().init_weights()
        if self.init_cfg or self.is_init or not self.pretrained:
            return
        try:
            pretrained = self._create_network(pretrained=True, out_indices=self._out_indices)
        except Exception as error:  # the types depend on the hub's version and its HTTP library
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cannot load timm's weights for {self.name} ({reason}). "
                "model.backbone.pretrained=False trains without them."
            ) from error
        self.network.load_state_dict(pretrained.state_dict())
        self.is_init = True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps, levels = self.network(images), []
        if getattr(self.network, "output_fmt", None) == "NHWC":
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        for stride, index in zip(self.strides, self._map_indices, strict=True):
            x, size = maps[index], [(side + stride - 1) // stride for side in images.shape[2:]]
            if self.normalize_outputs:
                x = F.layer_norm(x.movedim(1, -1), (x.shape[1],)).movedim(-1, 1)
            has_stride = self.network.feature_info.reduction()[index] == stride
            levels.append(x if has_stride else F.interpolate(x, size, mode="bilinear"))
        return tuple(levels)

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for layer in self.modules() if self.norm_eval else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self

    def _create_network(self, **options: Any) -> Any:
        if not find_spec("timm"):
            raise UserError(f"the backbone {self.name} needs timm: pip install 's2anet[timm]'")
        timm = import_module("timm")
        # Rejecting "hf-hub:" names prevents a checkpoint from triggering a download.
        if ":" in self.name or not timm.is_model(self.name):
            suggestion = format_suggestion(self.name, timm.list_models())
            raise UserError(f"timm has no model {self.name}.{suggestion}")
        options |= {"features_only": True, "drop_path_rate": self.drop_path_rate}
        pretrained_cfg = timm.get_pretrained_cfg(self.name)
        has_fixed_size = pretrained_cfg and pretrained_cfg.fixed_input_size
        for size_options in DYNAMIC_SIZE_OPTIONS if has_fixed_size else [{}]:
            try:
                return timm.create_model(self.name, **size_options, **options)
            except (TypeError, RuntimeError, AssertionError) as error:
                reason = error
        raise UserError(f"timm's {self.name} has no feature maps for arbitrary sizes: {reason}")
