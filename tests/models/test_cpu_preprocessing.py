"""`NonBlockingPreprocessor` and its CPU variant, compared with mmdet's preprocessor."""

import pytest
import torch
from mmdet.models import DetDataPreprocessor
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch.testing import assert_close

from s2anet.models import RotatedBoxes
from s2anet.models.cpu_optimization import CpuPreprocessor
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from tests.support.devices import DEVICES

SETTINGS = {"mean": [1, 20, 90], "std": [3, 5, 7], "bgr_to_rgb": True, "pad_size_divisor": 32}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("widths", [(40, 40), (40, 70)])
def test_preprocessor_forward_matches_mmdet(device, widths):
    gt_instances = InstanceData(bboxes=RotatedBoxes(torch.rand(3, 5)), labels=torch.arange(3))
    batch = {
        "inputs": [torch.randint(256, (3, 30, width), dtype=torch.uint8) for width in widths],
        "data_samples": [DetDataSample(gt_instances=gt_instances, metainfo={"img_id": 7})] * 2,
    }
    actual, expected = (
        preprocessor_type(**SETTINGS).to(device)(batch, True)
        for preprocessor_type in (NonBlockingPreprocessor, DetDataPreprocessor)
    )
    assert_close(actual["inputs"], expected["inputs"], atol=0, rtol=0)
    for sample, reference in zip(actual["data_samples"], expected["data_samples"], strict=True):
        assert sample.metainfo == reference.metainfo
        assert_close(dict(sample.gt_instances.items()), dict(reference.gt_instances.items()))


@pytest.mark.parametrize("preprocessor_type", [NonBlockingPreprocessor, CpuPreprocessor])
@pytest.mark.parametrize("bgr_to_rgb", [True, False])
@pytest.mark.parametrize("height", [30, 32])
@torch.no_grad()
def test_preprocessor_tensor_methods_match_mmdet(preprocessor_type, bgr_to_rgb, height):
    settings = SETTINGS | {"bgr_to_rgb": bgr_to_rgb}
    bgr, preprocessor = torch.randint(256, (2, 3, height, 64)), preprocessor_type(**settings)
    expected = DetDataPreprocessor(**settings)({"inputs": bgr})["inputs"]
    rgb = bgr.flip(1).float()
    assert preprocessor.preprocess_rgb(rgb).equal(expected)
    assert preprocessor.normalize(bgr.float()).equal(expected[:, :, :height])
    assert_close(preprocessor.restore_rgb(expected)[:, :, :height], rgb, atol=1e-4, rtol=0)
