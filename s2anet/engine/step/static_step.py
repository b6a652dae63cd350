"""The replacement for a model's `train_step`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper
from torch import Tensor

from s2anet.datasets.loaders.batches import BatchTensors, MosaicRenderer, TensorBatch
from s2anet.engine.step.graphs import GraphCache, use_step_stream
from s2anet.engine.step.losses import compute_losses
from s2anet.engine.step.update import WeightUpdate
from s2anet.errors import UserError

MIN_CAPACITY, CAPACITY_GROWTH = 512, 4  # rows of targets for each image

Losses = dict[str, Tensor]


class StaticStep:
    """A training step with one graph for the gradients and another for the weight update.

    Args:
        model: a detector with one of s2anet's heads, without its distributed wrapper.
        wrapper: the optimizer wrapper.
        log_message: writes one line to the console and the log.

    Attributes:
        needs_samples: feed the model mmdet's data samples, eagerly, instead of padded targets.
        capacity: the rows of targets for each image. It grows to hold every object.
        max_batch_size: the maximum images per forward pass, or None until memory runs out.
        grad_norm: the last step's gradient norm, or None if it did not clip by norm.
    """

    def __init__(
        self, model: Any, wrapper: OptimWrapper, log_message: Callable[[str], None]
    ) -> None:
        self._model, self._wrapper, self._log_message = model, wrapper, log_message
        self._device = next(model.parameters()).device
        self.graphs = GraphCache(model, "step", log_message)
        self.update = WeightUpdate(model, wrapper, log_message)
        self.needs_samples = False
        self.capacity = MIN_CAPACITY
        self.max_batch_size: int | None = None
        self.grad_norm: Tensor | None = None
        self._compiled: Callable[..., Losses] | None = None
        self._sample_function: Callable[[dict[str, Any]], Losses] = self._compute_sample_losses
        self._signatures: dict[Any, None] = {}  # of the batches so far, in order

    @property
    def has_one_shape(self) -> bool:
        """Whether the batches have had one shape, apart from the batch size."""
        return len({signature[1:] for signature in self._signatures}) == 1

    def run(self, batch: TensorBatch | dict[str, Any]) -> Losses:
        """Train on `batch`. Returns each loss and their sum, "loss", as scalars on the device."""
        if self.needs_samples and isinstance(batch, TensorBatch):
            batch = batch.mmdet_batch
        size = len(batch.metainfo if isinstance(batch, TensorBatch) else batch["inputs"])
        scale = self._wrapper.scale_loss(1.0) / get_world_size()
        start, chunks, step_count = 0, [], self._wrapper.inner_count
        while start < size:
            end = min(start + (self.max_batch_size or size), size)
            fraction = (end - start) / size
            if losses := self._try_gradients(batch, slice(start, end), scale * fraction):
                chunks.append({k: v if fraction == 1 else v * fraction for k, v in losses.items()})
                start = end
        self._wrapper._inner_count = step_count + 1  # which a replay does not count
        self.grad_norm = self.update.run() if self._wrapper.should_update() else None
        return {k: sum((chunk[k] for chunk in chunks[1:]), v) for k, v in chunks[0].items()}

    def compile(self, **options: Any) -> None:
        """Use `torch.compile(**options)` for batches with the first batch's shape only."""
        if self.needs_samples:
            self._sample_function = torch.compile(self._compute_sample_losses, **options)
        self._compiled = torch.compile(compute_losses, **{"dynamic": False, **options})
        self.graphs.release_graphs()

    def _try_gradients(
        self, batch: TensorBatch | dict[str, Any], images: slice, scale: float
    ) -> Losses | None:
        """Accumulate the gradients of `batch[images]` and return the losses.

        If memory runs out, lower the memory use of the next attempt and return None.
        """
        try:
            if isinstance(batch, TensorBatch):
                return self._run_tensors(batch, images, scale)
            with use_step_stream(self._device):
                if self.max_batch_size:
                    batch = {key: values[images] for key, values in batch.items()}
                return self._backpropagate(self._sample_function, scale, batch)
        except torch.OutOfMemoryError as error:
            message = str(error).partition(". GPU")[0]
        self._wrapper.optimizer.zero_grad()
        self.graphs.release_graphs()
        if (image_count := images.stop - images.start) > 1:
            self.max_batch_size = (image_count + 1) // 2
            self._signatures.clear()
            self._log_message(
                f"Out of memory with {image_count} images at once. Continuing with "
                f"{self.max_batch_size}, and summing their gradients over the batch."
            )
        elif self.graphs.is_enabled:
            self.graphs.disable("a graph needs more memory than is free")
        else:
            raise UserError(
                f"one image does not fit in the device's memory ({message}). Use --amp, a smaller "
                "--size or a smaller model."
            )
        return None

    def _compute_sample_losses(self, data: dict[str, Any]) -> Losses:
        return self._model._run_forward(self._model.data_preprocessor(data, True), mode="loss")

    def _run_tensors(self, batch: TensorBatch, images: slice, scale: float) -> Losses:
        tensors = batch.tensors.apply(lambda x: x[images].to(self._device, non_blocking=True))
        while self.capacity < tensors.targets.labels.shape[1]:
            self.capacity *= CAPACITY_GROWTH
            self.graphs.release_graphs()
        tensors = tensors._replace(targets=tensors.targets.pad_to(self.capacity))
        signature = _get_signature(tensors)
        self._signatures.setdefault(signature)
        is_first_shape = signature == next(iter(self._signatures))  # only that one is autotuned
        with _autotune_convolutions() if is_first_shape else nullcontext():
            if is_first_shape and (losses := self._try_compiled(batch.renderer, tensors, scale)):
                return losses
            function = partial(compute_losses, self._model, renderer=batch.renderer)
            return self.graphs.run(partial(self._backpropagate, function, scale), tensors, scale)

    def _try_compiled(
        self, renderer: MosaicRenderer | None, tensors: BatchTensors, scale: float
    ) -> Losses | None:
        # The traces that verify the step must see its operators, which compiled code hides.
        may_compile = self.graphs.is_verified or not self.graphs.is_enabled
        if self._compiled and may_compile:
            function = partial(self._compute_compiled_losses, renderer)
            backpropagate = partial(self._backpropagate, function, scale)
            try:
                return self.graphs.run(backpropagate, tensors, (scale, "compiled"))
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = str(error).strip().partition("\n")[0]
                self._log_message(f"The step is not compiled, because that failed: {cause}")
                self._compiled = None
        return None

    def _compute_compiled_losses(
        self, renderer: MosaicRenderer | None, tensors: BatchTensors
    ) -> Losses:
        assert self._compiled is not None
        for rows in tensors.targets[:3]:  # so that a larger capacity is not compiled again
            if rows is not None:
                torch._dynamo.maybe_mark_dynamic(rows, 1)
        return self._compiled(self._model, tensors, renderer)

    def _backpropagate(self, function: Callable[[Any], Any], scale: float, inputs: Any) -> Losses:
        self._wrapper.optimizer.zero_grad()  # a call that failed may have left gradients
        with self._wrapper.optim_context(self._model):
            losses = function(inputs)
        total, logged = self._model.parse_losses(losses)
        self._wrapper.backward(total * scale)
        self.update.accumulate_gradients()
        return {name: value.detach() for name, value in logged.items()}


@contextmanager
def _autotune_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms, unless the run is to be reproducible."""
    cudnn = torch.backends.cudnn
    previous, cudnn.benchmark = cudnn.benchmark, cudnn.benchmark or not cudnn.deterministic
    try:
        yield
    finally:
        cudnn.benchmark = previous


def _get_signature(tensors: BatchTensors) -> tuple[Any, ...]:
    """Return the batch size, followed by the other values that compiled code specializes on."""
    images = tensors.images if isinstance(tensors.images, Tensor) else tensors.images.tiles
    return *images.shape, images.dtype, tensors.targets.is_ignored is None
