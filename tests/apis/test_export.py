"""Export to ONNX and torch.export, and the operators and checks that it uses."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch.testing import assert_close

from s2anet.apis.backends.loading import load_backend
from s2anet.apis.export.graph import DenseDetector
from s2anet.apis.export.graph_sampling import gathered_conv, grid_sampled_conv
from s2anet.apis.export.verification import verify_dense_graph
from s2anet.cli import main
from s2anet.datasets.images.io import write_image
from s2anet.errors import UserError
from s2anet.layers import ORConv2d
from s2anet.ops.sampled_conv import sampled_conv
from tests.support.models import detect_with_mmdet, write_shallow_checkpoint
from tests.support.paths import REPOSITORY_ROOT

# The exported operators that onnx-tensorrt's docs/operators.md lists as supported.
TENSORRT_OPERATORS = {
    *("Add", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "Conv", "Cos", "Div", "Equal"),
    *("Exp", "HardSigmoid", "ReduceMean", "Expand", "Floor", "Gather", "Greater", "GreaterOrEqual"),
    *("Abs", "Atan", "AveragePool", "GridSample", "IsNaN", "Less", "Log", "Sqrt"),
    *("Identity", "MatMul", "Max", "MaxPool", "Min", "Mod", "Mul", "Neg", "Pad", "Range"),
    *("ReduceMax", "Relu", "Reshape", "Resize", "Round", "Shape", "Sigmoid", "Sin", "Slice"),
    *("Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_shallow_checkpoint(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def pyramid_export(tmp_path_factory):
    """The ONNX file of an `ImagePyramidDetector`. Its checkpoint has the same stem."""
    directory = tmp_path_factory.mktemp("pyramid")
    return run_export(
        write_shallow_checkpoint(directory, type="s2anet.ImagePyramidDetector", halvings=1)
    )


def run_export(checkpoint, suffix=".onnx"):
    assert main(["export", str(checkpoint), str(checkpoint.with_suffix(suffix))]) == 0
    return checkpoint.with_suffix(suffix)


def assert_same_detections(checkpoint, path):
    images = list(np.random.default_rng(0).integers(256, size=(2, 90, 131, 3), dtype=np.uint8))
    torch_backend, onnx_backend = load_backend(checkpoint), load_backend(path)
    assert onnx_backend.card == replace(torch_backend.card, model={}, data={})
    expected = torch_backend.detect(images, score_thr=0)
    assert len(expected[1][0]) > 3
    assert_close(onnx_backend.detect(images, score_thr=0), expected, atol=2e-3, rtol=1e-4)
    assert {node.op_type for node in onnx.load(path).graph.node} <= TENSORRT_OPERATORS


def test_onnx_export_image_pyramid_matches_checkpoint(pyramid_export):
    assert_same_detections(pyramid_export.with_suffix(".pth"), pyramid_export)


def test_onnx_export_file_is_self_contained(pyramid_export):
    path = pyramid_export
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    sizes = [
        size.dim_param or size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim
    ]
    assert sizes == ["batch", 3, "height", "width"]
    assert json.loads(model.metadata_props[0].value)["classes"] == ["plane", "船"]
    assert str(REPOSITORY_ROOT).encode() not in path.read_bytes()
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.pth"]


def test_onnx_export_manual_example_runs_without_torch(pyramid_export, tmp_path):
    shutil.copy(pyramid_export, tmp_path)
    checkpoint = pyramid_export.with_suffix(".pth")
    image = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
    write_image(tmp_path / "image.png", image)
    manual = (REPOSITORY_ROOT / "docs/export.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    code = f"{example}\nimport sys; assert 'torch' not in sys.modules"
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    ((_, scores, _),) = load_backend(checkpoint).detect([image])
    printed = sorted((float(line.split()[1]) for line in lines.splitlines()), reverse=True)
    assert len(scores) > 0 and printed == pytest.approx(scores.tolist(), abs=1e-5)


# Every other config differs from a tested one only in training settings or ResNet depth.
SLOW_CONFIGS = [
    "s2anet-conv_r50_fpn_1x_dota",
    "s2anet-deformconv_r50_fpn_1x_dota",
    "s2anet-no-orconv_r50_fpn_1x_dota",
    "cascade-s2anet-1s_r50_fpn_1x_dota",
    "cascade-s2anet-2s_r50_fpn_3x_hrsc",
    "s2anet_cspnext-s_fpn_1x_dota",
]


@pytest.mark.parametrize(
    "name",
    [
        "rotated-retinanet_r50_fpn_6x_hrsc",
        "s2anet-ga-deformconv_r50_fpn_1x_dota",
        "s2anet_r50_fpn_plus-1x_dota",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CONFIGS),
    ],
)
def test_onnx_export_each_architecture_matches_checkpoint(name, tmp_path):
    levels = 2 if "retinanet" in name else 1  # its head is the fastest to trace
    checkpoint = write_shallow_checkpoint(tmp_path, name, levels)
    assert_same_detections(checkpoint, run_export(checkpoint))


def test_pt2_export_cascade_has_only_standard_operators(tmp_path):
    checkpoint = write_shallow_checkpoint(tmp_path, "cascade-s2anet-2s_r50_fpn_1x_dota")
    program = torch.export.load(run_export(checkpoint, ".pt2"))
    images = 255 * torch.rand(1, 3, 20, 70)
    assert not [node for node in program.graph.nodes if "s2anet" in str(node.target)]
    model = load_backend(checkpoint, device="cpu").model
    assert_close(program.module()(images), DenseDetector(model)(images), atol=1e-3, rtol=1e-4)
    custom_op_program = torch.export.export(model, (images,))
    assert_close(custom_op_program.module()(images), model(images))


def test_verify_dense_graph_perturbed_outputs_raises(checkpoint):
    reference = DenseDetector(load_backend(checkpoint, device="cpu").model)
    assert "within 0.0e+00" in verify_dense_graph(reference, reference)
    for shift, factor in (
        (torch.tensor([0.5, 0, 0, 0, 0]), 1),
        (torch.eye(5)[4] / 99, 1),
        (0, 1.01),
    ):
        with pytest.raises(UserError, match="differs from PyTorch"):
            verify_dense_graph(
                lambda x, s=shift, f=factor: (reference(x)[0] + s, reference(x)[1] * f), reference
            )


def test_load_backend_simplified_model_matches_mmdet(checkpoint):
    image = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    expected = detect_with_mmdet(checkpoint, image)
    backend = load_backend(checkpoint, device="cpu")
    backend.model.bbox_head.fam.classify = None
    assert not any(isinstance(m, torch.nn.BatchNorm2d | ORConv2d) for m in backend.model.modules())
    ((boxes, scores, _),) = backend.detect([image])
    assert len(boxes) > 3
    assert_close(boxes, expected.bboxes.numpy(), atol=2e-3, rtol=0)
    assert_close(scores, expected.scores.numpy())


@pytest.mark.parametrize("implementation", [grid_sampled_conv, gathered_conv])
def test_standard_sampled_conv_groups_and_mask_matches_kernel(implementation):
    features, weight = torch.randn(2, 5, 7, 12), torch.randn(3, 2, 9 * 4)
    points, mask = 11 * torch.rand(2, 6, 9, 2, 2) - 2, torch.rand(2, 6, 9, 2)
    arguments = features, points, mask, weight
    assert_close(implementation(*arguments), sampled_conv(*arguments), atol=1e-4, rtol=0)


def test_gathered_conv_edge_and_nonfinite_points_matches_kernel():
    coordinates = torch.tensor([-1e30, -1, -0.5, 0, 3, 3.5, 4, 1e30, torch.inf, torch.nan])
    points = torch.cartesian_prod(coordinates, coordinates).view(1, -1, 1, 1, 2)
    arguments = torch.randn(1, 4, 4, 3), points, None, torch.randn(1, 2, 3)
    assert_close(gathered_conv(*arguments), sampled_conv(*arguments), atol=1e-5, rtol=0)
