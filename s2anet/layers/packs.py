"""Drop-in replacements for `nn.Conv2d` that predict their sampling points from their input.

A new layer equals the plain convolution. mmengine initializes a layer only if one of its direct
bases is named Conv2d, so every class here lists `nn.Conv2d` again. The offset branch must start at
zero, so it consists of bare parameters, which mmengine does not initialize.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2anet.errors import UserError
from s2anet.ops import deform_conv2d
from s2anet.ops.checks import check_shape, promote_to_float32
from s2anet.ops.convolution import IntOrPair

MAX_LOG_SCALE = math.log(16)  # limits a predicted box's sides, relative to the plain kernel's
MASK_GAIN = 2.0  # compensates for sigmoid(0) = 0.5


class BaseConvPack(nn.Conv2d):
    """Base class of the convolutions that have their own offset branch, which mmcv calls packs."""

    # mmdet's conv_cfg also builds a network's 1x1 projections and 7x7 stem, which stay plain.
    plain_kernels: tuple[tuple[int, int], ...] = ((1, 1), (7, 7))

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair,
        padding: IntOrPair,
        dilation: IntOrPair,
        groups: int,
        deform_groups: int,
        bias: bool,
    ) -> None:
        if isinstance(padding, str):
            raise UserError(f"padding must be a number or a pair, got {padding!r}")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        if not self.is_plain and (deform_groups < 1 or in_channels % deform_groups):
            raise UserError(f"deform_groups={deform_groups} must divide in_channels={in_channels}")
        self.deform_groups = deform_groups

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in self.get_offset_parameters().values():
            nn.init.zeros_(parameter)

    @property
    def is_plain(self) -> bool:
        """Whether the layer is a plain convolution, without an offset branch."""
        return self.kernel_size in self.plain_kernels

    def _predict_offset_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the `offset` and `mask` arguments of `deform_conv2d` for the input `x`."""
        raise NotImplementedError

    # Not `forward`, because mmcv calls this method with a frozen norm folded into `weight`.
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_plain:
            return super()._conv_forward(input, weight, bias)
        check_shape("input", input, ("N", self.in_channels, "H", "W"))
        offset, mask = self._predict_offset_and_mask(input)
        return deform_conv2d(input, offset, weight, bias, *self._conv_options, mask)

    @property
    def _conv_options(self) -> tuple[Any, Any, Any]:
        return self.stride, self.padding, self.dilation

    def _build_zero_branch(self, out_channels: int) -> tuple[nn.Parameter, nn.Parameter]:
        weight = torch.zeros(out_channels, self.in_channels, *self.kernel_size)
        return nn.Parameter(weight), nn.Parameter(torch.zeros(out_channels))

    def get_offset_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the offset branch, by name."""
        prefixes = "box_", "conv_offset."
        return {name: value for name, value in self.named_parameters() if name.startswith(prefixes)}

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Also accept a plain convolution's state dict, by setting the offset branch to zero."""
        branch = self.get_offset_parameters()
        zeros = {prefix + name: torch.zeros_like(value) for name, value in branch.items()}
        if prefix + "weight" in state and state.keys().isdisjoint(zeros):
            state.update(zeros)
        super()._load_from_state_dict(state, prefix, *args)


