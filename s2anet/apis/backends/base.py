"""The interface of a loaded checkpoint or exported model, for images that need no tiling."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from s2anet.layers.decoding.outputs import Instances
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.structures.model_card import ModelCard
from s2anet.structures.tiling_policy import UNLIMITED_SIDE

DetectionArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # boxes, scores, labels
ImageMeta = dict[str, Any]


@dataclass
class InferenceBackend:
    """Base class of the inference backends. A subclass implements `_detect`.

    Attributes:
        card: The model's classes, tiling policy and pixel scaling.
        postprocessing: Default score threshold, NMS settings and detection limits.
        notes: Messages for the user about choices made during loading.
        device: The device on which the model runs.
        seconds: Cumulative host time of each stage. A GPU runs asynchronously to that clock.
        network_stage: The key in `seconds` under which the forward pass is recorded.
    """

    card: ModelCard
    postprocessing: Postprocessing
    notes: list[str]
    device: torch.device
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float), kw_only=True)
    network_stage: str = field(default="network", kw_only=True)

    def detect(
        self, images: Sequence[np.ndarray], resize: bool = False, score_thr: float | None = None
    ) -> list[DetectionArrays]:
        """Detect objects in a batch of images.

        Args:
            images: BGR uint8 images, all of the same shape (H, W, 3).
            resize: Whether to resize the images first, as the card's tiling policy specifies.
            score_thr: Score threshold that overrides the model's.

        Returns:
            The boxes, scores and labels of each image, in its original pixel coordinates.
        """
        meta: ImageMeta = {"ori_shape": images[0].shape[:2]}
        if resize:
            images = [self.card.tiling.resize_tile(image) for image in images]
        height, width = meta["img_shape"] = images[0].shape[:2]
        if resize:
            meta["scale_factor"] = width / meta["ori_shape"][1], height / meta["ori_shape"][0]
        postprocessing = self._scale_postprocessing(height * width, score_thr)
        detections = self.detect_resized(images, meta, postprocessing)
        return [(x.bboxes.numpy(), x.scores.numpy(), x.labels.numpy()) for x in detections]

    @torch.inference_mode()
    def detect_resized(
        self, images: Sequence[np.ndarray], meta: ImageMeta, postprocessing: Postprocessing
    ) -> list[Instances]:
        """Detect objects in already resized `images`, described by mmdet's metainfo `meta`."""
        with self.record_duration("input"):
            rgb = self._upload_as_rgb(images)
            rgb = allocate_feature_map(*rgb.shape).copy_(rgb) if rgb.is_cpu else rgb.float()
        return self._detect(rgb.permute(0, 3, 1, 2), meta, postprocessing)

    @contextmanager
    def record_duration(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to `seconds[stage]`."""
        start_time = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start_time

    def _upload_as_rgb(self, images: Sequence[np.ndarray]) -> Tensor:
        pinned = self.device.type == "cuda"  # pinned memory is copied asynchronously
        batch = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=pinned)
        for image, destination in zip(images, batch.numpy(), strict=True):
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB, destination)
        return batch.to(self.device, non_blocking=pinned)

    def _detect(
        self, rgb: Tensor, meta: ImageMeta, postprocessing: Postprocessing
    ) -> list[Instances]:
        """Detect objects in float (N, 3, H, W) `rgb` in [0, 255], which may be overwritten."""
        raise NotImplementedError

    def _scale_postprocessing(self, area: int, score_thr: float | None) -> Postprocessing:
        """Scale the per-tile detection limits by the number of tiles that `area` pixels cover."""
        defaults, tiling = self.postprocessing, self.card.tiling
        max_untiled_side = 0 if tiling.max_whole >= UNLIMITED_SIDE else tiling.max_whole
        tile_side = max(tiling.resize or (tiling.size, max_untiled_side))
        tile_count = max(1, area / tile_side**2)
        return replace(
            defaults,
            score_thr=defaults.score_thr if score_thr is None else score_thr,
            nms_pre=round(defaults.nms_pre * tile_count),
            max_per_img=round(defaults.max_per_img * tile_count),
        )
