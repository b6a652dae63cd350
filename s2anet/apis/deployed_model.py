"""An adapter through which the runner tests an exported model or sparse inference."""

from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from s2anet.apis.backends.base import InferenceBackend
from s2anet.errors import build_from_section
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.registry import MODELS


@MODELS.register_module()
class DeployedModel(BaseModel):
    """A model whose `test_step` calls an inference backend, as `s2anet predict` does.

    The runner builds it from a config, and the caller then assigns its backend.

    Args:
        bbox_head: Unused. Accepted because the runner writes the class count there.
        test_cfg: The fields of `Postprocessing`.
    """

    backend: InferenceBackend

    def __init__(self, bbox_head: Any = None, test_cfg: Any = None) -> None:
        super().__init__()
        self.postprocessing = build_from_section(Postprocessing, test_cfg, "model.test_cfg")
        self.unused = torch.nn.Parameter(torch.zeros(1))  # DDP rejects a model without parameters

    def test_step(self, data: Any) -> list[Any]:
        for pixels, sample in zip(data["inputs"], data["data_samples"], strict=True):
            images = [pixels.permute(1, 2, 0).contiguous().numpy()]
            (instances,) = self.backend.detect_resized(images, sample.metainfo, self.postprocessing)
            sample.pred_instances = InstanceData(**instances.to_fields())
        return list(data["data_samples"])

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError("DeployedModel supports only test_step")
