"""Tracing of a detector into one graph of standard operators, from pixels to decoded boxes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from s2anet.apis.export.graph_sampling import SampledConv, grid_sampled_conv
from s2anet.layers.decoding.heading_coder import split_headings
from s2anet.layers.decoding.outputs import join_levels
from s2anet.models.detectors.rotated_detector import RotatedDetector
from s2anet.ops.sampled_conv import sampled_conv

# Tracing specializes on a size of 1 and on equal sizes. No pyramid level of this shape has either.
EXAMPLE_SHAPE = (2, 3, 300, 420)


class DenseDetector(nn.Module):
    """Preprocessing, `model` and box decoding, without score filtering or NMS."""

    def __init__(self, model: RotatedDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Predict a box for each of the A anchors of (N, 3, H, W) RGB `images` in [0, 255].

        Returns:
            Boxes (N, A, 5), scores (N, A, classes) and, if the model has them, heading codes
            (N, A, 4).
        """
        inputs = self.model.data_preprocessor.preprocess_rgb(images)
        anchors, deltas, logits = join_levels(self.model.forward_last_stage(inputs))
        boxes = self.model.bbox_head.last_stage.output_coder.decode(anchors, deltas)
        return split_headings(boxes, logits.sigmoid())


class ExportWrapper(nn.Module):
    """A wrapper that runs `detector` with `sampling` in place of the `sampled_conv` kernel."""

    def __init__(self, detector: nn.Module, sampling: SampledConv = grid_sampled_conv) -> None:
        super().__init__()
        self.detector, self.sampling = detector, sampling

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with StandardOperatorMode(self.sampling):
            return self.detector(images)


class StandardOperatorMode(TorchFunctionMode):
    """A torch function mode that dispatches `sampled_conv` to `sampling`."""

    def __init__(self, sampling: SampledConv = grid_sampled_conv) -> None:
        super().__init__()
        self.sampling = sampling

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self.sampling if func is sampled_conv else func)(*args, **(kwargs or {}))


def trace_detector(detector: nn.Module, batched: bool, sampling: SampledConv) -> ExportedProgram:
    """Trace `detector` with dynamic height and width.

    Args:
        detector: Module that takes (N, 3, H, W) images.
        batched: Whether N is also dynamic. Otherwise it is 1.
        sampling: Implementation of `sampled_conv` in standard operators.
    """
    example = torch.zeros(EXAMPLE_SHAPE)[: None if batched else 1].clone()
    dynamic_dims = dict.fromkeys((0, 2, 3) if batched else (2, 3), Dim.DYNAMIC)
    wrapper = ExportWrapper(detector, sampling).eval()
    with _allow_size_one():
        return torch.export.export(wrapper, (example,), dynamic_shapes=(dynamic_dims,))


def _allow_size_one() -> AbstractContextManager[Any]:
    """Keep tracing from adding guards that reject inputs for which a dynamic size is 1.

    The setting is private, so this does nothing on a torch version that lacks it.
    """
    config = getattr(torch.fx.experimental, "_config", None)
    if config is None or not hasattr(config, "backed_size_oblivious"):
        return nullcontext()
    return config.patch(backed_size_oblivious=True)
