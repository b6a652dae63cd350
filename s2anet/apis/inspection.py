"""Inspection of a model outside a run: its structure, training samples and feature alignment."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.registry import DefaultScope
from torch import nn

from s2anet.apis.backends.pytorch import TorchBackend
from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.engine.config.build_errors import convert_config_errors
from s2anet.engine.config.data import adapt_config_to_data, inject_shared_fields, resolve_heading
from s2anet.engine.config.fields import is_s2anet_config
from s2anet.engine.config.loading import load_config
from s2anet.engine.config.validation import check_settings
from s2anet.engine.sample_drawing import draw_sample
from s2anet.errors import UserError
from s2anet.layers.decoding.outputs import join_levels
from s2anet.models.dense_heads.dense_head import DEFAULT_NUM_CLASSES
from s2anet.models.detectors.rotated_detector import adapt_model_config
from s2anet.ops import nms_rotated, reference
from s2anet.utils.console import print_message
from s2anet.visualization.alignment import Alignment

MAX_NMS_CANDIDATES = 2000


def build_untrained_model(config: str | Path, options: Mapping[str, Any]) -> nn.Module:
    """Build the model of `config`, with the dataset's classes if `options` set `data_root`."""
    cfg = load_config(config, options)
    if "data_root" in options and is_s2anet_config(cfg):
        adapt_config_to_data(cfg, ())
    elif is_s2anet_config(cfg):
        classes = cfg.get("classes") or DOTA_CLASSES[:DEFAULT_NUM_CLASSES]
        cfg.model.bbox_head.setdefault("num_classes", len(classes))
        resolve_heading(cfg, classes, ())
    with convert_config_errors("model"), DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(adapt_model_config(cfg.model))


def draw_training_samples(
    config: str | Path, options: Mapping[str, Any], sample_count: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield BGR images of `sample_count` augmented training samples with their targets.

    `options` override fields of `config`, and `seed` selects the samples and augmentations.
    """
    cfg = load_config(config, options)
    if not is_s2anet_config(cfg):
        raise UserError(f"{config} uses an mmdet dataset; use mmdet's browse_dataset.py")
    check_settings(cfg)
    dataset_index = adapt_config_to_data(cfg, ())
    with convert_config_errors("dataset"), DefaultScope.overwrite_default_scope("mmdet"):
        dataset_cfg = inject_shared_fields(cfg.train_dataloader.dataset, cfg, dataset_index)
        dataset = DATASETS.build(dataset_cfg)
    for note in dataset_index.notes:
        print_message(note)
    np.random.seed(seed)
    for index in np.resize(np.random.permutation(len(dataset)), sample_count):
        sample = dataset[int(index)]
        yield draw_sample(sample["inputs"], sample["data_samples"], cfg.classes)


@torch.inference_mode()
def compute_alignments(backend: TorchBackend, image: np.ndarray, max_count: int) -> list[Alignment]:
    """Return the anchors and AlignConv sampling points of an image's best detections.

    Args:
        backend: the model, on the CPU.
        image: an (H, W, 3) BGR image that needs no tiling.
        max_count: the maximum number of detections. They are selected round-robin by class.
    """
    model, head = backend.model, backend.model.bbox_head
    if len(head.named_stages) < 2:
        raise UserError("the model has a single stage, so it does not refine anchors")
    rgb = torch.from_numpy(image[None, ..., ::-1].copy()).permute(0, 3, 1, 2).float()
    first_stage, last_stage, strides = [], [], []
    for factor, stages in model.forward_stages(model.data_preprocessor.preprocess_rgb(rgb)):
        first_stage += stages[0]
        last_stage += stages[-1]
        for stride, level in zip(head.anchors.strides, stages[0], strict=True):
            strides += [stride * factor] * level.logits[..., 0].numel()
    anchors = join_levels(first_stage)[0][0]
    refined_anchors, deltas, logits = (batch[0] for batch in join_levels(last_stage))
    scores, labels = logits.sigmoid().max(dim=1)
    boxes = head.last_stage.output_coder.decode(refined_anchors, deltas)[:, :5]

    keep = scores.topk(min(MAX_NMS_CANDIDATES, len(scores))).indices
    keep = keep[scores[keep] > backend.postprocessing.score_thr]
    keep = keep[nms_rotated(boxes[keep], scores[keep], backend.postprocessing.nms_iou_thr)]
    ranks_in_class = (labels[keep] == labels[keep, None]).tril().sum(dim=1)
    ranks_in_class[scores[keep] < scores.max() / 2] += len(keep)  # low scores come last

    results = []
    for index in keep[ranks_in_class.argsort(stable=True)][:max_count].tolist():
        stride = strides[index]
        points = reference.tap_points(refined_anchors[index, None], 3, 3, stride)[0] * stride
        title = f"{backend.card.classes[labels[index]]} {scores[index]:.2f}"
        tensors = anchors[index], refined_anchors[index], boxes[index], points
        results.append(Alignment(title, *(tensor.numpy() for tensor in tensors)))
    return results
