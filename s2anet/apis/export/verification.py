"""Comparison of an exported graph with the PyTorch model from which it was traced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from s2anet.errors import UserError
from s2anet.ops import box_iou_rotated

# All differ from the traced shape. A windowed backbone takes another code path if its windows
# divide the input exactly.
INPUT_SHAPES = ((1, 3, 97, 224), (3, 3, 256, 170), (1, 3, 448, 448))
# A refined anchor at the end of the angle range may wrap around in only one of the two models.
MAX_MISMATCH_FRACTION = 0.002
PIXEL_TOLERANCE, RELATIVE_TOLERANCE = 0.02, 2e-3
HEADING_CODE_TOLERANCE = 0.01
INT8_TOP_K = 100  # highest-scoring anchors per tile on which a quantized model is compared
MIN_INT8_IOU = 0.75

GraphFunction = Callable[[Tensor], Sequence[Any]]


@torch.inference_mode()
def verify_dense_graph(
    graph: GraphFunction, reference: nn.Module, tile_shape: tuple[int, int] = (64, 64)
) -> str:
    """Compare `graph` with `reference` anchor by anchor, on random images.

    Args:
        graph: The exported graph.
        reference: The `DenseDetector` from which it was traced.
        tile_shape: Height and width of an input to check in addition to `INPUT_SHAPES`.

    Returns:
        A description of the largest differences.

    Raises:
        UserError: If the outputs differ at more than `MAX_MISMATCH_FRACTION` of the anchors.
    """
    generator, pixel_errors, score_errors = torch.Generator().manual_seed(0), [], []
    for shape in (*INPUT_SHAPES, (1, 3, *tile_shape)):
        images = 255 * torch.rand(shape, generator=generator)
        actual = _run_graph(graph, images)
        boxes, scores, *heading_codes = expected = reference(images)
        if [output.shape for output in actual] != [output.shape for output in expected]:
            raise UserError(f"the exported graph's outputs have wrong shapes for input {shape}")
        pixel_error = (actual[0] - boxes)[..., :4].abs().amax(-1)
        angle_error = ((actual[0] - boxes)[..., 4] + math.pi / 2) % math.pi - math.pi / 2
        matches = (
            (pixel_error <= PIXEL_TOLERANCE + RELATIVE_TOLERANCE * boxes[..., 2:4].amax(-1))
            & (angle_error.abs() <= RELATIVE_TOLERANCE)
            & torch.isclose(actual[1], scores, RELATIVE_TOLERANCE, 1e-6).all(-1)
        )
        if heading_codes:
            tolerances = RELATIVE_TOLERANCE, HEADING_CODE_TOLERANCE
            matches &= torch.isclose(actual[2], heading_codes[0], *tolerances).all(-1)
        if (mismatch_fraction := (~matches).float().mean().item()) > MAX_MISMATCH_FRACTION:
            raise UserError(
                f"the exported graph differs from PyTorch at {mismatch_fraction:.1%} of the "
                f"anchors for input {shape}, so it was not saved"
            )
        pixel_errors.append(pixel_error.max().item())
        score_errors.append((actual[1] - scores).abs().max().item())
    return f"boxes within {max(pixel_errors):.1e} pixels, scores within {max(score_errors):.1e}"


@torch.inference_mode()
def verify_nms_graph(graph: GraphFunction, dense_graph: GraphFunction, nms: nn.Module) -> None:
    """Raise `UserError` unless `graph` agrees with `nms` applied to the outputs of `dense_graph`.

    The PyTorch model is not the reference, because rounding alone can change what NMS keeps.
    """
    images = 255 * torch.rand(INPUT_SHAPES[0], generator=torch.Generator().manual_seed(0))
    expected = nms(_run_graph(dense_graph, images))
    boxes, scores, labels, *headings = _run_graph(graph, images)
    matches = (box_iou_rotated(expected[0], boxes) > 0.99) & (expected[2][:, None] == labels)
    if headings:
        matches &= (expected[3][:, None, 0] - headings[0][:, 0]).cos() > 0.99
    if max(len(scores), len(matches)) - matches.any(dim=1).sum() > 1 + 0.05 * len(scores):
        raise UserError("the exported NMS differs from PyTorch's, so the graph was not saved")


@torch.inference_mode()
def verify_quantized_graph(
    graph: GraphFunction, reference: nn.Module, tiles: Sequence[np.ndarray]
) -> str:
    """Compare the top-scoring anchors of `graph` and `reference` on (1, 3, H, W) RGB `tiles`.

    Returns:
        A description of the mean differences.

    Raises:
        UserError: If the mean IoU of the boxes is below `MIN_INT8_IOU`.
    """
    ious, score_errors = [], []
    for tile in tiles:
        images = torch.from_numpy(np.ascontiguousarray(tile, dtype=np.float32))
        boxes, scores = (output[0] for output in reference(images)[:2])
        int8_boxes, int8_scores = (output[0] for output in _run_graph(graph, images)[:2])
        top = scores.amax(dim=1).argsort(descending=True)[:INT8_TOP_K]
        ious.append(box_iou_rotated(boxes[top], int8_boxes[top], aligned=True))
        score_errors.append((scores[top] - int8_scores[top]).abs().amax(dim=1))
    iou, error = torch.cat(ious).mean(), torch.cat(score_errors).mean()
    summary = f"the top-scoring boxes have a mean IoU of {iou:.3f}, and scores within {error:.3f}"
    if not iou >= MIN_INT8_IOU:
        raise UserError(
            f"the INT8 model is too inaccurate to save (IoU < {MIN_INT8_IOU}): {summary}"
        )
    return summary


def _run_graph(graph: GraphFunction, images: Tensor) -> list[Tensor]:
    try:
        return [torch.as_tensor(output) for output in graph(images)]
    except Exception as error:  # each runtime has its own exception types
        shape = tuple(images.shape)
        raise UserError(f"the exported graph fails on shape {shape}: {error}") from error
