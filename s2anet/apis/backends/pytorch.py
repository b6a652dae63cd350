"""The inference backend for PyTorch checkpoints, both s2anet's and third-party ones."""

import s2anet.registry  # noqa: F401  # isort: skip  (mmdet needs its import hooks)

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.device import get_device
from torch import Tensor

from s2anet.apis.backends.base import ImageMeta, InferenceBackend
from s2anet.engine.checkpoints.cards import build_model_card
from s2anet.engine.checkpoints.model_loading import load_inference_model, optimize_inference_model
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.testing import build_test_config
from s2anet.engine.optimizers.precision import has_bfloat16
from s2anet.errors import UserError
from s2anet.layers.decoding.outputs import Instances, LevelOutput
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.models.dense_heads.sparse import get_gate_threshold, is_sparse_supported
from s2anet.models.detectors.rotated_detector import RotatedDetector
from s2anet.ops.cpu import winograd


@dataclass
class TorchBackend(InferenceBackend):
    """A backend that runs a detector in PyTorch.

    Attributes:
        model: The detector, simplified for inference.
        dtype: Type of the weights and activations. Boxes are always decoded in float32.
        sparse: Whether the head runs only near cells where its first stage detects an object.
    """

    model: RotatedDetector
    dtype: torch.dtype = torch.float32
    sparse: bool = False

    @classmethod
    def load(
        cls,
        path: str | Path,
        config: str | Path | None = None,
        device: str | None = None,
        lineage: str | None = None,
        tile: int | None = None,
        resize: int | None = None,
    ) -> "TorchBackend":
        """Load the checkpoint at `path`, without device-specific optimizations.

        Args:
            path: Path or published name of the checkpoint.
            config: Config that replaces the one stored in, or implied by, the checkpoint.
            device: Device name. Defaults to a GPU if one is available.
            lineage: The implementation that trained a third-party checkpoint.
            tile: Tile size in pixels, overriding the checkpoint's input mode.
            resize: Size in pixels to which images are resized instead of being tiled.
        """
        torch_device = _resolve_device(device)
        options = {"lineage": lineage} if lineage else {}
        cfg, checkpoint = build_test_config(path, config, options, tile, resize)
        return cls.build(cfg, checkpoint, torch_device)

    @classmethod
    def build(cls, cfg: Config, checkpoint: Checkpoint, device: torch.device) -> "TorchBackend":
        """Build the model of `cfg` on `device`, with the weights of `checkpoint`."""
        model, classes = load_inference_model(cfg, checkpoint, device)
        card = build_model_card(cfg, classes)
        if card.custom_steps:
            steps = ", ".join(card.custom_steps)
            checkpoint.notes.append(f"Not applying the test pipeline's {steps}.")
        return cls(card, model.bbox_head.postprocessing, checkpoint.notes, device, model)

    def optimize_for_inference(self, half: bool, sparse: bool = False) -> "TorchBackend":
        """Optimize the model for its device, and return this backend.

        Args:
            half: Use float16 on a GPU, or bfloat16 on a CPU that supports it.
            sparse: Use sparse inference if the device is a CPU and the head supports it.
        """
        is_cpu = self.device.type == "cpu"
        if half and is_cpu and not has_bfloat16("cpu"):
            self.notes.append("This CPU lacks bfloat16, so the model runs in float32.")
        elif half:
            self.dtype = torch.bfloat16 if is_cpu else torch.float16
        optimize_inference_model(self.model, self.dtype)
        self.sparse = sparse and is_cpu and is_sparse_supported(self.model.bbox_head)
        return self

    def _detect(
        self, rgb: Tensor, meta: ImageMeta, postprocessing: Postprocessing
    ) -> list[Instances]:
        with self.record_duration("input"):
            inputs = self.model.data_preprocessor.preprocess_rgb(rgb, inplace=True)
        # The masked kernels require float32. Without them, the dense head runs on the full batch.
        sparse = self.sparse and self.dtype == torch.float32 and winograd.is_cpu_inference(inputs)
        with self.record_duration(self.network_stage):
            if sparse and (gate_threshold := get_gate_threshold(postprocessing.score_thr)):
                batches = self.model.forward_sparse(inputs, gate_threshold)  # of one image each
            else:
                batches = [self.model.forward_last_stage(inputs)]
        if self.dtype == torch.float16 and not _is_finite(batches[0]):
            # Post-processing would silently drop the detections that are not finite.
            raise UserError("this model overflows half precision; run it without --half")
        with self.record_duration("boxes"):
            coder = self.model.bbox_head.last_stage.output_coder
            results = (postprocessing.detect_batch(levels, coder, meta, True) for levels in batches)
            return list(chain.from_iterable(results))


def _is_finite(levels: list[LevelOutput]) -> bool:
    return bool(torch.stack([field.sum() for level in levels for field in level]).isfinite().all())


def _resolve_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or get_device()).device
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"cannot use the device {name!r}: {error}") from None
