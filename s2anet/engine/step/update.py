"""The second half of a step: reduce the gradients across ranks, clip them and apply them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, distributed, nn

from s2anet.datasets.loaders.batches import round_up
from s2anet.engine.optimizers.muon import Muon
from s2anet.engine.optimizers.wrappers import redirect_grad_norm
from s2anet.engine.step.graphs import GraphCache
from s2anet.ops.sampled_conv import use_convolution_precision

FUSED_OPTIMIZERS = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
ALIGNMENT = 32  # elements, so that kernels can load each gradient as vectors


class WeightUpdate:
    """An optimizer step on gradients summed in one buffer, whose address every graph shares.

    Schedulers and checkpoints keep Python floats in the optimizer's groups. During an update these
    are replaced by scalar tensors on the device, so that a replay follows the schedule.

    Args:
        model: the model that trains.
        wrapper: the optimizer wrapper, whose optimizer holds every trainable weight.
        log_message: called once, with the reason, if the update cannot be captured.
    """

    def __init__(
        self, model: nn.Module, wrapper: OptimWrapper, log_message: Callable[[str], None]
    ) -> None:
        self._wrapper, self._optimizer = wrapper, wrapper.optimizer
        self._weights = [w for group in self._optimizer.param_groups for w in group["params"]]
        sizes = (round_up(weight.numel(), ALIGNMENT) for weight in self._weights)
        *starts, size = accumulate(sizes, initial=0)
        self._buffer = self._weights[0].new_zeros(size)
        self._gradients = {
            weight: self._buffer.as_strided(weight.shape, weight.stride(), start)
            for weight, start in zip(self._weights, starts, strict=True)
        }
        self._used_weights: set[Tensor] = set()
        self._settings = self._list_settings()
        self.graphs = GraphCache(model, "optimizer", log_message)
        optimizer_class = type(self._optimizer)
        is_fused = all(group.get("fused") for group in self._optimizer.param_groups)
        if not (optimizer_class is Muon or (optimizer_class in FUSED_OPTIMIZERS and is_fused)):
            self.graphs.disable(f"{optimizer_class.__name__} keeps its learning rate on the host")

    @torch.no_grad()
    def accumulate_gradients(self) -> None:
        """Add each weight's `grad` to the buffer, and free it."""
        weights = [weight for weight in self._weights if weight.grad is not None]
        sums = [self._gradients[weight] for weight in weights]
        torch._foreach_add_(sums, [weight.grad for weight in weights])
        self._used_weights.update(weights)
        self._optimizer.zero_grad()

    def run(self) -> Tensor | None:
        """Apply and clear the buffer. Returns the gradient's norm, if it is clipped by its norm."""
        if distributed.is_initialized():
            distributed.all_reduce(self._buffer)  # between two graphs, so any backend works
        if self.graphs.is_enabled and self._list_settings() != self._settings:
            self.graphs.disable("a setting of the optimizer besides lr changes during the run")
        if not self.graphs.is_enabled:
            return self._step_optimizer()
        # mmengine may give every weight a group. Groups with one schedule share one tensor.
        schedules: dict[tuple[Any, float], int] = {}
        indices = tuple(
            schedules.setdefault((group.get("initial_lr"), group["lr"]), len(schedules))
            for group in self._optimizer.param_groups
        )
        rates = [rate for _, rate in schedules]
        host_rates = torch.tensor(rates, dtype=torch.float32, pin_memory=self._buffer.is_cuda)
        device_rates = host_rates.to(self._buffer.device, non_blocking=True)
        return self.graphs.run(partial(self._step_with_rates, indices), device_rates, indices)

    def _list_settings(self) -> list[dict[str, Any]]:
        return [group | {"params": None, "lr": None} for group in self._optimizer.param_groups]

    def _step_with_rates(self, indices: tuple[int, ...], rates: Tensor) -> Tensor | None:
        scalars = rates.unbind()
        with self._replace_rates([scalars[index] for index in indices]):
            return self._step_optimizer()

    @contextmanager
    def _replace_rates(self, rates: list[Tensor]) -> Iterator[None]:
        groups = self._optimizer.param_groups
        originals = [group.copy() for group in groups]
        is_capturing = self._buffer.is_cuda and torch.cuda.is_current_stream_capturing()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
            if "capturable" in group:  # torch warns if it is set outside a capture
                group["capturable"] = is_capturing
        try:
            yield
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.update(original)

    def _step_optimizer(self) -> Tensor | None:
        for weight in self._used_weights:
            weight.grad = self._gradients[weight] if weight.requires_grad else None
        norms: list[Tensor | None] = [None]
        with (
            redirect_grad_norm(self._wrapper, norms.append),
            use_convolution_precision(self._buffer),  # for Muon's matrix products
        ):
            self._wrapper.step()
        self._optimizer.zero_grad()
        self._buffer.zero_()
        return norms[-1]
