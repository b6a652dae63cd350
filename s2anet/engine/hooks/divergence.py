"""Stops a run whose loss is not finite, and reports the likely cause."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from s2anet.datasets.loaders.batches import TensorBatch
from s2anet.datasets.scene_dataset import SceneDataset
from s2anet.engine.hooks.step_log import Step, StepReader
from s2anet.engine.optimizers.precision import BFloat16OptimWrapper
from s2anet.engine.runner_state import unwrap_dataset
from s2anet.errors import UserError
from s2anet.models.task_modules.targets import PADDING_LABEL
from s2anet.registry import HOOKS
from s2anet.utils.console import format_name_list

MAX_SKIPPED_STEPS = 30  # enough for a loss scaler to try every scale
LOSS_HISTORY_STEPS = 20


class SampleRecord(NamedTuple):
    """A sample's identity and boxes, stored until the loss of its step is read.

    The boxes are a NumPy array, because a worker's tensors would keep file descriptors open.
    """

    img_id: Any
    img_path: Any
    boxes: np.ndarray


@HOOKS.register_module()
class DivergenceHook(StepReader):
    """A hook that stops the run at a non-finite loss, and names the images and the likely cause.

    A loss scaler may first skip up to 30 consecutive steps.
    """

    def __init__(self) -> None:
        self._recent_losses: deque[float] = deque(maxlen=LOSS_HISTORY_STEPS)
        self._skipped_steps = 0
        self._records_by_step: dict[int, list[SampleRecord]] = {}

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if isinstance(data_batch, TensorBatch):  # building its data samples is slow
            targets = data_batch.tensors.targets
            is_present = targets.labels.numpy() != PADDING_LABEL
            samples: Any = data_batch.metainfo
            boxes = [x[mask] for x, mask in zip(targets.boxes.numpy(), is_present, strict=True)]
        else:
            samples = data_batch["data_samples"]
            boxes = [get_box_tensor(x.gt_instances.bboxes).numpy().copy() for x in samples]
        self._records_by_step[runner.iter + 1] = [
            SampleRecord(sample.get("img_id"), sample.get("img_path"), image_boxes)
            for sample, image_boxes in zip(samples, boxes, strict=True)
        ]

    def after_steps(self, runner: Runner, steps: list[Step]) -> None:
        for step in steps:
            self._check_step(runner, step, self._records_by_step.pop(step.number))

    def _check_step(self, runner: Runner, step: Step, records: list[SampleRecord]) -> None:
        losses = step.losses
        if math.isfinite(losses["loss"]):
            self._recent_losses.append(losses["loss"])
            self._skipped_steps = 0
            return
        self._skipped_steps += 1
        if _has_loss_scaler(runner.optim_wrapper) and self._skipped_steps <= MAX_SKIPPED_STEPS:
            return
        non_finite = [name for name, value in losses.items() if not math.isfinite(value)]
        images = format_name_list((_get_source_path(runner, record) for record in records), 16)
        raise UserError(
            f"the loss is {losses['loss']} at step {step.number} ({', '.join(non_finite[1:])}), "
            f"on {images}. {self._describe_cause(runner, step.rate, records)} The existing "
            "checkpoints are unchanged."
        )

    def _describe_cause(self, runner: Runner, rate: float, records: list[SampleRecord]) -> str:
        for record in records:
            if not np.isfinite(record.boxes[:, :5]).all() or (record.boxes[:, 2:4] <= 0).any():
                return (
                    f"A box of {_get_source_path(runner, record)} is empty or not finite: check "
                    "the training pipeline, and run s2anet check."
                )
        wrapper, losses = runner.optim_wrapper, self._recent_losses
        if not losses and self._skipped_steps == 1:
            return "No step had a finite loss: check the initial weights, and the mean and std."
        has_exploded = bool(losses) and max(losses) > 10 * min(losses)
        is_mixed_precision = _has_loss_scaler(wrapper) or isinstance(wrapper, BFloat16OptimWrapper)
        if is_mixed_precision and not has_exploded:
            return "Mixed precision has probably overflowed: try without it."
        return (
            f"The learning rate ({rate:.3g}) is probably too high for this batch size: lower "
            "optim_wrapper.optimizer.lr, or warm up for longer."
        )


def _has_loss_scaler(wrapper: OptimWrapper) -> bool:
    return hasattr(wrapper, "loss_scaler") and wrapper.loss_scaler.is_enabled()


def _get_source_path(runner: Runner, record: SampleRecord) -> str:
    """Return the path of the user's image. A tile's `img_path` is an opaque name in the cache."""
    dataset = unwrap_dataset(runner.train_dataloader)
    if isinstance(dataset, SceneDataset):
        return dataset.get_data_info(record.img_id)["source"]
    return str(record.img_path)
