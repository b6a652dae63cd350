"""INT8 quantization of an OpenVINO model, calibrated on tiles of the user's images."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from s2anet.apis.backends.openvino import FLOAT32_CONFIG, get_core, import_without_telemetry
from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.structures.model_card import ModelCard

MAX_CALIBRATION_TILES = 64
MIN_QUANTIZATION_RANGE = 1e-6
WEIGHTED_OPERATORS = ("Convolution", "GroupConvolution", "MatMul")


def sample_calibration_tiles(data: Path, card: ModelCard, encoding: str | None) -> list[np.ndarray]:
    """Sample random tiles from the training images of a dataset.

    Args:
        data: The dataset's root directory.
        card: Model card that specifies the tiling and the pixel scaling.
        encoding: Text encoding of the dataset's files, or None for the default.

    Returns:
        Up to `MAX_CALIBRATION_TILES` uint8 RGB tiles of shape (1, 3, H, W).
    """
    dataset, rng = DatasetIndex(data, encoding=encoding), np.random.default_rng(0)
    paths = rng.permutation(np.array(dataset.list_training_images()))[:MAX_CALIBRATION_TILES]
    tiles = []
    for path in paths:
        with open_raster(path) as raster:
            image = TiledImage.from_raster(raster, card, PredictionOptions())
            windows = [window for grid in image.plan_windows() for window in grid]
            for index in rng.permutation(len(windows))[: MAX_CALIBRATION_TILES // len(paths)]:
                if (tile := image.read_tile(windows[index])) is not None:
                    rgb = image.policy.resize_tile(tile)[None, ..., ::-1]
                    tiles.append(rgb.transpose(0, 3, 1, 2))
    if not tiles:
        raise UserError(f"--data: {data} has no training image with valid pixels")
    return tiles


def quantize_model(model: Any, tiles: list[np.ndarray]) -> Any:
    """Return the OpenVINO `model` quantized to INT8, calibrated on (1, 3, H, W) RGB `tiles`."""
    nncf, passes = map(import_without_telemetry, ("nncf", "openvino.passes"))
    nncf.set_log_level(logging.ERROR)
    pass_manager = passes.Manager()
    pass_manager.register_pass(passes.ConstantFolding())
    pass_manager.run_passes(model)  # so that NNCF recognizes AlignConv's reshaped weights
    model = nncf.quantize(
        model,
        nncf.Dataset(tiles, _to_model_input),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(tiles),
        ignored_scope=nncf.IgnoredScope(names=_find_box_decoding_nodes(model), validate=False),
    )
    _quantize_gather_inputs(model, tiles)
    return model


def _to_model_input(tile: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tile, dtype=np.float32)


def _quantize_gather_inputs(model: Any, tiles: list[np.ndarray]) -> None:
    """Quantize the feature maps that AlignConv samples, which NNCF leaves in float32.

    AlignConv then gathers a quarter as many bytes.
    """
    openvino, opset = map(import_without_telemetry, ("openvino", "openvino.opset13"))
    gathers_by_table: dict[Any, list[Any]] = {}
    for node in model.get_ordered_ops():
        # `gathered_conv` indexes a 2-D table with (images, positions, taps, groups) indices.
        ranks = [len(value.get_partial_shape()) for value in node.input_values()[:2]]
        if node.get_type_name() == "Gather" and ranks == [2, 4]:
            gathers_by_table.setdefault(node.input_value(0), []).append(node)
    if not gathers_by_table:
        return
    maxima = [opset.reduce_max(opset.absolute(table), [0, 1]) for table in gathers_by_table]
    maxima_model = openvino.Model(maxima, model.get_parameters())
    compute_maxima = get_core().compile_model(maxima_model, "CPU", FLOAT32_CONFIG)
    limits = np.mean([compute_maxima(_to_model_input(tile)).to_tuple() for tile in tiles], axis=0)
    limits = limits.clip(MIN_QUANTIZATION_RANGE)
    for (table, gathers), limit in zip(gathers_by_table.items(), limits, strict=True):
        value_range = np.float32(-128 / 127 * limit), np.float32(limit)  # represents 0 exactly
        quantized = opset.fake_quantize(table, *value_range, *value_range, levels=256)
        for gather in gathers:
            gather.input(0).replace_source_output(quantized.output(0))


def _find_box_decoding_nodes(model: Any) -> list[str]:
    """Return the names of the output layers and of their successors, up to the next weighted node.

    They stay in float32: in INT8, coordinates in a 1024-pixel tile would have a 4-pixel step.
    """
    float_nodes: dict[Any, None] = {}  # an ordered set
    for node in model.get_ordered_ops():
        sources = [value.get_node() for value in node.input_values()]
        if node.get_type_name() in WEIGHTED_OPERATORS:
            if sources[1].get_friendly_name().endswith(".output.weight"):
                float_nodes[node] = None
        elif any(source in float_nodes for source in sources):
            float_nodes[node] = None
    return [node.get_friendly_name() for node in float_nodes]
