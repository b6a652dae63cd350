"""The layers that replace AlignConv in the paper's ablation study.

Each takes a level's (N, C, H, W) features and FAM's (N, H, W, 5) deltas. Unlike AlignConv, none
ends with a ReLU.
"""

from mmengine.model import normal_init
from torch import Tensor, nn

from s2anet.layers import DeformConv2d


class ConvAlignment(nn.Module):
    """A plain 3x3 convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        normal_init(self.conv, std=0.01)

    def forward(self, x: Tensor, deltas: Tensor) -> Tensor:
        return self.conv(x)


class DeformConvAlignment(nn.Module):
    """A deformable 3x3 convolution that predicts its offsets from the features."""

    def __init__(
        self, in_channels: int, out_channels: int, guide_channels: int | None = None
    ) -> None:
        super().__init__()
        self.offset = nn.Conv2d(guide_channels or in_channels, 18, 1)
        self.conv = DeformConv2d(in_channels, out_channels, 3, padding=1, bias=False)
        normal_init(self.offset, std=0.1)

    def forward(self, x: Tensor, deltas: Tensor) -> Tensor:
        return self.conv(x, self.offset(x))


class GuidedDeformConvAlignment(DeformConvAlignment):
    """A deformable convolution that predicts its offsets from FAM's deltas, without detaching."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, guide_channels=5)

    def forward(self, x: Tensor, deltas: Tensor) -> Tensor:
        return self.conv(x, self.offset(deltas.permute(0, 3, 1, 2).to(x.dtype)))


ALIGNCONV_ALTERNATIVES: dict[str, type[nn.Module]] = {
    "Conv": ConvAlignment,
    "DeformConv": DeformConvAlignment,
    "GA-DeformConv": GuidedDeformConvAlignment,
}