class AlignConvPack(BaseConvPack, nn.Conv2d):
    """AlignConv on a rotated box that it predicts at each position, with no activation.

    The box starts as the plain kernel's footprint. A branch predicts its shift in cells, the
    logarithms of its two scales, and its angle in radians. The branch has no loss of its own.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Kernel size. A 1x1 or 7x7 layer is a plain convolution.
        stride: Stride of the convolution.
        padding: Zero padding on each side of the input, as an integer or a pair.
        dilation: Initial spacing between the sampling points.
        groups: Number of channel groups, as in `nn.Conv2d`.
        bias: Whether to add a learnable bias.
        deform_groups: Number of input channel groups, each with its own box.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        deform_groups: int = 1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, deform_groups, bias)
        if not self.is_plain:
            self.box_weight, self.box_bias = self._build_zero_branch(5 * deform_groups)

    def _predict_offset_and_mask(self, x: Tensor) -> tuple[Tensor, None]:
        deltas = F.conv2d(x, self.box_weight, self.box_bias, *self._conv_options)
        deltas = deltas.to(promote_to_float32(deltas.dtype))
        deltas = torch.unflatten(deltas, 1, (self.deform_groups, 5, 1, 1))
        dx, dy, dw, dh, theta = deltas.unbind(2)  # each (N, deform_groups, 1, 1, H', W')
        rows, columns = (
            (torch.arange(size, dtype=deltas.dtype, device=x.device) - (size - 1) / 2) * dilation
            for size, dilation in zip(self.kernel_size, self.dilation, strict=True)
        )
        rows, columns = rows.view(-1, 1, 1, 1), columns.view(-1, 1, 1)
        along = columns * dw.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        across = rows * dh.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        cos, sin = theta.cos(), theta.sin()
        offset_y = dy * self.dilation[0] + along * sin + across * cos - rows
        offset_x = dx * self.dilation[1] + along * cos - across * sin - columns
        return torch.stack([offset_y, offset_x], dim=4).flatten(1, 4), None


class DeformConv2dPack(BaseConvPack, nn.Conv2d):
    """Deformable convolution that predicts its offsets, with the state dict of mmcv's class.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Kernel size. A 1x1 or 7x7 layer is a plain convolution.
        stride: Stride of the convolution.
        padding: Zero padding on each side of the input, as an integer or a pair.
        dilation: Initial spacing between the sampling points.
        groups: Number of channel groups, as in `nn.Conv2d`.
        deform_groups: Number of input channel groups, each with its own offsets.
        bias: Whether to add a learnable bias.
    """

    outputs_per_tap = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, deform_groups, bias)
        if not self.is_plain:
            channels = self.outputs_per_tap * deform_groups * math.prod(self.kernel_size)
            offset_weight, offset_bias = self._build_zero_branch(channels)
            self.conv_offset = nn.ParameterDict([("weight", offset_weight), ("bias", offset_bias)])

    def _predict_offset_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        branch = self.conv_offset
        return F.conv2d(x, branch["weight"], branch["bias"], *self._conv_options), None


class ModulatedDeformConv2dPack(DeformConv2dPack, nn.Conv2d):
    """`DeformConv2dPack` that also predicts a weight for each sampling point.

    In mmcv that weight is a sigmoid, which starts at 0.5. The buffer `mask_gain` doubles it, so a
    new layer equals the plain convolution. Loading a state dict from mmcv sets the gain to 1.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Kernel size. A 1x1 or 7x7 layer is a plain convolution.
        stride: Stride of the convolution.
        padding: Zero padding on each side of the input, as an integer or a pair.
        dilation: Initial spacing between the sampling points.
        groups: Number of channel groups, as in `nn.Conv2d`.
        deform_groups: Number of input channel groups, each with its own offsets and mask.
        bias: Whether to add a learnable bias.
    """

    outputs_per_tap = 3
    mask_gain: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, deform_groups, bias)
        self.register_buffer("mask_gain", None if self.is_plain else torch.tensor(MASK_GAIN))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for gain in self.buffers(recurse=False):
            gain.fill_(MASK_GAIN)

    def _predict_offset_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, _ = super()._predict_offset_and_mask(x)
        offset, logits = outputs.tensor_split([outputs.shape[1] // 3 * 2], dim=1)
        mask = logits.sigmoid()
        return offset, mask if self.mask_gain is None else mask * self.mask_gain

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Loading neither adds nor removes the buffer: a moving average pairs buffers by position.
        weight_key, gain_key = prefix + "weight", prefix + "mask_gain"
        if weight_key in state and self.mask_gain is not None:
            is_from_mmcv = prefix + "conv_offset.weight" in state
            state.setdefault(gain_key, torch.tensor(1.0 if is_from_mmcv else MASK_GAIN))
        elif weight_key in state and gain_key in state:
            state[weight_key] = state[weight_key] * state.pop(gain_key)
        super()._load_from_state_dict(state, prefix, *args)
