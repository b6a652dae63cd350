"""Verified export of a checkpoint to ONNX, OpenVINO or torch.export."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from s2anet.apis.backends.exported import FORMAT_VERSION, METADATA_KEY, import_extra
from s2anet.apis.backends.loading import SESSION_OPENERS
from s2anet.apis.backends.openvino import get_core, import_without_telemetry
from s2anet.apis.backends.pytorch import TorchBackend
from s2anet.apis.export import verification
from s2anet.apis.export.graph import DenseDetector, trace_detector
from s2anet.apis.export.graph_nms import GraphNMS
from s2anet.apis.export.graph_sampling import gathered_conv, grid_sampled_conv
from s2anet.apis.export.quantization import quantize_model
from s2anet.errors import UserError
from s2anet.utils.filesystem import stage_directory
from s2anet.version import __version__

OPSET_VERSION = 18
MAX_VERIFICATION_TILES = 8
# The names of each graph's outputs, in order, and of their dynamic axes.
DENSE_OUTPUTS = {name: {0: "batch", 1: "anchors"} for name in ("boxes", "scores", "heading_codes")}
NMS_OUTPUTS = {name: {0: "detections"} for name in ("boxes", "scores", "labels", "headings")}


def check_export_dependencies(path: Path, int8: bool) -> None:
    """Raise `UserError` if a package is missing for an export to `path`, quantized if `int8`."""
    suffix = path.suffix.lower()
    for package in ("onnx", "onnxscript") if suffix in SESSION_OPENERS else ():
        import_extra(package, "onnx" if suffix == ".onnx" else "openvino")
    if suffix == ".onnx":
        import_extra("onnxruntime", "onnx")
    if suffix == ".xml":
        import_without_telemetry("nncf" if int8 else "openvino")


def export_model(
    backend: TorchBackend, path: Path, nms: bool = False, calibration: Sequence[np.ndarray] = ()
) -> str:
    """Export a model, and write it to `path` only if its outputs match PyTorch's.

    Args:
        backend: The loaded checkpoint, on the CPU.
        path: Output file. Its suffix selects the format: .onnx, .xml (OpenVINO) or .pt2.
        nms: Whether the graph ends in NMS, and so returns the detections of a single image.
        calibration: (1, 3, H, W) RGB tiles. If there are any, an OpenVINO model is quantized to
            INT8 on them.

    Returns:
        A description of the differences from PyTorch.
    """
    check_export_dependencies(path, bool(calibration))  # before tracing, which is slow
    detector, metadata = DenseDetector(backend.model), _serialize_metadata(backend, nms)
    tile_side = min(backend.card.tiling.resize or [backend.card.tiling.size])
    with stage_directory(path.parent) as staging, TemporaryDirectory() as temporary:
        output_path = staging / path.name
        # Only the dense float32 graph can be compared anchor by anchor, so it is always exported.
        dense_path = Path(temporary, path.name) if nms or calibration else output_path
        graph = _write_graph(detector, dense_path, metadata)
        summary = verification.verify_dense_graph(graph, detector, (tile_side, tile_side))
        if calibration:
            int8_path = Path(temporary, "int8", path.name) if nms else output_path
            _write_openvino(dense_path, int8_path, metadata, calibration)
            graph, tiles = _load_graph(int8_path), calibration[:MAX_VERIFICATION_TILES]
            summary = verification.verify_quantized_graph(graph, detector, tiles)
        if nms:
            graph_nms = GraphNMS(backend.postprocessing)
            end_to_end = nn.Sequential(detector, graph_nms)
            nms_graph = _write_graph(end_to_end, output_path, metadata, calibration)
            verification.verify_nms_graph(nms_graph, graph, graph_nms)
        return summary


def _serialize_metadata(backend: TorchBackend, nms: bool) -> str:
    """Return the metadata as JSON, without the model config and without local paths."""
    card, model, head = backend.card, backend.model, backend.model.bbox_head
    pixels = card.pixels.with_nodata_as_default()
    pixels = replace(pixels, nodata=pixels.default_nodata, default_nodata=None)  # as in format 1
    metadata = {
        "format": FORMAT_VERSION,
        "version": __version__,
        **replace(card, model={}, data={}, pixels=pixels).to_dict(),
        "nms": nms,
        "test_cfg": asdict(head.postprocessing),
        "strides": [
            k * stride for k in model.downsample_factors for stride in head.anchors.strides
        ],
        "anchors_per_cell": head.anchors.per_cell,
        "pad_size_divisor": model.data_preprocessor.pad_size_divisor,
    }
    return json.dumps(metadata)


def _write_graph(
    detector: nn.Module, path: Path, metadata: str, calibration: Sequence[np.ndarray] = ()
) -> verification.GraphFunction:
    """Trace `detector`, save it to `path`, and return the graph as loaded from that file."""
    is_dense, suffix = isinstance(detector, DenseDetector), path.suffix.lower()
    sampling = gathered_conv if suffix == ".xml" else grid_sampled_conv
    with _silence_exporters(), TemporaryDirectory() as temporary:
        program = trace_detector(detector, is_dense, sampling)
        if suffix == ".pt2":
            program.example_inputs = None
            torch.export.save(program, path, extra_files={METADATA_KEY: metadata})
            return torch.export.load(path).module()
        onnx_path = path if suffix == ".onnx" else Path(temporary, "model.onnx")
        _write_onnx(program, onnx_path, metadata, is_dense)
        if onnx_path != path:
            _write_openvino(onnx_path, path, metadata, calibration)
    return _load_graph(path)


def _write_onnx(program: Any, path: Path, metadata: str, is_dense: bool) -> None:
    outputs, batch_axis = (DENSE_OUTPUTS, {0: "batch"}) if is_dense else (NMS_OUTPUTS, {})
    output_names = list(outputs)[: len(program.graph_signature.user_outputs)]
    onnx_program = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=output_names,
        opset_version=OPSET_VERSION,
        dynamo=True,
        verbose=False,
    )
    assert onnx_program is not None
    graph: Any = onnx_program.model.graph
    axis_names = [batch_axis | {2: "height", 3: "width"}, *(outputs[x] for x in output_names)]
    for value, names in zip((*graph.inputs, *graph.outputs), axis_names, strict=True):
        value.shape = type(value.shape)([names.get(k, size) for k, size in enumerate(value.shape)])
    for node in graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
    onnx_program.model.metadata_props[METADATA_KEY] = metadata
    onnx_program.save(path, external_data=False)


def _write_openvino(
    source: Path, path: Path, metadata: str, calibration: Sequence[np.ndarray]
) -> None:
    model = get_core().read_model(source)
    if calibration:
        model = quantize_model(model, list(calibration))
    path.parent.mkdir(exist_ok=True)
    model.set_rt_info(metadata, METADATA_KEY)
    import_without_telemetry("openvino").save_model(model, path, compress_to_fp16=False)


def _load_graph(path: Path) -> verification.GraphFunction:
    session = SESSION_OPENERS[path.suffix.lower()](path, "cpu")
    return lambda images: session.run(images.numpy())


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """Suppress the exporters' internal warnings, and shorten their errors to the first line."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UserError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"this model cannot be exported with dynamic shapes: {reason}") from error
    finally:
        logging.disable(logging.NOTSET)
