"""The inference backend for exported models in any runtime, and the metadata stored in them."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from s2anet.apis.backends.base import ImageMeta, InferenceBackend
from s2anet.errors import UserError, build_from_section
from s2anet.layers.decoding.outputs import Instances
from s2anet.layers.decoding.postprocessing import Postprocessing
from s2anet.ops.cpu.allocation import allocate_feature_map
from s2anet.structures.model_card import ModelCard, Settings
from s2anet.structures.tiling_policy import MAX_DOWNSCALE_FACTOR

METADATA_KEY = "s2anet"
FORMAT_VERSION = 2
REQUIRED_KEYS = ("classes", "test_cfg", "strides", "anchors_per_cell", "pad_size_divisor")
OUT_OF_MEMORY_MESSAGES = ("Failed to allocate", "bad_alloc")


class Session(NamedTuple):
    """An exported graph loaded into a runtime.

    Attributes:
        run: Maps float32 (N, 3, H, W) RGB images to the graph's outputs.
        metadata: The JSON text that `s2anet export` stored in the file, if any.
        runtime: The runtime's display name.
    """

    run: Callable[[np.ndarray], Sequence[np.ndarray]]
    metadata: str | None
    runtime: str


@dataclass
class ExportedBackend(InferenceBackend):
    """A backend that runs an exported graph in `session` and decodes it according to `metadata`."""

    session: Session
    metadata: Settings

    @classmethod
    def from_session(cls, session: Session, path: Path) -> "ExportedBackend":
        """Create a backend for `session`, which was loaded from `path`."""
        card, metadata = _parse_metadata(session.metadata, path)
        postprocessing = build_from_section(Postprocessing, metadata["test_cfg"], "test_cfg")
        notes = [f"Running {path} in {session.runtime}."]
        return cls(card, postprocessing, notes, torch.device("cpu"), session, metadata)

    def _detect(
        self, rgb: Tensor, meta: ImageMeta, postprocessing: Postprocessing
    ) -> list[Instances]:
        if self.metadata.get("nms"):
            return [self._detect_with_graph_nms(x, meta, postprocessing) for x in rgb.split(1)]
        boxes, scores = self._run_graph(rgb)
        with self.record_duration("boxes"):
            sizes = self._count_level_anchors(*rgb.shape[2:])
            return postprocessing.detect_from_scores(scores, sizes, boxes.__getitem__, meta, True)

    def _detect_with_graph_nms(
        self, rgb: Tensor, meta: ImageMeta, postprocessing: Postprocessing
    ) -> Instances:
        test_cfg = self.metadata["test_cfg"]
        for name in ("nms_iou_thr", "vote_iou_thr"):
            if (value := getattr(postprocessing, name)) != (fixed := test_cfg.get(name)):
                raise UserError(f"{name} must be {fixed} when exported with --nms, got {value}")
        if (score_thr := postprocessing.score_thr) < (minimum := test_cfg["score_thr"]):
            raise UserError(
                f"score_thr must be at least {minimum} when exported with --nms, got {score_thr}"
            )
        instances = Instances(*self._run_graph(rgb))
        instances = instances.select(instances.scores > score_thr)
        instances = instances.select(slice(postprocessing.max_per_img))
        return instances._replace(bboxes=postprocessing.to_original_size(instances.bboxes, meta))

    def _run_graph(self, rgb: Tensor) -> list[Tensor]:
        try:
            with self.record_duration(self.network_stage):
                contiguous_rgb = allocate_feature_map(*rgb.shape).copy_(rgb).numpy()
                outputs = list(map(torch.from_numpy, self.session.run(contiguous_rgb)))
        except Exception as error:  # the runtimes' errors have no narrower common base class
            if any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES):
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        if self.card.heading:  # post-processing expects headings as extra box columns
            outputs[0] = torch.cat([outputs[0], outputs.pop()], dim=-1)
        return outputs

    def _count_level_anchors(self, height: int, width: int) -> list[int]:
        divisor, per_cell = self.metadata["pad_size_divisor"], self.metadata["anchors_per_cell"]
        padded_shape = [math.ceil(side / divisor) * divisor for side in (height, width)]
        return [
            per_cell * math.prod(math.ceil(side / stride) for side in padded_shape)
            for stride in self.metadata["strides"]
        ]


def _parse_metadata(text: str | None, path: Path) -> tuple[ModelCard, Settings]:
    """Parse the JSON `text` stored in the model at `path`; return its card and all its fields."""
    try:
        metadata = json.loads(text or "{}")
    except ValueError:
        metadata = None
    if not (isinstance(metadata, dict) and isinstance(metadata.get("format"), int)):
        raise UserError(f"{path} was not written by s2anet export: it has no s2anet metadata")
    if metadata["format"] > FORMAT_VERSION:
        raise UserError(f"{path} is from s2anet {metadata.get('version')}. Upgrade s2anet.")
    if missing := [key for key in REQUIRED_KEYS if not metadata.get(key)]:
        raise UserError(f"{path} is corrupt: its metadata lacks {', '.join(missing)}")
    card = ModelCard.from_dict(metadata)
    tiling = card.tiling
    if metadata["format"] == 1:  # which stored neither field: `predict` derived them
        max_side = max(tiling.max_whole, MAX_DOWNSCALE_FACTOR * max(tiling.resize or [0]))
        iou_thr = metadata["test_cfg"]["nms_iou_thr"]
        tiling = replace(tiling, max_whole=max_side, merge_iou_thr=iou_thr)
    return replace(card, tiling=tiling, pixels=card.pixels.with_nodata_as_default()), metadata


def import_extra(package: str, extra: str) -> Any:
    """Import the optional `package`, or raise an error that names the pip `extra` providing it."""
    try:
        return import_module(package)
    except ImportError:
        raise UserError(f"this needs {package}: pip install 's2anet[{extra}]'") from None
