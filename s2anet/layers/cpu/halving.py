"""Image downsampling with OpenCV, because torch's CPU pooling is slow on three channels."""

import cv2
from torch import Tensor, nn

from s2anet.ops.cpu import winograd
from s2anet.ops.cpu.allocation import allocate_feature_map


class OpenCVHalving(nn.Module):
    """2x2 average pooling of channels-last (N, C, H, W) images with even sides.

    Args:
        fallback: Module that handles all other inputs. It receives the same arguments.
    """

    def __init__(self, fallback: nn.Module) -> None:
        super().__init__()
        self.fallback = fallback

    def forward(self, images: Tensor, always_even: bool) -> Tensor:
        batch_size, channels, height, width = images.shape
        pixels, is_even = images.movedim(1, -1), height % 2 == width % 2 == 0
        if not (is_even and winograd.is_cpu_inference(images) and pixels.is_contiguous()):
            return self.fallback(images, always_even)
        outputs = allocate_feature_map(batch_size, height // 2, width // 2, channels)
        for image, output in zip(pixels.numpy(force=True), outputs.numpy(), strict=True):
            # At exactly half the size, INTER_LINEAR equals INTER_AREA and is faster.
            cv2.resize(image, output.shape[1::-1], output, interpolation=cv2.INTER_LINEAR)
        return outputs.movedim(-1, 1)
